"""Peak memory bandwidth of common GPUs, from their makers' data sheets."""

import re

# The first match wins. Gigabytes a second.
_PEAK_BANDWIDTH = {
    "GB10": 273, "B300": 8000, "B200": 8000, "GH200": 4900, "H200": 4800, "H20": 4000, "H100 NVL": 3900,
    "H100 PCIe": 2000, "H800 PCIe": 2000, "H100": 3350, "H800": 3350, "A100.*40GB": 1555, "A100": 2039, "A40": 696,
    "A10G": 600, "A10": 600, "L40S?": 864, "L20": 864, "L4": 300, "T4": 320, "RTX 5090": 1792, "RTX 4090": 1008,
    "RTX 3090": 936, "MI355X": 8000, "MI325X": 6000, "MI300X": 5300, "MI210": 1638,
}  # fmt: skip


def peak_bytes_per_second(device: str) -> int | None:
    matching = (rate for name, rate in _PEAK_BANDWIDTH.items() if re.search(rf"{name}\b", device, re.IGNORECASE))
    return next((rate * 10**9 for rate in matching), None)
