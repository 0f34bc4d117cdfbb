"""ledgerprobe's adapter for TensorRT-LLM. Importing it does nothing.

Each function is called when the module that it hooks has loaded, does nothing unless a run directory is named, and is
safe to repeat.
"""

import os

from ledgerprobe.probe import settings


def hook_executor() -> None:
    if os.environ.get(settings.RUN):
        from ledgerprobe_trtllm import pytorch_backend

        pytorch_backend.hook_executor()


def hook_creator() -> None:
    if os.environ.get(settings.RUN):
        from ledgerprobe_trtllm import pytorch_backend

        pytorch_backend.hook_creator()


def hook_engine_loaders() -> None:
    if os.environ.get(settings.RUN):
        from ledgerprobe_trtllm import engine_backend

        engine_backend.hook_loaders()
