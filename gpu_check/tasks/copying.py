"""An engine whose every step copies a known number of bytes, far more than the GPU's cache holds."""

import statistics
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import torch

from ledgerprobe import Probe
from ledgerprobe.probe import settings
from ledgerprobe.probe.cuda.device_uuid import device_uuid

_WIDTH = 2**14  # of a square of 4-byte numbers, which is 1 GiB
_START_UP_SECONDS, _SECONDS = (0, 0) if settings.is_emulated() else (3, 12)
_STEPS_QUEUED = 20


def copy_for_a_while(_directory: Path) -> dict[str, Any]:
    """It records into the launcher's run."""
    model = torch.nn.Linear(_WIDTH, _WIDTH, bias=False, device="cuda", dtype=torch.float32)
    source = model.weight  # A ledger with no weights counts as one whose bytes are unknown.
    target, steps, powers = torch.empty_like(source), 0, []
    with Probe.from_environment(model, name="copy", engine="gpu-check") as probe:
        gpu = _nvml_handle(source.device)
        torch.cuda.synchronize()
        sleep(_START_UP_SECONDS)  # The launcher finds the GPU meanwhile, as it does during an engine's start-up.
        began = monotonic()
        while not steps or monotonic() - began < _SECONDS:
            for _ in range(_STEPS_QUEUED):
                with probe.step([1]):
                    target.copy_(source)
            steps += _STEPS_QUEUED
            powers.append(_watts(gpu))
            torch.cuda.synchronize()
        seconds = monotonic() - began
    known = [watts for watts in powers if watts]
    return {
        "bytes_per_second": 2 * source.nbytes * steps / seconds,
        "watts": statistics.median(known) if known else None,
    }


def _nvml_handle(device: torch.device) -> Any:
    with suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(device_uuid(device))
    return None


def _watts(gpu: Any) -> float | None:
    """By the GPU's gauge of power, which the launcher does not use."""
    with suppress(Exception):
        import pynvml

        return float(pynvml.nvmlDeviceGetPowerUsage(gpu)) / 1000 if gpu else None
    return None
