"""Every setting that a finding can suggest for vLLM or SGLang on an NVIDIA GPU, without it and with it."""

from dataclasses import replace
from typing import NamedTuple

from atlas.entries import entry
from atlas.starts import Start


class Trial(NamedTuple):
    cause: str  # of the finding, as the engine's profile names it
    setting: str  # a part of the remedy's text
    without: Start
    with_: Start


def _adding(cause: str, setting: str, without: Start) -> Trial:
    return Trial(cause, setting, without, without.having(setting))


def _sampling(start: Start) -> Start:
    return replace(start, options=f"{start.options} --top-p 0.9")


_VLLM, _SGLANG = entry("llama-3-8b", "vllm"), entry("llama-3-8b", "sglang")
_VLLM_A100 = entry("llama-3-8b", "vllm", "A100")
_FP8, _BLOCK_FP8 = entry("llama-3-8b-fp8", "vllm"), entry("qwen3-8b-fp8", "vllm")
_QWEN, _GPT_OSS = entry("qwen3-8b", "vllm"), entry("gpt-oss-20b", "vllm")
_VLLM_70B, _SGLANG_70B = entry("llama-3-70b-fp8", "vllm"), entry("llama-3-70b-fp8", "sglang")
_PASS = "-cc.pass_config"
_SERVED_SIZES = "1 2 3 4 8 16 24 32 48 64 100 128 192 256"

EAGER = _VLLM.having("--enforce-eager")
# From vLLM 0.35 the norms and RoPE are chosen by priority, and no longer by custom_ops alone.
_NATIVE = " ".join(f"--ir-op-priority.{name}=native" for name in ("rms_norm", "fused_add_rms_norm", "rotary_embedding"))
NO_CUSTOM_OPERATORS = EAGER.having("-cc.custom_ops+=none")

TRIALS = (
    Trial("no_graphs", "drop --enforce-eager", EAGER, _VLLM),
    Trial("no_graphs", "-cc.cudagraph_mode=FULL_AND_PIECEWISE", _VLLM.having("-cc.cudagraph_mode=NONE"), _VLLM),
    Trial("no_graphs", "--max-cudagraph-capture-size", _VLLM.having("--max-cudagraph-capture-size 4"), _VLLM),
    Trial("host", "--async-scheduling", _VLLM.having("--no-async-scheduling"), _VLLM),
    Trial("norm", "drop --enforce-eager", NO_CUSTOM_OPERATORS, _VLLM),
    _adding("norm", "-cc.custom_ops+=+rms_norm", _VLLM),
    _adding("activation", "-cc.custom_ops+=+silu_and_mul", _VLLM),
    _adding("rope", "-cc.custom_ops+=+rotary_embedding", _VLLM),
    _adding("rope", "-cc.custom_ops+=+rotary_embedding", _GPT_OSS),
    _adding("qk_norm", f"{_PASS}.enable_qk_norm_rope_fusion=true", _QWEN),
    Trial(
        "sorting_sampler",
        "VLLM_USE_FLASHINFER_SAMPLER",
        _sampling(_VLLM).having(variables="VLLM_USE_FLASHINFER_SAMPLER=0"),
        _sampling(_VLLM),
    ),
    _adding("separate_quant", f"{_PASS}.fuse_norm_quant=true", _FP8),
    _adding("separate_quant", f"{_PASS}.fuse_act_quant=true", _FP8),
    Trial("separate_quant", f"{_PASS}.fuse_norm_quant=true", _BLOCK_FP8.having(f"{_PASS}.fuse_norm_quant=false"), _BLOCK_FP8),
    Trial("separate_quant", f"{_PASS}.fuse_act_quant=true", _BLOCK_FP8.having(f"{_PASS}.fuse_act_quant=false"), _BLOCK_FP8),
    Trial("separate_all_reduce", f"{_PASS}.fuse_allreduce_rms=true", _VLLM_70B.having(f"{_PASS}.fuse_allreduce_rms=false"), _VLLM_70B),
    Trial("padding", "--cudagraph-capture-sizes", _VLLM.having("--cudagraph-capture-sizes 256 512"), _VLLM.having(f"--cudagraph-capture-sizes {_SERVED_SIZES} 512")),
    Trial("slow_experts", "--moe-backend", _GPT_OSS, _GPT_OSS.having("--moe-backend marlin")),
    Trial("slow_attention", "--attention-backend", _VLLM, _VLLM.having("--attention-backend TRITON_ATTN")),
    Trial("no_graphs", "drop --cuda-graph-backend-decode disabled", _SGLANG.having("--cuda-graph-backend-decode disabled"), _SGLANG),
    Trial("no_graphs", "--disable-cuda-graph", _SGLANG.having("--disable-cuda-graph"), _SGLANG),
    Trial("no_graphs", "--cuda-graph-max-bs-decode", _SGLANG.having("--cuda-graph-max-bs-decode 4"), _SGLANG),
    Trial("no_graphs", "--cuda-graph-max-bs-prefill", _SGLANG.having("--cuda-graph-max-bs-prefill 128"), _SGLANG),
    Trial("host", "drop --disable-overlap-schedule", _SGLANG.having("--disable-overlap-schedule"), _SGLANG),
    _adding("qk_norm", "--enable-fused-qk-norm-rope", entry("qwen3-8b", "sglang")),
    _adding("qk_norm", "--enable-fused-qk-norm-rope", entry("qwen3-30b-a3b", "sglang")),
    Trial("sorting_sampler", "--sampling-backend flashinfer", _sampling(_SGLANG).having("--sampling-backend pytorch"), _sampling(_SGLANG)),
    _adding("separate_all_reduce", "--flashinfer-allreduce-fusion-backend auto", _SGLANG_70B),
    Trial("padding", "--cuda-graph-bs-decode", _SGLANG.having("--cuda-graph-bs-decode 256"), _SGLANG.having(f"--cuda-graph-bs-decode {_SERVED_SIZES}")),
    Trial("padding", "--cuda-graph-bs-prefill", _SGLANG.having("--cuda-graph-bs-prefill 4096"), _SGLANG.having("--cuda-graph-bs-prefill 16 128 512 1024 1536 2048 4096")),
)
