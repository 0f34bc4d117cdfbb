"""What any engine's process needs on the emulated GPU."""

import ctypes
import json
import os
from contextlib import suppress
from dataclasses import replace

from ledgerprobe.probe import settings
from ledgerprobe.store.records.model import Worker


def prepare_emulated_process() -> None:
    """Call it before the engine loads its model. It changes the engine, with or without the probe."""
    import torch

    # A script may have named its own caches since the launcher named ours.
    os.environ.update(json.loads(os.environ[settings.EMULATOR_CACHES]))
    # cuDNN links CUDA's runtime statically, and so cannot start. Encoders then take PyTorch's own kernels.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    with suppress(ImportError):
        from cuda.bindings import runtime

        # FlashInfer's all-reduce makes this one call into another such runtime.
        runtime.cudaSetDevice = lambda device: (torch.cuda.set_device(device) or runtime.cudaError_t.cudaSuccess,)


def as_emulate_started_it(worker: Worker) -> Worker:
    """The engine was given a config in a folder of ours, and so knows neither the model's name nor its depth."""
    return replace(worker, **json.loads(os.environ.get(settings.EMULATED_MODEL, "{}")))


def refused_calls() -> list[str]:
    """Those that the emulated GPU lacked so far. It stands in for the driver, under the driver's name."""
    text = ctypes.create_string_buffer(1 << 14)
    ctypes.CDLL("libcuda.so.1").emulated_refusals(text, ctypes.c_size_t(len(text)))
    return text.value.decode().splitlines()
