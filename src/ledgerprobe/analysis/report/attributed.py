"""How much of a recording's kernel time has a term, and whether its bytes are believable."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ledgerprobe.attribution.gpus import peak_bytes_per_second
from ledgerprobe.ledger.figures import Entry, Figures, group

_UNKNOWN_LISTED = 5
_TIME_SHARE_CHECKED = 0.05
_ROUNDING = 1.05


class UnknownKernel(NamedTuple):
    name: str
    kernels: int
    device_ns: int


class Attributed(NamedTuple):
    share: float  # of kernel time, with a term other than `other`
    gemm_share: float  # in products whose role is unknown
    largest_unknown: list[UnknownKernel]


def attributed(entries: Sequence[Entry]) -> Attributed | None:
    def time(figures: Figures) -> int:
        return figures.get("device_ns") or 0

    whole = sum(time(entry.figures) for entry in entries)
    if not whole:
        return None
    others = (e for e in entries if e.terms == ("other",) and e.segment != "draft" and time(e.figures))
    unknown = group(others, lambda entry: entry.name)
    drafting = sum(time(entry.figures) for entry in entries if entry.segment == "draft")
    largest = sorted(unknown.items(), key=lambda item: -time(item[1]))[:_UNKNOWN_LISTED]
    return Attributed(
        1 - (drafting + sum(map(time, unknown.values()))) / whole,
        sum(time(entry.figures) for entry in entries if "gemm" in entry.terms) / whole,
        [UnknownKernel(name, figures.values["kernels"], time(figures)) for name, figures in largest],
    )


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
