"""How much of a recording's kernel time has a term."""

from collections.abc import Sequence
from typing import NamedTuple

from ledgerprobe.ledger.figures import Entry, Figures, group

_UNKNOWN_LISTED = 5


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
    others = (e for e in entries if e.terms == ("other",) and time(e.figures))
    unknown = group(others, lambda entry: entry.name)
    drafting = sum(time(entry.figures) for entry in entries if entry.terms == ("draft",))
    largest = sorted(unknown.items(), key=lambda item: -time(item[1]))[:_UNKNOWN_LISTED]
    return Attributed(
        1 - (drafting + sum(map(time, unknown.values()))) / whole,
        sum(time(entry.figures) for entry in entries if "gemm" in entry.terms) / whole,
        [UnknownKernel(name, figures.values["kernels"], time(figures)) for name, figures in largest],
    )
