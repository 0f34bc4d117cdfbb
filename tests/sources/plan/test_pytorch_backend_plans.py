"""The plan of TensorRT-LLM's PyTorch backend, against real recordings and against what its source launches."""

import json
import os
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.made_up_engines import write_json
from tests.support.made_up_traces import CONFIG, HIDDEN, INTERMEDIATE

CORPUS = Path(os.environ.get("LEDGERPROBE_CORPUS", "unset"))
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="LEDGERPROBE_CORPUS does not name a folder of recordings")

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QWEN3_8B_FP8 = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "quantization_config": BLOCK_FP8,
}
# The launches that Nsight Systems counted while TensorRT-LLM 1.2.1 served that model on an sm120 GPU, summed by what
# each kernel does. They are from results/nsys/trt_q8b_fp8_prefill8k_c1_cuda_gpu_kern_sum.csv in the GitHub repository
# 3351666087/blackwell-llm-inference-bench, at ecdd1d9. Its kernels of input preparation and sampling are left out.
RECORDED_STEPS = {"prefill": 4, "decode": 508}
RECORDED_LAUNCHES = {
    "product": 73728,
    "quant": 73728,
    "attention": 18288 + 144 + 144,  # kernel_mha, fmha_v2 and computeSeqAndPaddingOffsets
    "kv_write": 18288 + 144,
    "norm+rope": 18432,
    "activation": 18432,
    "norm+residual": 36864,
    "norm": 512,
    "embedding": 1024 + 6 * 512 + 508 + 4,  # two comparisons, six more operators for the mask, and two kinds of lookup
    "lm_head": 7 * 512,
}
MIXTRAL = {**CONFIG, "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
LATENT, ROTATED, PLAIN, VALUE, HEADS = 32, 8, 16, 24, CONFIG["num_attention_heads"]
DEEPSEEK = {
    **CONFIG,
    "model_type": "deepseek_v3",
    "q_lora_rank": 48,
    "kv_lora_rank": LATENT,
    "qk_rope_head_dim": ROTATED,
    "qk_nope_head_dim": PLAIN,
    "v_head_dim": VALUE,
    "first_k_dense_replace": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
FP8_CACHE = "kv_cache_config: {dtype: fp8}"


@pytest.fixture
def plan(tmp_path):
    numbers = count()

    def report_of(config, *options, arguments="max_num_tokens: 8192"):
        """The first rank's, with the launches of its layer 1, in order, under `in_order`."""
        home = tmp_path / str(next(numbers))
        model = write_json(home / "config.json", config)
        (home / "options.yaml").write_text(arguments)
        ledgerprobe("import", home / "options.yaml", "--model", model, "-o", home / "run", *options)
        in_order = report(home / "run", "--by", "kernel", "--rank", 0, "--layer", 1)["rows"]
        return {**report(home / "run", "--rank", 0), "in_order": in_order}

    return report_of


def launches(document):
    return " ".join("+".join(row["terms"]) for row in document["in_order"])


def test_qwen3_8b_fp8_launches_what_a_real_engine_did(plan):
    planned, per_layer = Counter(), {}
    for phase, steps in RECORDED_STEPS.items():
        rows = plan(QWEN3_8B_FP8, "--phase", phase, "--context", 8192)["rows"]
        per_layer[phase] = {total(select(rows, layer=layer), "kernels") for layer in range(36)}
        for row in rows:
            planned["product" if row["terms"][0].endswith("_proj") else "+".join(row["terms"])] += (
                steps * row["kernels"]
            )
    assert per_layer == {"decode": {14}, "prefill": {15}}
    assert planned == RECORDED_LAUNCHES


@pytest.mark.parametrize(
    ("quantisation", "arguments", "fused"),
    [
        (BLOCK_FP8, FP8_CACHE, set()),
        ({"quant_algo": "FP8"}, "max_num_tokens: 8192", {"activation"}),
        ({"quant_algo": "FP8"}, FP8_CACHE, {"attention", "activation"}),
        ({"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}, "dtype: auto", {"attention"}),
    ],
)
def test_a_kernel_quantises_its_output_only_by_a_fixed_scale(plan, quantisation, arguments, fused):
    quantising = select(plan({**CONFIG, "quantization_config": quantisation}, arguments=arguments)["in_order"], "quant")
    assert len(quantising) == 4
    assert {term for row in quantising for term in row["terms"]} - {"quant"} == fused


@pytest.mark.parametrize(
    ("config", "arguments", "embedding", "collectives"),
    [
        (CONFIG, "tensor_parallel_size: 2", 9, 2),
        (CONFIG, "tensor_parallel_size: 2\nenable_attention_dp: true", 1, 0),
        (MIXTRAL, "tensor_parallel_size: 2", 1, 1),
    ],
)
def test_only_a_sharded_embedding_is_masked(plan, config, arguments, embedding, collectives):
    """The collectives outside the layers are the embedding's and the head's."""
    rows = plan(config, arguments=arguments)["rows"]
    assert total(select(rows, "embedding"), "kernels") == embedding
    assert total(select(rows, terms=["collective"], layer=None), "kernels") == collectives


def test_the_trtllm_expert_backend_spares_the_copy_and_the_tensor_before_the_activation(plan):
    cutlass, trtllm = (plan(MIXTRAL, arguments=f"moe_config: {{backend: {name}}}") for name in ("CUTLASS", "trtllm"))
    assert launches(cutlass).endswith("routing moe moe activation moe moe")
    assert launches(trtllm).endswith("routing activation+moe moe moe")
    a, b = (select(document["rows"], layer=1) for document in (cutlass, trtllm))
    assert total(a) - total(b) == 2 * (3 * HIDDEN + 2 * 2 * 2 * INTERMEDIATE)
    assert total(a, "flops") == total(b, "flops")
    assert cutlass["warnings"] == trtllm["warnings"] == []

    in_fp8 = plan({**MIXTRAL, "quantization_config": BLOCK_FP8}, arguments="moe_config: {backend: TRTLLM}")
    assert launches(in_fp8).endswith("routing quant moe activation moe moe")


def test_an_expert_backend_that_is_not_planned_is_named(plan):
    arguments = "moe_config: {backend: DEEPGEMM}"
    (warning,) = plan(MIXTRAL, arguments=arguments)["warnings"]
    assert "moe_config.backend is 'DEEPGEMM'" in warning
    assert plan(CONFIG, arguments=arguments)["warnings"] == []


@needs_corpus
@pytest.mark.slow
def test_the_trtllm_expert_backend_launches_what_its_kernels_did_on_a_b200(plan):
    """vLLM made the recording, with the same kernels. Its padding of their input is no part of them."""
    recorded = report(CORPUS / "vllm-b200-gptoss120b-tp8-eager/trace.json.gz", "--by", "kernel", "--layer", 5)["rows"]
    config = json.loads((CORPUS / "configs/gpt-oss-120b.json").read_text())
    arguments = (CORPUS / "tensorrt/llm-args/gpt-oss-120b-latency.yaml").read_text()
    planned = plan(config, "--phase", "prefill", "--context", 888, arguments=arguments)["in_order"]
    kernels = [row["terms"] for row in select(recorded, "moe") if "at::native" not in row["name"]]
    assert [row["terms"] for row in select(planned, "moe")] == kernels
    assert len(kernels) == 3


@pytest.mark.parametrize(
    ("low_rank", "phase", "expected"),
    [
        (48, "decode", "attn_proj norm norm copy attn_proj attn_proj rope+kv_write attention attn_proj attn_proj"),
        (48, "prefill", "attn_proj norm norm copy attn_proj attn_proj attention rope+kv_write attention attn_proj"),
        (None, "decode", "attn_proj norm copy attn_proj attn_proj rope+kv_write attention attn_proj attn_proj"),
    ],
)
def test_latent_attention_has_the_models_weights_and_flops_in_its_own_launches(
    plan, tmp_path, low_rank, phase, expected
):
    config, step = {**DEEPSEEK, "q_lora_rank": low_rank}, ("--phase", phase, "--batch", 1, "--context", 50)
    document = plan(config, *step)
    assert launches(document) == f"norm+residual {expected} norm+residual mlp_proj activation mlp_proj"
    budget = ledgerprobe("budget", write_json(tmp_path / "model.json", config), *step, "--format", "json")
    reference = json.loads(budget.stdout)["rows"]
    for term in ("attn_proj", "attention"):
        for column in ("weight_bytes", "kv_bytes", "flops"):
            assert total(select(document["rows"], term), column) == total(select(reference, term), column)


def test_latent_attention_decodes_with_queries_and_outputs_as_wide_as_the_cache(plan):
    (attention,) = select(plan(DEEPSEEK)["rows"], "attention", layer=1)
    assert attention["activation_bytes"] == 2 * HEADS * (LATENT + ROTATED + LATENT)
