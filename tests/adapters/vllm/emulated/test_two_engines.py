"""vLLM on the emulated GPU beside a TensorRT-LLM plan, and beside the stand-in for TensorRT-LLM, on one model."""

import pytest

from tests.support.helpers import diff, ledgerprobe
from tests.support.made_up_engines import write_engine
from tests.support.stand_in_runs import request, run_in_turn
from tests.support.vllm.engine_runs import UNFUSED
from tests.support.vllm.tiny_models import CONFIGS, HEAD_SIZE, LAYERS

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def vllm(gpu_forks, models, tmp_path_factory):
    """In bfloat16, as the stand-in is."""
    engine = {"model": models["qwen3"], "dtype": "bfloat16", **UNFUSED}
    return gpu_forks.run(tmp_path_factory.mktemp("vllm"), [engine]).run


def compare(vllm, other):
    document = diff(vllm, other)
    steps = {step["phase"]: (step["a"], step["b"]) for step in document["ranks"][0]["steps"]}
    assert list(steps) == ["decode", "prefill"]
    for a, b in steps.values():
        assert (a["flops"], a["weight_bytes"], a["kv_bytes"]) == (b["flops"], b["weight_bytes"], b["kv_bytes"])
        assert a["kernels"] > 2 * b["kernels"]
        assert a["activation_bytes"] > b["activation_bytes"]
    (warning,) = document["warnings"]
    assert "ran on an emulated GPU" in warning
    verdicts = {change["term"]: change["verdict"] for change in document["changes"] if change["kind"] == "fusion"}
    assert {verdicts[term] for term in ("norm", "rope", "activation")} == {"fused"}
    return steps


def test_a_plan_has_the_same_flops_and_its_own_launches(vllm, tmp_path):
    sizes = {name: value for name, value in CONFIGS["qwen3"].items() if name.endswith(("_size", "_heads", "_layers"))}
    engine = write_engine(tmp_path, architecture="Qwen3ForCausalLM", dtype="bfloat16", head_size=HEAD_SIZE, **sizes)
    assert compare(vllm, engine)["decode"][1]["kernels"] == 10 * LAYERS + 3  # with the logits' cast
    assert "trtllm 1.2.1" in ledgerprobe("diff", vllm, engine).stdout


def test_a_run_has_the_same_flops_and_its_own_launches(vllm, models, tmp_path):
    run_in_turn(tmp_path, {"qwen3": {"model": models["qwen3"], "requests": [request(20, 9)]}})
    compare(vllm, tmp_path / "qwen3/run")
