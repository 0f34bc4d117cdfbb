"""vLLM's own profiler and the probe see the same workload. `trace_agreement` says what counts as agreeing."""

import pytest

from tests.support.helpers import report, select
from tests.support.trace_agreement import assert_the_trace_gives_the_live_ledger
from tests.support.vllm.cases import CASES, for_cases, fresh_start


@pytest.mark.parametrize("case", [fresh_start(name) for name in CASES])
def test_an_imported_trace_has_the_live_layers_and_terms(started, case, tmp_path):
    assert_the_trace_gives_the_live_ledger(started(case), started(case, probed=False), tmp_path)


@for_cases("lora")
def test_the_live_ledger_has_all_of_an_adapters_work_in_the_layers(directory):
    assert {row["layer"] for row in select(report(directory / "run")["rows"], "lora")} == {0, 1, 2}
