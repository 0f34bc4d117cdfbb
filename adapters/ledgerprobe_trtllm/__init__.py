"""ledgerprobe's adapter for TensorRT-LLM. Importing it does nothing."""

import os
import sys

from ledgerprobe.probe import settings


def install() -> None:
    """Hook those of TensorRT-LLM's modules that are loaded, if a run directory is named. Safe to repeat."""
    if not os.environ.get(settings.RUN):
        return
    from ledgerprobe_trtllm import engine_backend

    engine_backend.install()
    if "tensorrt_llm._torch.pyexecutor.py_executor" in sys.modules:
        from ledgerprobe_trtllm import pytorch_backend

        pytorch_backend.install()
