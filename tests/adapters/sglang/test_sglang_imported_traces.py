"""SGLang's own profiler and the probe see the same workload. `trace_agreement` says what counts as agreeing."""

import pytest

from tests.support.helpers import report, select, total
from tests.support.sglang.cases import CASES, for_cases, fresh_start
from tests.support.trace_agreement import assert_the_trace_gives_the_live_ledger


@pytest.mark.parametrize("case", [fresh_start(name) for name in CASES])
def test_an_imported_trace_has_the_live_layers_and_terms(started, case, tmp_path):
    assert_the_trace_gives_the_live_ledger(started(case), started(case, probed=False), tmp_path)


@for_cases("gpt-oss")
def test_the_live_ledger_gives_the_clearing_of_a_routers_sums_to_the_router(directory):
    assert select(report(directory / "run")["rows"], "other") == []


@for_cases("tensor-parallel")
def test_the_live_ledger_has_the_embeddings_all_reduce_in_no_layer(directory):
    rows = select(report(directory / "run")["rows"], "collective", rank=0)
    assert total(select(rows, layer=0), "kernels") == total(select(rows, layer=1), "kernels") > 0
