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
_TWO_RANKS = replace(_VLLM, tp=2)
_FP8, _BLOCK_FP8 = entry("llama-3-8b-fp8", "vllm"), entry("qwen3-8b-fp8", "vllm")
_QWEN, _GPT_OSS = entry("qwen3-8b", "vllm"), entry("gpt-oss-20b", "vllm")
_VLLM_70B = entry("llama-3-70b-fp8", "vllm")
# With its default share of memory SGLang finds no room for the fusion's workspace, and silently does without.
_SGLANG_TWO_RANKS = replace(_SGLANG, tp=2).having("--mem-fraction-static 0.5")
_DEEP_GEMM = _BLOCK_FP8.having(variables="VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=0", arguments="--cudagraph-capture-sizes 32 256 512")
_PASS = "-cc.pass_config"
_SERVED_SIZES = "1 2 3 4 8 16 24 32 48 64 100 128 192 256"

EAGER = _VLLM.having("--enforce-eager")
# vLLM 0.35 chooses the kernels of its norms and of RoPE by priority, and no longer by custom_ops alone.
_NATIVE = (f"--ir-op-priority.{name}+=native" for name in ("rms_norm", "fused_add_rms_norm", "rotary_embedding"))
_PLAIN_PYTORCH = " ".join(("-cc.custom_ops+=none", *_NATIVE))
NO_CUSTOM_OPERATORS = EAGER.having(_PLAIN_PYTORCH)
_UNCOMPILED = _VLLM.having("-cc.mode=0 -cc.custom_ops+=none")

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
    _adding("norm", "-cc.custom_ops+=+rms_norm", _UNCOMPILED),
    _adding("activation", "-cc.custom_ops+=+silu_and_mul", _UNCOMPILED),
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
    Trial("separate_all_reduce", f"{_PASS}.fuse_allreduce_rms=true", _TWO_RANKS.having(f"{_PASS}.fuse_allreduce_rms=false"), _TWO_RANKS),
    _adding("qk_norm", f"{_PASS}.enable_qk_norm_rope_fusion=true", entry("qwen3-30b-a3b", "vllm")),
    _adding("rope", "-cc.custom_ops+=+rotary_embedding", entry("gpt-oss-20b", "vllm", "A100")),
    _adding("separate_quant", f"{_PASS}.fuse_norm_quant=true", _VLLM_70B),
    Trial("separate_quant", f"{_PASS}.fuse_norm_quant=true", _DEEP_GEMM.having(f"{_PASS}.fuse_norm_quant=false"), _DEEP_GEMM),
    Trial("separate_quant", f"{_PASS}.fuse_act_quant=true", _DEEP_GEMM.having(f"{_PASS}.fuse_act_quant=false"), _DEEP_GEMM),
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
    _adding("separate_all_reduce", "--flashinfer-allreduce-fusion-backend auto", _SGLANG_TWO_RANKS),
    Trial("padding", "--cuda-graph-bs-decode", _SGLANG.having("--cuda-graph-bs-decode 256"), _SGLANG.having(f"--cuda-graph-bs-decode {_SERVED_SIZES}")),
    Trial("padding", "--cuda-graph-bs-prefill", _SGLANG.having("--cuda-graph-bs-prefill 4096"), _SGLANG.having("--cuda-graph-bs-prefill 16 128 512 1024 1536 2048 4096")),
)
