"""One varied workload on a compiled model: with no probe, by default, and audited."""

import pytest

from ledgerprobe.store.reader import read_run
from tests.support.helpers import BYTE_COLUMNS, diff, report, select, total

pytestmark = pytest.mark.engine
PROBED = ["default", "audit"]


@pytest.fixture(scope="module")
def sessions(models, cpu_forks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("varied")
    engine = {
        "model": models["qwen3"],
        "workload": "varied_then_check_compiled_code",
        "compiled_in_attention": True,
        "max_num_batched_tokens": 48,
        "block_size": 32,
    }
    caches, audit = directory / "caches", {"LEDGERPROBE_OBSERVE": "every-step"}
    return {
        "bare": cpu_forks.run(directory / "bare", [engine], caches=caches, probed=False),
        "default": cpu_forks.run(directory / "default", [engine], caches=caches),
        "audit": cpu_forks.run(directory / "audit", [engine], caches=caches, env=audit),
        "bare-warm": cpu_forks.run(directory / "bare-warm", [engine], caches=caches, probed=False),
        "other-traffic": cpu_forks.run(directory / "other", [{**engine, "workload": "batch"}], caches=caches),
    }


@pytest.fixture(scope="module")
def ledgers(sessions):
    return [report(sessions[mode].run) for mode in PROBED]


@pytest.mark.parametrize("mode", PROBED)
def test_the_tokens_are_the_same(sessions, mode):
    tokens = sessions[mode].results[0]["output"]["tokens"]
    assert len(tokens) == 40
    assert len({token for greedy in tokens[::8] for token in greedy}) > 10
    assert tokens == sessions["bare"].results[0]["output"]["tokens"]


def test_each_request_is_listed_with_the_tokens_that_its_client_got(sessions):
    tokens = sessions["default"].results[0]["output"]["tokens"]
    requests = report(sessions["default"].run, "--by", "request")["requests"]
    # The request for logprobs comes last, and vLLM gives it the first one's id again.
    expected = [*((str(number), len(each)) for number, each in enumerate(tokens)), ("0", 2)]
    assert sorted((each["id"], each["output_tokens"]) for each in requests) == sorted(expected)
    assert any(each["cached_tokens"] == 128 for each in requests)


@pytest.mark.parametrize("mode", PROBED)
def test_a_cache_filled_without_the_probe_is_warm_with_it(sessions, mode):
    assert sessions["bare"].results[0]["artifacts_loaded"] == 0
    assert sessions[mode].results[0]["artifacts_loaded"] == 1
    assert report(sessions[mode].run)["ranks"][0]["compile_cache"]["state"] == "warm"


@pytest.mark.parametrize("mode", PROBED)
def test_nothing_more_is_compiled(sessions, mode):
    assert sessions[mode].results[0]["compiles"] == sessions["bare-warm"].results[0]["compiles"] > 0


@pytest.mark.parametrize("mode", PROBED)
def test_no_compiled_code_runs_eagerly(sessions, mode):
    output = sessions[mode].results[0]["output"]
    assert (output["eager_logprobs"], output["eager_calls"]) == (False, 0)
    assert all(sessions["bare"].results[0]["output"]["control"].values())


def test_compiled_helpers_are_in_the_ledger(sessions):
    rows = report(sessions["audit"].run, "--by", "kernel")["rows"]
    assert any("cpp_fused" in row["name"] and "logsumexp" in row["name"] for row in select(rows, "sampler"))
    assert any("cpp_fused" in row["name"] and "clamp" in row["name"] for row in select(rows, "attention"))


def test_the_workload_is_varied_and_most_forwards_go_unobserved(sessions, ledgers):
    phases = ledgers[0]["phases"]
    assert {phase["phase"] for phase in phases} == {"prefill", "mixed", "decode"}
    (log,) = read_run([sessions["default"].run]).ranks
    forwards = [o for o in log.observations.values() if log.paths[o.key].segment == "forward"]
    assert len(forwards) < total(phases, "steps") / 5
    assert max(max(tally.by_tokens) for tally in log.phases.values()) == 48  # prompts were chunked
    # Fourteen prompts share 140 tokens, and no prompt has 70 of its own or generates 25.
    assert total(phases, "tokens") < 14 * 140 + 40 * 35


def test_the_modes_agree_exactly_up_to_the_sampler(ledgers):
    def figures(document):
        return [
            [row[key] for key in ("phase", "layer", "terms", "kernels", "flops", *BYTE_COLUMNS)]
            for row in document["rows"]
            if row["terms"] != ["sampler"]
        ]

    assert figures(ledgers[0]) == figures(ledgers[1])


def test_the_modes_agree_on_the_sampler_and_the_totals(ledgers):
    default, audit = (select(document["rows"], "sampler") for document in ledgers)
    assert total(default, "kernels") == total(audit, "kernels")
    assert total(default) == pytest.approx(total(audit), rel=0.03)
    assert total(ledgers[0]["rows"]) == pytest.approx(total(ledgers[1]["rows"]), rel=0.005)


def test_the_samplers_float32_cast_is_counted(sessions):
    rows = select(report(sessions["default"].run, "--by", "kernel")["rows"], "sampler", name="aten::copy_")
    assert total(rows) > 100 * 2048 * (2 + 4)


def test_one_engine_under_different_traffic_passes_the_gate(sessions):
    runs = sessions["default"].run, sessions["other-traffic"].run
    document = diff(*runs, "--fail-on", "kernels", "--fail-on", "bytes=0")
    assert (document["same_kernels"], document["changes"]) == (True, [])
    assert [step["phase"] for step in document["ranks"][0]["steps"]] == ["decode", "prefill"]
