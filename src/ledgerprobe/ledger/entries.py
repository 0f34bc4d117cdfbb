"""Where a launch stands in a step, and sums over a ledger's entries."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ledgerprobe.ledger.detail import LaunchDetail
from ledgerprobe.ledger.figures import OTHER_MODELS, Entry, Figures, sum_if_known
from ledgerprobe.store.records.program import Segment

PRODUCTS = frozenset({"attn_proj", "mlp_proj", "moe", "gemm"})
_SEGMENTS: dict[tuple[str, ...], Segment] = {
    ("input_prep",): "input_prep",
    ("lm_head",): "head",
    ("sampler",): "sampler",
    ("draft",): "draft",
    ("encoder",): "encoder",
}
_TABLE_FROM = 8  # times the activations of the largest product


class Place(NamedTuple):
    layer: int | None
    terms: tuple[str, ...]


def segment_of(terms: tuple[str, ...]) -> Segment:
    return _SEGMENTS.get(terms[:1] if is_another_models(terms) else terms, "forward")


def is_another_models(terms: tuple[str, ...]) -> bool:
    """A drafter's or an encoder's."""
    return not OTHER_MODELS.isdisjoint(terms)


def own_terms(terms: tuple[str, ...]) -> tuple[str, ...]:
    """Less the one that says whose launch it is."""
    return tuple(term for term in terms if term not in OTHER_MODELS)


def positions_in_layers(layers: Iterable[int | None]) -> list[int]:
    """Each launch's place among those of its layer."""
    seen: Counter[int | None] = Counter()
    positions = []
    for layer in layers:
        positions.append(seen[layer])
        seen[layer] += 1
    return positions


def detail_of(entry: Entry) -> LaunchDetail:
    return entry.describe() if entry.describe else LaunchDetail(entry.name)


def launches_of(entries: Iterable[Entry]) -> int:
    return sum(entry.figures.get("kernels") or 0 for entry in entries)


def time_of(entries: Iterable[Entry]) -> int:
    return sum((entry.figures.get("device_ns") or 0) + (entry.figures.get("copy_ns") or 0) for entry in entries)


def activations_of(entries: Iterable[Entry]) -> int | None:
    """None unless every launch's are known."""
    return sum_if_known(entry.figures.get("activation_bytes") for entry in entries)


def knows_bytes(entries: Sequence[Entry]) -> bool:
    """Whether the layers' weights are known, without which a sum of bytes says little of the step."""
    if any("weight_bytes" in doubt.columns for entry in entries for doubt in entry.figures.doubts):
        return False
    kinds = [[entry for entry in entries if term in entry.terms] for term in PRODUCTS - {"gemm"}]
    return all(any(e.figures.get("weight_bytes") for e in own) for own in [*filter(None, kinds), entries])


def names_of(entries: Iterable[Entry]) -> Counter[str]:
    names: Counter[str] = Counter()
    for entry in entries:
        names[entry.name] += entry.figures.get("kernels") or entry.figures.get("copies") or 0
    return +names


def table_movers(entries: Sequence[Entry], term: str) -> list[Entry]:
    """Launches that move too much for it to be the step's own tokens, and so move a table."""

    def each(entry: Entry) -> float:
        return (activations_of([entry]) or 0) / (launches_of([entry]) or entry.figures.get("copies") or 1)

    largest = max((each(entry) for entry in entries if PRODUCTS & set(entry.terms)), default=0)
    return [entry for entry in entries if entry.terms == (term,) and each(entry) > _TABLE_FROM * largest > 0]


def forget(figures: Figures, *columns: str) -> None:
    for column in columns:
        figures.values.pop(column, None)
        figures.basis.pop(column, None)
        figures.deviations.pop(column, None)


def grow(figures: Figures, column: str, factor: float | None) -> None:
    """A factor of None is unknown, and so makes the figure unknown."""
    if not figures.get(column) or factor == 1:
        return
    if factor is None:
        forget(figures, column)
        return
    figures.values[column] = round(figures.values[column] * factor)
    if column in figures.basis:
        figures.basis[column] = "estimated"
