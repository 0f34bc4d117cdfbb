"""Turns a recording's notes into launches, with their operands' sizes and the data flow between them."""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from ledgerprobe.probe.observe.call_log import Notes
from ledgerprobe.probe.observe.device_work import device_work
from ledgerprobe.probe.observe.tensors import elements_spanned
from ledgerprobe.store.records.program import Access, Extent, Node, ObservedLaunch, Operand

AddressRange = tuple[int, int]
_make: Any = tuple.__new__  # at half the cost of a NamedTuple's own constructor
_spanned = lru_cache(maxsize=4096)(elements_spanned)


class _Region(NamedTuple):
    start: int
    end: int
    bytes: int  # fewer than it spans, if it has gaps


class Assembly:
    def __init__(self, notes: Notes) -> None:
        self.launches: list[ObservedLaunch] = []
        self.calls: list[int] = []  # which of the notes' calls ran each launch
        self.extents: dict[Extent, int] = {}
        self.operands: list[int] = []
        self.spans: list[AddressRange] = []  # of each buffer
        self.nodes: dict[int, tuple[Node, ...]] = {}  # by launch
        self.replays = 0
        self._notes = notes
        self._buffers: dict[int, int] = {}  # by storage
        # A graph's tensors are gone by its replay, and the engine hands on new ones at their addresses.
        self._at_address: dict[int, int] = {}
        self._in_graphs: dict[int, int] = {}
        self._last_graph: list[tuple[int, int, int]] = []  # its buffers' spans and numbers, the latest first

        end = 0
        for index, (called, scope, content) in enumerate(notes.calls):
            if isinstance(content, Notes):
                self._splice(Assembly(content))
            else:
                start, end = end, end + content
                if notes.nodes is not None:
                    if not notes.nodes[index]:
                        continue
                    self.nodes[len(self.launches)] = notes.nodes[index]
                kind = called.kind if notes.on_cpu else device_work(called, notes.views[4 * start : 4 * end])
                if called.name == "aten::copy_" and content == 2 and self._is_same_view(start, start + 1):
                    kind = None  # PyTorch skips it
                if kind or notes.nodes is not None:
                    operands = self._operands(start, end)
                    launch = (called.name, kind or called.kind, operands, *scope, called.code, None, called.site)
                    self.launches.append(_make(ObservedLaunch, launch))
            self.calls += [index] * (len(self.launches) - len(self.calls))

    def _operands(self, start: int, end: int) -> tuple[Operand, ...]:
        views, places, name_at = self._notes.views, self._notes.places, self._notes.tensors.name_at
        operands, sizes = [], []
        alike: dict[tuple[int, Access], list[int]] = {}
        for at in range(start, end):
            (argument, access, indirect), dtype, shape, strides = views[4 * at : 4 * at + 4]
            buffer, tensor = self._buffer_of(places[2 * at + 1]), name_at(places[2 * at])
            operands.append(_make(Operand, (argument, *_describe(dtype), access, buffer, tensor, indirect)))
            sizes.append(_extent(shape, strides))
            alike.setdefault((buffer, access), []).append(at)
        if len(alike) < len(operands):
            for group in alike.values():
                for at in _repeated({at: self._region(at) for at in group}) if len(group) > 1 else ():
                    sizes[at - start] = Extent(sizes[at - start].shape, 0)
        extents = self.extents
        self.operands += [extents.setdefault(size, len(extents)) for size in sizes]
        return tuple(operands)

    def _is_same_view(self, one: int, other: int) -> bool:
        views, places = self._notes.views, self._notes.places
        return places[2 * one] == places[2 * other] and all(
            views[4 * one + at] == views[4 * other + at] for at in (1, 2, 3)
        )

    def _region(self, at: int) -> _Region:
        _, dtype, shape, strides = self._notes.views[4 * at : 4 * at + 4]
        start, item_bytes = self._notes.places[2 * at], dtype.itemsize
        end = start + _spanned(shape, strides) * item_bytes
        return _Region(start, end, _extent(shape, strides).elements * item_bytes)

    def _splice(self, graph: "Assembly") -> None:
        buffers = self._join_buffers(graph)
        for index, launch in enumerate(graph.launches):
            if index in graph.nodes:
                self.nodes[len(self.launches)] = graph.nodes[index]
            operands = tuple([_make(Operand, (*o[:4], buffers[o.buffer], *o[5:])) for o in launch.operands])
            self.launches.append(
                _make(ObservedLaunch, (*launch[:2], operands, *launch[3:6], self.replays, launch.site))
            )
        extents = [self.extents.setdefault(extent, len(self.extents)) for extent in graph.extents]
        self.operands += [extents[index] for index in graph.operands]
        self.replays += 1

    def _buffer_of(self, storage: int) -> int:
        start = self._notes.spans[2 * storage]
        if self._in_graphs and (buffer := self._held_by_graphs(start)) is not None:
            self._at_address[start] = buffer
            return buffer
        if storage not in self._buffers:
            self._buffers[storage] = self._new_buffer((start, start + self._notes.spans[2 * storage + 1]))
        return self._buffers[storage]

    def _new_buffer(self, span: AddressRange) -> int:
        self._at_address[span[0]] = len(self.spans)
        self.spans.append(span)
        return len(self.spans) - 1

    def _held_by_graphs(self, address: int) -> int | None:
        if address in self._in_graphs:
            return self._in_graphs[address]
        for start, end, buffer in self._last_graph:
            if start <= address < end:
                return buffer
        return None

    def _join_buffers(self, graph: "Assembly") -> list[int]:
        """Our number for each of the graph's buffers: an earlier one at that address, unless the graph fills it."""
        spans = graph.spans
        first_access = {o.buffer: o.access for launch in reversed(graph.launches) for o in reversed(launch.operands)}
        earlier = [
            None if first_access.get(at) == "write" else self._earlier_at(start) for at, (start, _) in enumerate(spans)
        ]
        buffers = [self._new_buffer(span) if old is None else old for span, old in zip(spans, earlier, strict=True)]
        self._in_graphs.update((start, buffer) for (start, _), buffer in zip(spans, buffers, strict=True))
        self._last_graph = [(*self.spans[buffer], buffer) for buffer in reversed(buffers)]
        return buffers

    def _earlier_at(self, address: int) -> int | None:
        return self._at_address[address] if address in self._at_address else self._held_by_graphs(address)


@cache
def _describe(dtype: torch.dtype) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


@lru_cache(maxsize=4096)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> Extent:
    distinct = math.prod(length for length, stride in zip(shape, strides, strict=True) if stride or not length)
    return Extent(tuple(shape), distinct)


def _repeated(regions: dict[int, _Region]) -> Iterator[int]:
    """Of operands that use one buffer in one way, those whose every element another holds."""
    for index, region in regions.items():
        if any(_covers(other, region, earlier=at < index) for at, other in regions.items() if at != index):
            yield index


def _covers(outer: _Region, inner: _Region, earlier: bool) -> bool:
    """Of two equal views, the earlier covers the later."""
    if outer == inner:
        return earlier
    return outer.bytes == outer.end - outer.start and outer.start <= inner.start and inner.end <= outer.end
