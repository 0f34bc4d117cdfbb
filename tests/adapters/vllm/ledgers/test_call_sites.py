"""Call sites against the source of the vLLM that is installed."""

import pytest

from tests.support.explained import assert_call_sites_are_in_the_source, assert_sums_close, explain
from tests.support.vllm.cases import for_cases, fresh_start

IN_EVERY_MODEL = {"_C_cache_ops::reshape_and_cache_flash", "_vllm_fa3_C::fwd"}
OF_EXPERTS = {"_moe_C::topk_softmax", "fused_moe_kernel"}


@pytest.mark.parametrize(("case", "named"), [fresh_start("dense", set()), fresh_start("experts", OF_EXPERTS)])
def test_each_line_is_in_its_function_and_calls_its_launch(started, case, named):
    assert assert_call_sites_are_in_the_source(started(case) / "run", "vllm") >= IN_EVERY_MODEL | named
    launches = explain(started(case) / "run", "--layer", 1, "--phase", "decode")["launches"]
    assert all(launch["in_graph"] and launch["call_site"] for launch in launches)


@pytest.mark.parametrize("case", [pytest.param("tensor-parallel", marks=[pytest.mark.engine, pytest.mark.matrix])])
def test_ranks_have_generated_files_of_their_own(started, case):
    first, second = (explain(started(case) / "run", "--layer", 1, "--rank", rank)["launches"][0] for rank in (0, 1))
    assert first["call_site"][1:] == second["call_site"][1:]
    assert first["generated_file"] != second["generated_file"]


@for_cases("dense", "experts", "drafts", "hybrid", "latent", "lora")
def test_the_operands_the_cache_and_the_experts_give_all_of_a_launchs_bytes(request, case, source):
    launches = explain(request.getfixturevalue(source)(case) / "run", "--phase", "decode")["launches"]
    assert_sums_close(launches)
    parts = {own["what"].partition(",")[0] for launch in launches for own in launch["other_bytes"]}
    assert "tokens of context" in parts
    assert parts <= {"tokens of context", "new tokens", "requests' states", "experts or adapters read"}
