"""Names a GPU as NVML does. An index would not do, since CUDA_VISIBLE_DEVICES numbers the GPUs anew."""

from contextlib import suppress

import torch


def device_uuid(device: torch.device) -> str | None:
    """Under MIG it is the partition's or its GPU's, and the launcher reads neither."""
    with suppress(Exception):
        if device.type == "cuda" and not torch.version.hip:
            return f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return None
