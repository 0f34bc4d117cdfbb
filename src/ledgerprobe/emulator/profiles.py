"""The GPUs that can be emulated, by the attributes from which engines choose their kernels."""

from typing import NamedTuple

from ledgerprobe.errors import InputError

_MOST_DEVICES = 64  # as in native/emulator.h


class GpuProfile(NamedTuple):
    """In the order in which native/devices.cpp reads it."""

    compute_capability: str
    multiprocessors: int
    memory_mib: int  # as CUDA reports it, which is a little less than nvidia-smi does
    l2_mib: int
    shared_kib_per_multiprocessor: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    has_nvlink: int
    driver_name: str  # engines look tuned configurations up by it


PROFILES = {
    "A100": GpuProfile("8.0", 108, 81_152, 40, 164, 2048, 32, 1, "NVIDIA A100-SXM4-80GB"),
    "L20": GpuProfile("8.9", 92, 45_468, 96, 100, 1536, 24, 0, "NVIDIA L20"),
    "L40S": GpuProfile("8.9", 142, 45_468, 96, 100, 1536, 24, 0, "NVIDIA L40S"),
    "H100": GpuProfile("9.0", 132, 81_079, 50, 228, 2048, 32, 1, "NVIDIA H100 80GB HBM3"),
    "H200": GpuProfile("9.0", 132, 143_156, 60, 228, 2048, 32, 1, "NVIDIA H200"),
    "B200": GpuProfile("10.0", 148, 182_631, 126, 228, 2048, 32, 1, "NVIDIA B200"),
}


class EmulatedGpus(NamedTuple):
    name: str
    devices: int

    @property
    def description(self) -> str:
        """For the native library."""
        return " ".join(map(str, (self.devices, *PROFILES[self.name])))


def parse_gpus(text: str, option: str = "--emulate") -> EmulatedGpus:
    """From `GPU[:COUNT]`."""
    name, has_count, count = (part.strip() for part in text.upper().partition(":"))
    if name not in PROFILES:
        raise InputError(f"{option} {text}: the GPUs that can be emulated are {', '.join(PROFILES)}")
    if has_count and not (count.isdecimal() and 1 <= int(count) <= _MOST_DEVICES):
        raise InputError(f"{option} {text}: the count after the colon is a whole number from 1 to {_MOST_DEVICES}")
    return EmulatedGpus(name, int(count or 1))
