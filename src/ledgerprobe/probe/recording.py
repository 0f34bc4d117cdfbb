"""Collects the launches of one observed segment, or of one graph while it is captured."""

import math
from functools import cache
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch

from ledgerprobe.ledger.program import Extent, Kind, Launch, Node, Operand
from ledgerprobe.probe.operators import Use
from ledgerprobe.probe.tensors import TensorMap, address_range

Span = tuple[int, int]
_make: Any = tuple.__new__


class Scope(NamedTuple):
    wrappers: tuple[str, ...] = ()
    module: str | None = None


class Meter(Protocol):
    """Takes a reading around each launch."""

    def begin(self) -> Any: ...

    def end(self, begun: Any) -> Any: ...


class GraphProgram(NamedTuple):
    launches: tuple[Launch, ...]
    extents: tuple[Extent, ...]
    operands: tuple[int, ...]
    spans: Any  # each buffer's start and end, in one flat array
    nodes: tuple[tuple[Node, ...], ...] | None  # for each launch


class Recording:
    def __init__(self, tensors: TensorMap, on_cpu: bool, meter: Meter | None = None) -> None:
        self.launches: list[Launch] = []
        self.extents: dict[Extent, int] = {}
        self.operands: list[int] = []
        self.spans: list[Span] = []  # of each buffer
        self.nodes: dict[int, tuple[Node, ...]] = {}  # by launch
        self.meter = meter
        self.readings: list[Any] = []  # for each launch
        self.scope_changes: list[tuple[int, Any, Scope]] = []  # launches so far, a reading, the scope until then
        self.engine_ns = 0  # inside the calls that were watched
        self.replays = 0
        self.disturbed = False  # something compiled or was captured, so the calls seen are not the program's
        self._tensors = tensors
        self._on_cpu = on_cpu
        self._buffers: dict[int, tuple[int, ref[Any]]] = {}  # a storage keeps one Python object while it lives
        # A graph's tensors are gone by its replay, and the engine hands on new ones at their addresses.
        self._at_address: dict[int, int] = {}
        self._in_graphs: dict[int, int] = {}
        self._last_graph: list[int] = []

    def add(self, name: str, kind: Kind, code: str | None, scope: Scope, uses: list[Use], reading: Any) -> bool:
        """Add a launch with these uses as its operands, unless it is host work beside an accelerator."""
        # This runs for each of a start-up's 100,000 launches, hence the bare tuples and local names.
        on_cpu, extents, name_at, buffer_of = self._on_cpu, self.extents, self._tensors.name_at, self._buffer_of
        operands: list[Operand] = []
        sizes: list[Any] = []
        buffers: set[int] = set()
        for argument, tensor, access, indirect in uses:
            if tensor.is_cpu == on_cpu:
                buffers.add(buffer := buffer_of(tensor.untyped_storage()))
                dtype, item_bytes = _describe(tensor.dtype)
                fields = (argument, dtype, item_bytes, access, buffer, name_at(tensor.data_ptr()), indirect)
                operands.append(_make(Operand, fields))
                sizes.append(
                    (tuple(tensor.shape), tensor.numel() if tensor.is_contiguous() else _distinct_elements(tensor))
                )
        if not operands:
            return False
        if len(buffers) < len(operands):
            sizes = _count_shared_once([tensor for _, tensor, _, _ in uses if tensor.is_cpu == on_cpu], operands, sizes)
        self.operands += [extents.setdefault(size, len(extents)) for size in sizes]
        self.launches.append(_make(Launch, (name, kind, tuple(operands), scope[0], scope[1], code, None)))
        self.readings.append(reading)
        return True

    def add_replay(self, graph: GraphProgram, reading: Any) -> None:
        buffers = self._join_buffers(graph)
        for index, launch in enumerate(graph.launches):
            if graph.nodes is not None:
                self.nodes[len(self.launches)] = graph.nodes[index]
            operands = tuple([_make(Operand, (*o[:4], buffers[o.buffer], *o[5:])) for o in launch.operands])
            self.launches.append(_make(Launch, (*launch[:2], operands, *launch[3:6], self.replays)))
            self.readings.append(reading)
        extents = [self.extents.setdefault(extent, len(self.extents)) for extent in graph.extents]
        self.operands += [extents[index] for index in graph.operands]
        self.replays += 1

    def _buffer_of(self, storage: torch.UntypedStorage) -> int:
        if self._in_graphs and (buffer := self._held_by_graphs(storage.data_ptr())) is not None:
            self._at_address[storage.data_ptr()] = buffer
            return buffer
        known = self._buffers.get(id(storage))
        if known is None or known[1]() is not storage:
            start = storage.data_ptr()
            known = self._buffers[id(storage)] = (self._new_buffer((start, start + storage.nbytes())), ref(storage))
        return known[0]

    def _new_buffer(self, span: Span) -> int:
        self._at_address[span[0]] = len(self.spans)
        self.spans.append(span)
        return len(self.spans) - 1

    def _held_by_graphs(self, address: int) -> int | None:
        if address in self._in_graphs:
            return self._in_graphs[address]
        return next((b for b in reversed(self._last_graph) if self.spans[b][0] <= address < self.spans[b][1]), None)

    def _join_buffers(self, graph: GraphProgram) -> list[int]:
        """Our number for each of the graph's buffers: an earlier one at that address, unless the graph fills it."""
        spans = list(zip(graph.spans[::2], graph.spans[1::2], strict=True))
        first_access = {o.buffer: o.access for launch in reversed(graph.launches) for o in reversed(launch.operands)}
        earlier = [
            None if first_access.get(at) == "write" else self._at_address.get(start, self._held_by_graphs(start))
            for at, (start, _) in enumerate(spans)
        ]
        buffers = [self._new_buffer(span) if old is None else old for span, old in zip(spans, earlier, strict=True)]
        self._in_graphs.update((start, buffer) for (start, _), buffer in zip(spans, buffers, strict=True))
        self._last_graph = buffers
        return buffers


@cache
def _describe(dtype: torch.dtype) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def _count_shared_once(tensors: list[torch.Tensor], operands: list[Operand], sizes: list[Any]) -> list[Any]:
    def is_repeated(index: int) -> bool:
        return any(
            _covers(tensors[at], tensors[index], earlier=at < index)
            for at, other in enumerate(operands)
            if at != index and (other.buffer, other.access) == (operands[index].buffer, operands[index].access)
        )

    return [(shape, 0 if is_repeated(index) else elements) for index, (shape, elements) in enumerate(sizes)]


def _distinct_elements(tensor: torch.Tensor) -> int:
    elements, strides = int(tensor.numel()), tensor.stride()
    if not elements or 0 not in strides:
        return elements
    return math.prod(length for length, stride in zip(tensor.shape, strides, strict=True) if stride)


def _covers(outer: torch.Tensor, inner: torch.Tensor, earlier: bool) -> bool:
    """Whether `outer` holds every element of `inner`. Of two equal views, the earlier covers the later."""
    (start, end), (inner_start, inner_end) = address_range(outer), address_range(inner)
    if (start, end) == (inner_start, inner_end) and _distinct_elements(outer) == _distinct_elements(inner):
        return earlier
    has_no_gaps = bool(_distinct_elements(outer) * outer.element_size() == end - start)
    return has_no_gaps and start <= inner_start and inner_end <= end
