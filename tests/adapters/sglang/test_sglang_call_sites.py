"""Call sites against the source of the SGLang that is installed."""

import pytest

from tests.support.explained import assert_call_sites_are_in_the_source, assert_sums_close, explain
from tests.support.sglang.cases import fresh_start


@pytest.mark.parametrize("case", [fresh_start("dense")])
def test_each_line_is_in_its_function_and_calls_its_launch(started, case):
    assert assert_call_sites_are_in_the_source(started(case) / "run", "sglang")
    launches = explain(started(case) / "run", "--layer", 1, "--phase", "decode")["launches"]
    assert_sums_close(launches)
    for launch in launches:
        assert launch["in_graph"]
        assert any(line["path"].startswith("sglang/srt/") for line in launch["call_site"])
