"""Maps of layers against terms."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ledgerprobe.analysis.results.figures import Row
from ledgerprobe.ledger.figures import Figures
from ledgerprobe.render.html.bars import Terms, in_model_order
from ledgerprobe.render.tables.shares import known_bytes, known_time
from ledgerprobe.render.text import count, duration, scaled

_SHADES = 6
_WIDEST_RANGE = 10**4  # Without a limit, one tiny cell would flatten the rest.
_LAYER_LABELS = 32
_MEASURES: dict[str, tuple[Callable[[Figures], int | None], Callable[[float], str]]] = {
    "bytes": (known_bytes, lambda amount: scaled(amount, "B")),
    "launches": (lambda figures: figures.get("kernels"), count),
    "time": (known_time, duration),
}
_Values = dict[tuple[int | None, Terms], float | None]


class HeatMap(NamedTuple):
    measure: str
    columns: list[str]
    layers: list[int | None]  # of the columns
    rows: dict[str, list[tuple[str, str]]]  # Each term has its cells' shades and descriptions.
    low: str
    high: str
    is_change: bool


def heat_maps(rows: Sequence[Row], steps: int, before: Sequence[Row] | None = None) -> list[HeatMap]:
    """Returns one for each measure that is known. With `before`, they show the change from it."""
    new = {(row.layers[0], row.terms): row.figures for row in rows}
    old = {(row.layers[0], row.terms): row.figures for row in before or ()}
    places = new.keys() | old.keys()
    if all(layer is None for layer, _ in places):
        return []
    maps = []
    for measure, (amount_of, show) in _MEASURES.items():
        sides = [new] if before is None else [new, old]
        if not all(any(map(amount_of, side.values())) for side in sides):
            continue
        values: _Values = {}
        for place in places:
            after = amount_of(new[place]) if place in new else 0
            earlier = amount_of(old[place]) if place in old else 0
            values[place] = None if after is None or earlier is None else (after - earlier) / steps
        maps.append(_heat_map(measure, values, show, is_change=before is not None))
    return maps


def _heat_map(measure: str, values: _Values, show: Callable[[float], str], is_change: bool) -> HeatMap:
    sizes = [abs(value) for value in values.values() if value]
    high = max(sizes, default=1)
    low = max(min(sizes, default=1), high / _WIDEST_RANGE)

    def cell(layer: int | None, terms: Terms) -> tuple[str, str]:
        if (layer, terms) not in values:
            return "", ""
        value = values[layer, terms]
        place = "outside the layers" if layer is None else f"layer {layer}"
        if not value:
            return ("unknown", f"{place}: unknown") if value is None else ("zero", f"{place}: 0")
        depth = math.log(max(abs(value) / low, 1)) / math.log(high / low) if high > low else 1
        sign, hue = "", "level"
        if is_change:
            sign, hue = ("+", "more") if value > 0 else ("-", "level")
        return f"{hue}{1 + round(depth * (_SHADES - 1))}", f"{place}: {sign}{show(abs(value))}"

    layers = sorted({layer for layer, _ in values}, key=lambda layer: (layer is None, layer))
    stride = 2 ** max(math.ceil(math.log2(len(layers) / _LAYER_LABELS)), 0)
    columns = ["out" if layer is None else "" if layer % stride else str(layer) for layer in layers]
    rows = {}
    for terms in in_model_order(terms for _, terms in values):
        rows["+".join(terms)] = [cell(layer, terms) for layer in layers]
    return HeatMap(measure, columns, layers, rows, show(low) if sizes else "", show(high) if sizes else "", is_change)
