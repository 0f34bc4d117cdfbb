"""The page of `size`: each layout's throughput against its latency, and the table."""

import math
from typing import NamedTuple

from ledgerprobe.analysis.results.size import CurvePoint, Size, SizeResult
from ledgerprobe.render.html.page import render
from ledgerprobe.render.tables.size import KEY, layout_table, layout_words, miss_lines, question_lines, size_warnings
from ledgerprobe.render.text import count, duration

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 1170, 14, 400
_HUES = 8
_BEYOND_THE_TARGET = 2  # The latency's axis goes to at most so many times the target.


class LinearAxis:
    """It runs from 0 to a round number."""

    def __init__(self, most: float, start: int, end: int) -> None:
        decade: float = 10 ** math.floor(math.log10(most / 6))
        self._step = next(decade * multiple for multiple in (1, 2, 5, 10) if most / (decade * multiple) <= 7)
        self._steps = math.ceil(most / self._step)
        self.start, self.end, self.most = start, end, self._step * self._steps

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.most, 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.at(index * self._step), count(index * self._step)) for index in range(self._steps + 1)]


class LayoutCurve(NamedTuple):
    number: int
    hue: int
    label: str
    is_apart: bool
    marks: list[tuple[float, float, str]]  # Each batch has its x, y and description.
    chosen: tuple[float, float]  # The layout runs here at the workload's rate.


class ThroughputPlot(NamedTuple):
    x: LinearAxis
    y: LinearAxis
    target: float | None
    curves: list[LayoutCurve]


def size_page(result: SizeResult, curves: list[list[CurvePoint]]) -> str:
    """There is a curve for each layout."""
    size = result.document
    return render(
        "size.html",
        title=f"{size.model} {result.source}",
        views=[None],
        first_view=0,
        question=question_lines(size),
        plot=_plot(size, curves) if curves else None,
        layouts=layout_table(size),
        key=KEY,
        percentile=f"p{size.workload.percentile:g}",
        notes={"GPUs with no layout": miss_lines(size), "Warnings": size_warnings(size)},
    )


def _plot(size: Size, curves: list[list[CurvePoint]]) -> ThroughputPlot:
    target = size.workload.tpot_ms
    slowest = max(point.tpot_ms for curve in curves for point in curve)
    x = LinearAxis(min(slowest, _BEYOND_THE_TARGET * target) if target else slowest, _LEFT, _RIGHT)
    curves = [[point for point in curve if point.tpot_ms <= x.most] for curve in curves]
    y = LinearAxis(max(point.tokens_per_gpu for curve in curves for point in curve), _BOTTOM, _TOP)
    drawn = []
    for index, (layout, curve) in enumerate(zip(size.layouts, curves, strict=True)):
        marks = []
        for point in curve:
            words = (
                f"batch {point.batch:,}: {duration(1e6 * point.tpot_ms)}, {count(point.tokens_per_gpu)} tokens/s a GPU"
            )
            marks.append((x.at(point.tpot_ms), y.at(point.tokens_per_gpu), words))
        chosen = x.at(layout.tpot_percentile_ms), y.at(layout.tokens_per_second_per_gpu)
        drawn.append(LayoutCurve(index + 1, index % _HUES, layout_words(layout), layout.mode == "apart", marks, chosen))
    return ThroughputPlot(x, y, x.at(target) if target and target <= x.most else None, drawn)
