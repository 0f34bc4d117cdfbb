"""The launches that a page can open, as data for its script. Whatever recurs is kept once, and given by number."""

import json
from collections.abc import Hashable
from typing import Any

from markupsafe import Markup

from ledgerprobe.analysis.results.explain import LaunchResult, LayersResult, StepLaunchesResult
from ledgerprobe.ledger.figures import BYTE_COLUMNS, summed
from ledgerprobe.render.tables.blocks import Block, Facts, Lines, Table
from ledgerprobe.render.tables.explain import (
    figure_cells,
    launch_blocks,
    launch_names,
    launched_from,
    step_title,
    time_cell,
)
from ledgerprobe.render.text import printable, ranges

_SHOWN = ("kernels", *BYTE_COLUMNS, "flops")


class PageLaunches:
    def __init__(self) -> None:
        self._steps: list[dict[str, Any]] = []
        self._pieces: dict[Hashable, int] = {}  # Each is a launch, or a block of what is known of one.
        self._launches: dict[tuple[object, ...], int] = {}

    def add(self, shown: StepLaunchesResult) -> int:
        """Returns the step's number."""
        names = launch_names(shown)
        parts = [self._part(part, names) for part in shown.parts]
        self._steps.append({"title": step_title(shown), "notes": shown.notes, "parts": parts})
        return len(self._steps) - 1

    def as_json(self) -> Markup:
        """No name can end the element that holds this, as it has no angle bracket."""
        text = json.dumps({"steps": self._steps, "pieces": list(self._pieces)}, separators=(",", ":"))
        return Markup(text.replace("<", "\\u003c"))

    def _part(self, part: LayersResult, names: dict[str, str]) -> dict[str, Any]:
        launches = [self._launch(launch, part.only_layer, names[launch.name]) for launch in part.launches]
        data: dict[str, Any] = {"layers": part.layers, "label": ranges(part.layers), "launches": launches}
        if any("device_ns" in figures.values for launch in part.launches for figures in launch.by_layer):
            data["times"] = [_times(launch) for launch in part.launches]
        return data

    def _launch(self, launch: LaunchResult, layer: int | None, name: str) -> int:
        """The slowest steps are often of one size, and then have nearly all their launches in common."""
        figures = launch.by_layer[0]
        marks = (*figures.basis.items(), frozenset(figures.partial), figures.doubts)
        identity: tuple[object, ...] = (
            launch.name,
            name,
            launch.terms,
            layer,
            launch.detail,
            *map(figures.get, _SHOWN),
            marks,
        )
        if identity not in self._launches:
            self._launches[identity] = self._new_launch(launch, layer, name)
        return self._launches[identity]

    def _new_launch(self, launch: LaunchResult, layer: int | None, name: str) -> int:
        kernels, moved, _ = figure_cells(launch.by_layer[0])
        blocks = tuple(self._number(_block(block)) for block in launch_blocks(launch, layer))
        labels = _texts(name, "+".join(launch.terms), launched_from(launch.detail))
        return self._number((printable(launch.name), *labels, kernels.text, moved.text, blocks))

    def _number(self, piece: Hashable) -> int:
        return self._pieces.setdefault(piece, len(self._pieces))


def _times(launch: LaunchResult) -> list[str]:
    """That of each layer, and then their mean."""
    mean = time_cell(summed(launch.by_layer), len(launch.by_layer))
    return [*(time_cell(figures).text for figures in launch.by_layer), mean.text]


def _block(block: Block) -> Hashable:
    match block:
        case Table():
            headings = tuple((column.one_line, column.is_figure) for column in block.columns)
            return "table", headings, tuple(_texts(*(cell.text for cell in line.cells)) for line in block.lines)
        case Facts():
            return "facts", tuple(_texts(*item) for item in block.items)
    assert isinstance(block, Lines)
    return "lines", _texts(*block.lines)


def _texts(*texts: str) -> tuple[str, ...]:
    return tuple(map(printable, texts))
