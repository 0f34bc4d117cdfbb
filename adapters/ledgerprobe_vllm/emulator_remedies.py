"""Names the setting that gets vLLM past a kernel library that cannot start on the emulated GPU."""

import traceback

# FlashInfer downloads and compiles parts of itself on first use, and may lack the network or the compiler.
_BY_SOURCE_PATH = {
    "flashinfer/fused_moe": ("FlashInfer's expert kernels", "--moe-backend triton"),
    "flashinfer/sampling": ("FlashInfer's sampler", "VLLM_USE_FLASHINFER_SAMPLER=0"),
    "flashinfer/comm": (
        "FlashInfer's all-reduce",
        "VLLM_ALLREDUCE_USE_FLASHINFER=0 and -cc.pass_config.fuse_allreduce_rms=false",
    ),
    "attention/backends/flashinfer": ("FlashInfer's attention", "--attention-backend TRITON_ATTN"),
    "utils/deep_gemm": ("DeepGEMM", "VLLM_USE_DEEP_GEMM=0"),
}


def remedy_for(error: BaseException) -> str | None:
    paths = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    for path in reversed(paths):
        for part, (library, setting) in _BY_SOURCE_PATH.items():
            if part in path:
                return f"{library} could not start on the emulated GPU; to do without, use {setting}"
    return None
