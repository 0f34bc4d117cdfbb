"""The engines that the stand-in for TensorRT-LLM runs in turn."""

from tests.support.stand_in_runs import request
from tests.support.vllm.tiny_models import CONFIGS, write_model

# The first prompt takes two chunks, the second of them beside the others' prompts. Then 3, 2 and 1 requests decode.
TRAFFIC = [request(40, 9), request(5, 6), request(9, 3)]
DECODED_CONTEXT = sum(range(41, 49)) + sum(range(6, 11)) + sum(range(10, 12))
PROMPT, STEPS = 40, 5  # of the one request of the other cases
LATENT, ROTATED, DRAFTS = 64, 16, 2
_LLAMA, _QWEN3, _MOE = ({**CONFIGS[name], "dtype": "bfloat16"} for name in ("llama", "qwen3", "moe"))
_MODELS = {
    "llama": _LLAMA,
    "drafter": {**_LLAMA, "num_hidden_layers": 1},
    "bert": {**_LLAMA, "model_type": "bert"},
    "hybrid": {**_LLAMA, "mamba_layers": [0, 2]},
    "qwen3": _QWEN3,
    "experts": _MOE,
    **{name: {**_QWEN3, "quantization_config": {"quant_algo": name}} for name in ("FP8", "FP8_BLOCK_SCALES", "NVFP4")},
    "latent": {
        **_LLAMA,
        "model_type": "deepseek_v3",
        "q_lora_rank": 192,
        "kv_lora_rank": LATENT,
        "qk_rope_head_dim": ROTATED,
        "qk_nope_head_dim": 32,
        "v_head_dim": 24,
        "first_k_dense_replace": 99,
        "n_routed_experts": 0,
    },
}


def cases(directory):
    models = {name: write_model(name, directory, config) for name, config in _MODELS.items()}
    dense = {"model": models["llama"], "requests": TRAFFIC}
    one = {"model": models["llama"], "requests": [request(PROMPT, 1 + STEPS)]}
    in_order = {"disable_overlap_scheduler": True}
    encoded = {"requests": [{"prompts": [5, 9]}, {"prompts": [20]}, {"prompts": [3, 3, 3]}]}
    separate = {"decoding_type": "DraftTarget", "max_draft_len": DRAFTS, "speculative_model": models["drafter"]}
    return {
        "dense": dense,
        "eager": {**dense, "cuda_graph_config": None},
        "in order": {**dense, **in_order},
        "timed": {**dense, "cuda_graph_config": None, "variables": {"LEDGERPROBE_KERNEL_TIMING": "every-step"}},
        "compiled": {**dense, "torch_compile_config": {"enable_fullgraph": True}},
        "late capture": {**dense, "sizes_warmed_up": 1},
        "window": {**dense, "max_attention_window": [128, 8]},
        "failing": {**dense, "max_num_tokens": 31, "requests": [request(31, 2), request(4, 3, temperature=0.8)]},
        "preempted": {**dense, **in_order, "requests": [request(9, 6), request(5, 6, paused_after=2)]},
        **{
            name: {**one, "model": models[name]}
            for name in ("qwen3", "FP8", "FP8_BLOCK_SCALES", "NVFP4", "latent", "hybrid")
        },
        **{
            name: {**one, "model": models["experts"], "moe_config": {"backend": name}}
            for name in ("TRTLLM", "DEEPGEMM")
        },
        "MTP": {**dense, **in_order, "speculative_config": {"decoding_type": "MTP", "max_draft_len": DRAFTS}},
        "draft model": {**dense, **in_order, "speculative_config": separate},
        "encode only": {**encoded, "model": models["llama"], "encode_only": True},
        "bert": {**encoded, "model": models["bert"]},
        # These come last, since a method stays renamed.
        "no sampler": {**dense, "renamed": "SAMPLE"},
        "no steps": {**dense, "renamed": "FORWARD"},
    }
