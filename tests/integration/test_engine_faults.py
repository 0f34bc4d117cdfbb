"""Faults inside a real engine, whose tokens must not change."""

import pytest

from engine_runs import EAGER
from helpers import report


@pytest.fixture(scope="module")
def engine(models):
    return {"model": models["gpt2"], "workload": "failing_hooks:briefly", **EAGER}


@pytest.fixture(scope="module")
def one_at_a_time(engine, forks, tmp_path_factory):
    faults = {"setup": "failing_hooks:while_serving", "workload": "failing_hooks:one_at_a_time"}
    return forks.run(tmp_path_factory.mktemp("failing-hooks"), [{**engine, **faults}])


@pytest.fixture(scope="module")
def tokens(one_at_a_time):
    return one_at_a_time.results[0]["output"]["none"][0]


def test_an_exception_in_any_hook_of_a_step_only_turns_the_probe_off(one_at_a_time, tokens):
    results = dict(one_at_a_time.results[0]["output"])
    assert results.pop("none") == [tokens, False, 0]
    assert {"StepHooks.begin", "StepHooks.end", "Repeats.finish", "Recording.add"} <= results.keys()
    assert results == {name: [tokens, True, 0] for name in results}
    warnings = " ".join(report(one_at_a_time.run)["warnings"])
    assert [name for name in results if warnings.count(f"injected into {name})") != 1] == []


def test_an_exception_in_every_hook_of_start_up(engine, forks, tokens, tmp_path):
    session = forks.run(tmp_path, [{**engine, "setup": "failing_hooks:from_the_start"}])
    assert session.results[0]["output"] == tokens
    assert session.output.count("ledgerprobe: ") == 1


def test_a_directory_that_cannot_take_the_run(engine, forks, tokens, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text('{"format": 99}')
    session = forks.run(tmp_path, [engine])
    assert session.results[0]["output"] == tokens
    assert session.output.count("ledgerprobe: ") == 1
    assert "upgrade" in session.output
    assert [path.name for path in session.run.iterdir()] == ["run.json"]
