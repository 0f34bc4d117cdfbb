"""What this Python has, and what its GPU says of itself."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ledgerprobe.probe.selfcheck import installation


def describe(_directory: Path) -> dict[str, Any]:
    found = installation.describe({}) | {"cuda": torch.version.cuda, "driver": None, "profile": None}
    if not found["gpu"]:
        return found
    device, attributes = torch.cuda.get_device_properties(), _attributes()
    found["attributes"] = attributes
    found["profile"] = {
        "compute_capability": f"{device.major}.{device.minor}",
        "multiprocessors": device.multi_processor_count,
        "memory_mib": device.total_memory >> 20,
        "l2_mib": device.L2_cache_size >> 20,
        "shared_kib_per_multiprocessor": device.shared_memory_per_multiprocessor >> 10,
        "threads_per_multiprocessor": device.max_threads_per_multi_processor,
        "blocks_per_multiprocessor": attributes.get("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        "driver_name": device.name,
    }
    with suppress(Exception):  # There may be no NVML, or no package for it.
        import pynvml

        pynvml.nvmlInit()
        found["driver"] = None if found["emulated"] else pynvml.nvmlSystemGetDriverVersion()
    return found


def _attributes() -> dict[str, int]:
    """All that the driver answers, less those that say where the GPU sits in its machine."""
    try:
        from cuda.bindings import driver
    except ImportError:
        return {}
    attributes = {}
    for attribute in driver.CUdevice_attribute:
        status, value = driver.cuDeviceGetAttribute(attribute, torch.cuda.current_device())
        if status == driver.CUresult.CUDA_SUCCESS and "PCI_" not in attribute.name:
            attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")] = value
    return attributes
