"""Groups one phase's entries into rows, by layer, by term or by kernel."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from ledgerprobe.analysis.results.figures import Row
from ledgerprobe.ledger.figures import BYTE_COLUMNS, TERMS, Entry, Figures, group, summed

_BEFORE_THE_LAYERS = {"input_prep", "kv_transfer", "encoder", "embedding", "rope"}
_FOLDED_ON = ("kernels", "copies", *BYTE_COLUMNS, "flops")


class _Label(NamedTuple):
    layer: int | None
    terms: tuple[str, ...]
    name: str | None = None
    position: int | None = None


def group_rows(entries: Iterable[Entry], by: str, in_launch_order: bool = False) -> list[Row]:
    """`in_launch_order` keeps each launch apart, which is for a report of one layer."""

    def label_of(entry: Entry) -> _Label:
        if by != "kernel":
            return _Label(entry.layer if by == "layer" else None, entry.terms)
        if in_launch_order:
            return _Label(entry.layer, entry.terms, entry.name, entry.position)
        return _Label(None, entry.terms, entry.name)

    def order(row: tuple[_Label, Figures]) -> tuple[object, ...]:
        label, figures = row
        if by != "kernel":
            return model_order(label.layer if by == "layer" else 0, label.terms)
        if in_launch_order:
            return (label.position,)
        return -(figures.get("device_ns") or 0), -(figures.bytes or 0)

    ordered = sorted(group(entries, label_of).items(), key=order)
    return [Row((label.layer,), label.terms, label.name, figures) for label, figures in ordered]


def model_order(layer: int | None, terms: tuple[str, ...]) -> tuple[object, ...]:
    stage = 1 if layer is not None else 0 if terms[0] in _BEFORE_THE_LAYERS else 2
    return (stage, layer or 0, [TERMS.index(term) for term in terms])


def fold_layers(rows: Iterable[Row]) -> list[Row]:
    """Layers whose rows are identical, times aside, become one set of rows that hold their sums."""
    alike: dict[object, list[list[Row]]] = {}
    for position, (layers, grouped) in enumerate(groupby(rows, lambda row: row.layers)):
        block = list(grouped)
        content = tuple((row.terms, row.name, *map(row.figures.get, _FOLDED_ON)) for row in block)
        alike.setdefault(position if layers == (None,) else content, []).append(block)
    folded = []
    for blocks in alike.values():
        layers = tuple(block[0].layers[0] for block in blocks)
        for same in zip(*blocks, strict=True):
            folded.append(Row(layers, same[0].terms, same[0].name, summed(row.figures for row in same)))
    return folded
