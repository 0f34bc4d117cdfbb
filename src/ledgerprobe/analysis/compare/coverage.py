"""Which launches of a step have unknown figures, and so whether two sums of them can be compared."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ledgerprobe.analysis.compare.like_for_like import SameStep
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures, error_of_difference, in_term_order, total

_BULK = {
    "kv_bytes": {"attention", "linear_attention"},
    "weight_bytes": {"attn_proj", "mlp_proj", "moe", "gemm", "lm_head"},
}
Unknown = Counter[tuple[tuple[str, ...], str]]  # launches, by their terms and the column that they lack


def cover_the_same(step: SameStep, columns: Sequence[str]) -> bool:
    return _unknown(step.before, columns) == _unknown(step.after, columns)


def figures_differ(old: Figures, new: Figures, column: str) -> bool:
    """Only if both know the column, and for as many of their launches."""
    before, after = old.get(column), new.get(column)
    if before is None or after is None or old.is_whole(column) != new.is_whole(column):
        return False
    error = error_of_difference(old, new, column)
    # A sampled figure is a mean, which has also been rounded.
    return abs(after - before) > (error + 1 if error else 0)


def terms_without_bytes(entries: Iterable[Entry]) -> str:
    return ", ".join(in_term_order(term for terms, _ in _unknown(entries, BYTE_COLUMNS) for term in terms))


def why_bytes_are_not_comparable(step: SameStep) -> str | None:
    """Two sums compare if each is whole, or both lack the same few launches."""
    if not (step.before and step.after):
        return "one run has no launches in it"
    if not _knows_the_bulk(step, "weight_bytes"):
        return "the weights of some products are unknown; import with --model"
    if not _knows_the_bulk(step, "kv_bytes"):
        return "the KV bytes are unknown; import both with --model and one --context"
    return None if cover_the_same(step, BYTE_COLUMNS) else "the runs know the bytes of different launches"


def comparable_flops(step: SameStep) -> list[int | None]:
    """Each side's. Where they know those of different launches, only the products', which are nearly all."""
    if not _knows_the_bulk(step, "weight_bytes"):
        return [None, None]
    everything = cover_the_same(step, ["flops"])
    return [
        total(entry for entry in side if everything or _BULK["weight_bytes"].intersection(entry.terms)).get("flops")
        for side in (step.before, step.after)
    ]


def comparable_sums(step: SameStep, column: str) -> list[int | None]:
    """Each side's, if both know most of it and lack the same launches."""
    if (column in _BULK and not _knows_the_bulk(step, column)) or not cover_the_same(step, [column]):
        return [None, None]
    return [total(side).get(column) for side in (step.before, step.after)]


def _knows_the_bulk(step: SameStep, column: str) -> bool:
    """Whether both sides know it for the terms that can hold most of a step's bytes."""
    return all(
        total(entries).get(column) is not None
        for side in (step.before, step.after)
        for term in _BULK[column]
        if (entries := [entry for entry in side if term in entry.terms])
    )


def _unknown(entries: Iterable[Entry], columns: Sequence[str]) -> Unknown:
    unknown: Unknown = Counter()
    for entry in entries:
        for column in columns:
            if not entry.figures.is_whole(column):
                unknown[entry.terms, column] += entry.figures.get("kernels") or 1
    return unknown
