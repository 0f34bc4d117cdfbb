"""vLLM's CPU platform, less its native library and Triton, plus the GPU's compile path."""

from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        # vLLM repacks weights for its AMX kernels wherever the processor has AMX, and we have no such kernels.
        torch.cpu._is_amx_tile_supported = lambda: False
        for module in ("attention", "batch", "layers", "sampling"):
            import_module(f"{__package__}.{module}")

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        requested = compilation.mode
        with patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        if requested == CompilationMode.VLLM_COMPILE and compilation.mode == CompilationMode.DYNAMO_TRACE_ONCE:
            compilation.mode = requested
            compilation.compile_sizes = []
