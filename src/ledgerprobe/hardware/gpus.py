"""Common GPUs, by the figures that their makers publish."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ledgerprobe.ledger.figures import Entry, group

_TIME_SHARE_CHECKED = 0.05
_ROUNDING = 1.05
GIB = 2**30
# The shares of a part's nominal memory that CUDA does not offer. GDDR keeps its error correction in the same chips.
_RESERVED, _RESERVED_WITH_INLINE_ECC = 0.01, 0.075
_NETWORK_BYTES_PER_SECOND = 50 * 10**9  # assumed: a 400 Gb/s adapter for each GPU
_SLOWEST_FABRIC = 100 * 10**9


class _Sheet(NamedTuple):
    bandwidth: int  # GB/s
    memory: float  # GiB
    teraflops: tuple[float | None, ...]  # dense, at 16, 8 and 4 bits, as far as it has such arithmetic
    link: int  # GB/s that it can send to the other GPUs of its node, over NVLink, Infinity Fabric or PCIe
    also: str = ""  # words that may come with its name, besides its maker and its memory
    node_gpus: int = 8
    reserved: float = _RESERVED


# These parts' figures are from other people's tables, and not from the makers' own sheets:
# - GB300: https://verda.com/blog/gb300-nvl72-architecture
# - H20-3e and A800: hardware_spec.md in citsjtu2020/LLM-Prof on GitHub.
# - MI350X: PyTorch's torch/_inductor/analysis/device_info.py, with FP4 at twice FP8 and the MI355X's links.
# - RTX PRO 6000 and RTX 6000 Ada: the copies of NVIDIA's sheets in atineoSE/coding-model-seeks-gpu on GitHub.
# - RTX A6000: its memory is from sysrqmts.com.
# - The A30, the RTX A6000's arithmetic, and the RTX PRO 6000's Server and Max-Q editions: as public code quotes them.
_SHEETS = {
    "GB10": _Sheet(273, 119.6, (None, None, 500), 25, "128GB DGX Spark", node_gpus=1, reserved=0),
    "GB300": _Sheet(8000, 279, (2500, 5000, 15000), 900, "NVL72 288GB HBM3e", node_gpus=72),
    "GB200": _Sheet(8000, 186, (2500, 5000, 10000), 900, "NVL72 192GB HBM3e", node_gpus=72),
    "B300": _Sheet(8000, 270, (2250, 4500, 14000), 900, "SXM SXM6 AC PC 288GB HBM3e"),
    "B200": _Sheet(8000, 180, (2250, 4500, 9000), 900, "SXM SXM6 192GB HBM3e"),
    "GH200 144G": _Sheet(4900, 144, (989, 1979), 450, "HBM3e", node_gpus=2),
    "GH200": _Sheet(4000, 96, (989, 1979), 450, "120GB 480GB HBM3", node_gpus=1),  # those sizes are its CPU's
    "H200 NVL": _Sheet(4800, 141, (835, 1671), 450, "PCIe HBM3e", node_gpus=4),
    "H200": _Sheet(4800, 141, (989, 1979), 450, "SXM SXM5 HBM3e"),
    "H20-3e": _Sheet(4800, 141, (148, 296), 450, "SXM SXM5 HBM3e"),
    "H20": _Sheet(4000, 96, (148, 296), 450, "SXM SXM5 HBM3"),
    "H100 NVL": _Sheet(3900, 94, (835, 1671), 300, "PCIe HBM3", node_gpus=2),
    "H100 PCIe": _Sheet(2000, 80, (756, 1513), 64, "HBM2e"),
    "H800 PCIe": _Sheet(2000, 80, (756, 1513), 64, "HBM2e"),
    "H100": _Sheet(3350, 80, (989, 1979), 450, "SXM SXM5 HBM3"),
    "H800": _Sheet(3350, 80, (989, 1979), 200, "SXM SXM5 HBM3"),
    "A100": _Sheet(2039, 80, (312,), 300, "SXM SXM4 HBM2e"),
    "A100 PCIe": _Sheet(1935, 80, (312,), 32, "HBM2e"),
    "A100 40GB": _Sheet(1555, 40, (312,), 300, "SXM SXM4 HBM2"),
    "A100 PCIe 40GB": _Sheet(1555, 40, (312,), 32, "HBM2"),
    "A800": _Sheet(2039, 80, (312,), 200, "SXM SXM4 HBM2e"),
    "A30": _Sheet(933, 24, (165,), 32, "PCIe HBM2"),
    "A40": _Sheet(696, 48, (150,), 32, "PCIe", reserved=_RESERVED_WITH_INLINE_ECC),
    "A10G": _Sheet(600, 24, (70,), 32, "PCIe", reserved=_RESERVED_WITH_INLINE_ECC),
    "A10": _Sheet(600, 24, (125,), 32, "PCIe", reserved=_RESERVED_WITH_INLINE_ECC),
    "L40S": _Sheet(864, 48, (362, 733), 32, "PCIe", reserved=_RESERVED_WITH_INLINE_ECC),
    "L40": _Sheet(864, 48, (181, 362), 32, "PCIe", reserved=_RESERVED_WITH_INLINE_ECC),
    "L20": _Sheet(864, 48, (119.5, 239), 32, "PCIe", reserved=_RESERVED_WITH_INLINE_ECC),
    "L4": _Sheet(300, 24, (121, 242), 32, "PCIe", reserved=_RESERVED_WITH_INLINE_ECC),
    "T4": _Sheet(320, 16, (65,), 16, "PCIe", reserved=_RESERVED_WITH_INLINE_ECC),
    "RTX PRO 6000": _Sheet(1792, 96, (503.8, 1007.6, 2015.2), 64, "Blackwell Workstation Edition"),
    "RTX PRO 6000 Max-Q": _Sheet(1792, 96, (438.9, 877.8, 1755.6), 64, "Blackwell Workstation Edition"),
    "RTX PRO 6000 Server": _Sheet(1597, 96, (468, 936, 1872), 64, "Blackwell Edition"),
    "RTX 6000 Ada": _Sheet(960, 48, (364.2, 728.5), 32, "Generation"),
    "RTX A6000": _Sheet(768, 48, (154.8,), 32),
    "RTX 5090": _Sheet(1792, 32, (209.5, 419, 1676), 64),
    "RTX 4090": _Sheet(1008, 24, (165, 330), 32),
    "RTX 3090": _Sheet(936, 24, (71,), 32),
    "MI355X": _Sheet(8000, 288, (2500, 5000, 10000), 538, "OAM VF HBM3e"),
    "MI350X": _Sheet(8000, 288, (2309.6, 4614, 9228), 538, "OAM VF HBM3e"),
    "MI325X": _Sheet(6000, 256, (1307, 2615), 448, "OAM VF HBM3e"),
    "MI300X": _Sheet(5300, 192, (1307, 2615), 448, "OAM VF HF HBM3"),
    "MI210": _Sheet(1638, 64, (181,), 32, "PCIe"),
}
GPU_NAMES = tuple(_SHEETS)
_BRANDS = {"NVIDIA", "GEFORCE", "TESLA", "RTX", "HGX", "DGX", "TENSOR", "CORE", "GPU", "AMD", "INSTINCT"}
# Other ways to write the same words, in capitals.
_SPELLINGS = (
    (r"[\W_]+", " "),
    (r"\b(RTX|RTXPRO|PRO)(?=A?\d)", r"\1 "),
    (r"\bRTXPRO\b", "RTX PRO"),
    (r"\bMAXQ\b", "MAX Q"),
    (r"\b(\d+) ?G(I?B)?\b", r"\1GB"),
    (r"\b(MI325|MI350|MI355) OAM\b", r"\1X"),
)


class Gpu(NamedTuple):
    """None is unknown."""

    name: str
    bytes_per_second: float | None = None
    memory_bytes: int | None = None
    flops_per_second: float | None = None  # at 16 bits
    fp8_flops_per_second: float | None = None
    fp4_flops_per_second: float | None = None
    reserved_bytes: int = 0  # of its memory, by the driver and for error correction
    link_bytes_per_second: float | None = None  # that it can send within its node
    network_bytes_per_second: float = _NETWORK_BYTES_PER_SECOND  # and to other nodes
    node_gpus: int = 8

    def peak_flops(self, bits: int) -> float | None:
        """A GPU with no arithmetic of that width unpacks the weights and works in 16 bits."""
        return {8: self.fp8_flops_per_second, 4: self.fp4_flops_per_second}.get(bits) or self.flops_per_second

    @property
    def has_only_pcie(self) -> bool:
        """Between the GPUs of its node."""
        return self.node_gpus > 1 and 0 < (self.link_bytes_per_second or 0) < _SLOWEST_FABRIC

    @property
    def visible_bytes(self) -> int | None:
        """The memory that an engine takes its share of."""
        return self.memory_bytes and self.memory_bytes - self.reserved_bytes


def _words(name: str) -> set[str]:
    name = name.upper()
    for pattern, usual in _SPELLINGS:
        name = re.sub(pattern, usual, name)
    return set(name.split()) - _BRANDS


@lru_cache(maxsize=256)
def find_gpu(device: str) -> Gpu | None:
    """By a short name such as `h100-pcie`, or by the driver's. Any other word may mean another part, or a slice."""
    words = _words(device)
    for name, sheet in _SHEETS.items():
        if _words(name) <= words <= _words(f"{name} {sheet.also} {sheet.memory:.0f}GB"):
            wide, fp8, fp4, *_ = (peak and peak * 10**12 for peak in (*sheet.teraflops, None, None))
            memory = round(sheet.memory * GIB)
            return Gpu(
                *(name, sheet.bandwidth * 10**9, memory, wide, fp8, fp4),
                reserved_bytes=round(sheet.reserved * memory),
                link_bytes_per_second=sheet.link * 10**9,
                node_gpus=sheet.node_gpus,
            )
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
