"""The ledger's figures, each with its basis, and how they add up."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple, TypeVar

from ledgerprobe.ledger.detail import Describe
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.step import Phase

TERMS = (
    "input_prep", "kv_transfer", "encoder", "embedding", "norm", "residual", "attn_proj", "rope", "kv_write",
    "attention", "linear_attention", "softmax", "mlp_proj", "activation", "routing", "moe", "gemm", "lora", "quant",
    "collective", "lm_head", "sampler", "draft", "copy", "other",
)  # fmt: skip
OTHER_MODELS = frozenset({"draft", "encoder"})  # These say whose a launch is, and stand before its own terms.
BYTE_COLUMNS = ("weight_bytes", "activation_bytes", "kv_bytes")
COLUMNS = (
    "kernels", "graph_kernels", "host_launches", "copies", *BYTE_COLUMNS, "dram_bytes", "flops", "device_ns", "copy_ns",
    "waiting_ns",
)  # fmt: skip
# The weakest basis comes last. A sum is only as good as its weakest part.
BASES = ("measured", "kernels", "operators", "operands", "config", "sampled", "estimated", "predicted")
MEASURED_COLUMNS = frozenset({"dram_bytes", "device_ns", "copy_ns", "waiting_ns"})  # No operand gives these.
SAMPLE_GROUPS = 16
_STUDENTS_T = 2.131  # for 95% confidence from that many groups

_Group = TypeVar("_Group", bound=Hashable)


class Doubt(NamedTuple):
    """What a check found wrong with a launch."""

    check: str
    detail: str
    columns: tuple[str, ...] = ()  # that cannot be trusted
    is_too_low: bool = False  # They then stay, as a part of the whole.
    is_of_the_step: bool = False  # It is not the fault of the launches that bear it, so their layers are not named.


@dataclass
class Figures:
    """Sums over some launches. A column that `values` lacks is unknown."""

    values: dict[str, int] = field(default_factory=dict)
    basis: dict[str, str] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)  # columns known for only some of the launches
    weight_spread: tuple[int, int] = (0, 0)  # how far below and above its estimate the expert traffic can lie
    exact_parts: dict[str, int] = field(default_factory=dict)  # of the estimated columns, how much is not estimated
    # For each sampled column, how far each random group of the sample pulls its value. Unlike errors, these add up.
    deviations: dict[str, tuple[float, ...]] = field(default_factory=dict)
    doubts: frozenset[Doubt] = frozenset()

    def doubt(self, doubt: Doubt) -> None:
        self.doubts |= {doubt}
        self.partial.update(doubt.columns)
        for column in () if doubt.is_too_low else doubt.columns:
            for table in (self.values, self.basis, self.exact_parts, self.deviations):
                table.pop(column, None)
            if column == "weight_bytes":
                self.weight_spread = (0, 0)

    def add(self, other: "Figures") -> None:
        if self.values and other.values:
            self.partial |= self.values.keys() ^ other.values.keys()
        self.partial |= other.partial
        if other.doubts:
            self.doubts |= other.doubts
        if "estimated" in self.basis.values() or "estimated" in other.basis.values():
            estimated = {name for each in (self, other) for name, basis in each.basis.items() if basis == "estimated"}
            self.exact_parts = {name: self.exact_part(name) + other.exact_part(name) for name in estimated}
        for column, value in other.values.items():
            self.values[column] = self.values.get(column, 0) + value
        for column, basis in other.basis.items():
            if self.basis.setdefault(column, basis) != basis:
                self.basis[column] = max(basis, self.basis[column], key=BASES.index)
        for column, theirs in other.deviations.items():
            ours = self.deviations.get(column)
            self.deviations[column] = tuple(map(add, ours, theirs)) if ours else theirs
        below, above = other.weight_spread
        self.weight_spread = (self.weight_spread[0] + below, self.weight_spread[1] + above)

    def get(self, column: str) -> int | None:
        """Known parts that sum to nothing say nothing of the whole."""
        value = self.values.get(column)
        return None if value == 0 and column in self.partial else value

    def is_whole(self, *columns: str) -> bool:
        """Whether they are known for every launch."""
        return all(column in self.values and column not in self.partial for column in columns)

    def error(self, *columns: str) -> float | None:
        """How far sampling may have put the sum of these columns off, at 95% confidence. None if none is sampled."""
        sampled = [self.deviations[column] for column in columns if column in self.deviations]
        if not sampled:
            return None
        squares = sum(sum(group) ** 2 for group in zip(*sampled, strict=True))
        return _STUDENTS_T * math.sqrt(squares * SAMPLE_GROUPS / (SAMPLE_GROUPS - 1))

    def estimated_shares(self) -> dict[str, float]:
        """For each column that is marked as estimated, the share of its value that is."""
        marked = (column for column in COLUMNS if self.basis.get(column) == "estimated" and self.values.get(column))
        return {column: 1 - self.exact_part(column) / self.values[column] for column in marked}

    def exact_part(self, column: str) -> int:
        return (self.exact_parts if self.basis.get(column) == "estimated" else self.values).get(column, 0)

    def times(self, factor: float) -> "Figures":
        values, exact_parts, (below, above) = dict(self.values), dict(self.exact_parts), self.weight_spread
        if factor != 1:
            values = {column: round(value * factor) for column, value in values.items()}
            exact_parts = {column: round(value * factor) for column, value in exact_parts.items()}
            below, above = round(below * factor), round(above * factor)
        deviations = {column: tuple(each * factor for each in own) for column, own in self.deviations.items()}
        return Figures(
            values, dict(self.basis), set(self.partial), (below, above), exact_parts, deviations, self.doubts
        )

    @property
    def bytes(self) -> int | None:
        known = [value for value in map(self.get, BYTE_COLUMNS) if value is not None]
        return sum(known) if known else None

    @property
    def bytes_per_second(self) -> int | None:
        """Unknown if some of the bytes have no time, since it would then be too high."""
        time = (self.get("device_ns") or 0) + (self.get("copy_ns") or 0)
        return self.bytes * 10**9 // time if self.bytes and time and "device_ns" not in self.partial else None


class Entry(NamedTuple):
    """One launch of one program, summed over the steps of a phase. Every view of the ledger groups these."""

    phase: Phase
    segment: Segment
    layer: int | None
    terms: tuple[str, ...]
    name: str
    position: int  # among the launches of its layer in its program
    figures: Figures
    describe: Describe | None = None  # A sum over steps of several sizes has none, and nor has a prediction.


def error_of_difference(one: Figures, other: Figures, *columns: str) -> float:
    """Between the sums of these columns in two runs. It is 0 if neither is sampled."""
    return math.hypot(one.error(*columns) or 0, other.error(*columns) or 0)


def sum_if_known(values: Iterable[int | None]) -> int | None:
    parts = list(values)
    return None if None in parts else sum(filter(None, parts))


def summed(parts: Iterable[Figures]) -> Figures:
    """Identical layers share one object for their figures, which is multiplied instead of added again."""
    parts = list(parts)
    counts = Counter(map(id, parts))
    whole = Figures()
    for part in dict(zip(map(id, parts), parts, strict=True)).values():
        count = counts[id(part)]
        whole.add(part if count == 1 else part.times(count))
    return whole


def total(entries: Iterable[Entry]) -> Figures:
    return summed([entry.figures for entry in entries])


def group(entries: Iterable[Entry], by: Callable[[Entry], _Group]) -> dict[_Group, Figures]:
    """Groups that are made of the same figures share their sum, so a caller must copy one to change it."""
    members: dict[_Group, list[Figures]] = defaultdict(list)
    for entry in entries:
        members[by(entry)].append(entry.figures)
    sums: dict[tuple[int, ...], Figures] = {}
    groups = {}
    for key, parts in members.items():
        identity = tuple(map(id, parts))
        if identity not in sums:
            sums[identity] = summed(parts)
        groups[key] = sums[identity]
    return groups


def in_term_order(terms: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(terms), key=lambda term: (term not in OTHER_MODELS, TERMS.index(term))))
