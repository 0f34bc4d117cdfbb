"""Common GPUs, by the figures that their makers publish."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ledgerprobe.ledger.figures import Entry, group

_TIME_SHARE_CHECKED = 0.05
_ROUNDING = 1.05
GIB = 2**30

# Gigabytes a second, gibibytes, and dense 16-bit teraFLOPs a second. The first match wins, so variants come first.
_SHEETS: dict[str, tuple[int, int, float | None]] = {
    "GB10": (273, 128, None),
    "GB200": (8000, 186, 2500),
    "B300": (8000, 270, 2250),
    "B200": (8000, 180, 2250),
    "GH200 144G": (4900, 144, 989),
    "GH200": (4000, 96, 989),
    "H200 NVL": (4800, 141, 835),
    "H200": (4800, 141, 989),
    "H20": (4000, 96, 148),
    "H100 NVL": (3900, 94, 835),
    "H100 PCIe": (2000, 80, 756),
    "H800 PCIe": (2000, 80, 756),
    "H100": (3350, 80, 989),
    "H800": (3350, 80, 989),
    "A100 40GB": (1555, 40, 312),
    "A100 PCIe": (1935, 80, 312),
    "A100": (2039, 80, 312),
    "A40": (696, 48, 150),
    "A10G": (600, 24, 70),
    "A10": (600, 24, 125),
    "L40S": (864, 48, 362),
    "L40": (864, 48, 181),
    "L20": (864, 48, 119.5),
    "L4": (300, 24, 121),
    "T4": (320, 16, 65),
    "RTX 5090": (1792, 32, 209.5),
    "RTX 4090": (1008, 24, 165),
    "RTX 3090": (936, 24, 71),
    "MI355X": (8000, 288, 2500),
    "MI325X": (6000, 256, 1307),
    "MI300X": (5300, 192, 1307),
    "MI210": (1638, 64, 181),
}
GPU_NAMES = tuple(_SHEETS)
# Parts that share a name with a larger one.
_OTHER_PARTS = {"LAPTOP", "MIG", "TI"}


class Gpu(NamedTuple):
    """None is unknown."""

    name: str
    bytes_per_second: float | None = None
    memory_bytes: int | None = None
    flops_per_second: float | None = None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", name.upper().replace("RTX", "RTX ")))


def find_gpu(device: str) -> Gpu | None:
    """By a short name such as `h100-pcie`, or by the driver's."""
    words = _words(device)
    for name, (bandwidth, memory, teraflops) in _SHEETS.items():
        if _words(name) - {"RTX"} <= words and not words & _OTHER_PARTS:
            return Gpu(name, bandwidth * 10**9, memory * GIB, teraflops and teraflops * 10**12)
    return None


def peak_bytes_per_second(device: str) -> float | None:
    gpu = find_gpu(device)
    return gpu.bytes_per_second if gpu else None


def impossible_bandwidths(entries: Sequence[Entry], device: str) -> Iterator[str]:
    """Weights and caches are too large to stay in L2, so they cannot be read faster than memory allows."""
    peak = peak_bytes_per_second(device)
    terms = group((entry for entry in entries if entry.figures.get("device_ns")), lambda entry: entry.terms)
    whole = sum(figures.values["device_ns"] for figures in terms.values())
    rates = {}
    for name, figures in terms.items():
        fewest = (figures.get("weight_bytes") or 0) - figures.weight_spread[0] + (figures.get("kv_bytes") or 0)
        predicted = {figures.basis.get("weight_bytes"), figures.basis.get("kv_bytes")} & {"config", "estimated"}
        if predicted and figures.values["device_ns"] >= _TIME_SHARE_CHECKED * whole:
            rates["+".join(name)] = fewest * 1e9 / figures.values["device_ns"]
    if peak and rates and (rate := max(rates.values())) > _ROUNDING * peak:
        yield (
            f"{max(rates, key=rates.__getitem__)} would read {rate / 1e9:,.0f} GB/s, and this GPU's peak is "
            f"{peak / 1e9:,.0f}; check --weight-dtype, --kv-dtype, --tp and --context"
        )
