"""Changing batches, chunked prompts, prefix hits and mixed sampling, on stock vLLM on the emulated GPU."""

import json
from collections import Counter
from functools import cache

import pytest

from tests.support.helpers import BYTE_COLUMNS, report, select, total
from tests.support.ledger_checks import assert_a_long_run_is_within_its_error
from tests.support.vllm.cases import CASES, fresh_start
from tests.support.vllm.starts import start

STEPS = 1200


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    return cache(lambda case, *options: start(CASES[case], tmp_path_factory.mktemp(case), True, STEPS, options))


@pytest.mark.parametrize("case", [fresh_start(name) for name in ("dense", "lora", "drafts")])
def test_passes_equal_the_devices_and_the_rest_is_within_its_error(busy, case):
    directory = busy(case, "--kernel-timing")
    device_counts = json.loads((directory / "counts.json").read_text())
    assert_a_long_run_is_within_its_error(document := report(directory / "run"), device_counts)
    assert total(document["phases"], "steps") > STEPS


@pytest.mark.engine
def test_a_drafter_has_few_more_paths_than_graphs(busy):
    (stream,) = (busy("drafts", "--kernel-timing") / "run").glob("rank-*.jsonl")
    paths = [record["key"] for record in map(json.loads, stream.read_text().splitlines()) if "key" in record]
    with_graphs = Counter(path["segment"] for path in paths if path["replays"])
    # Its first pass has the model's graph sizes, padded or not, and its later ones have a graph for each batch size.
    assert 0 < with_graphs["draft"] <= 3 * with_graphs["forward"]


@pytest.mark.engine
@pytest.mark.matrix
def test_counting_gives_what_observing_every_step_does(busy):
    counted, audited = report(busy("dense") / "run"), report(busy("dense", "--observe", "every-step") / "run")
    assert total(counted["phases"], "observed_steps") < total(audited["phases"], "observed_steps") / 2
    for layer in range(CASES["dense"].config["num_hidden_layers"]):
        for column in ("kernels", "flops", *BYTE_COLUMNS):
            ours, theirs = (total(select(each["rows"], layer=layer), column) for each in (counted, audited))
            assert ours == theirs
    for column in ("kernels", "copies", "flops", *BYTE_COLUMNS):
        error = counted["totals"]["sampling_error"].get(column, 0)
        assert abs(counted["totals"][column] - audited["totals"][column]) <= 2 * error  # four standard errors
