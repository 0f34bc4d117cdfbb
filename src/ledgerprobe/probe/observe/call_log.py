"""Notes the calls of one observed segment, or of one graph while it is captured.

This runs for each of a start-up's 100,000 launches, so it only copies facts down. `Assembly` makes sense of them.
"""

import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch

from ledgerprobe.probe.observe.signatures import RESULT, Signature, signature
from ledgerprobe.probe.observe.tensors import TensorMap, tensors_in
from ledgerprobe.store.records.program import Node

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_REPLAY = signature("replay", "graph", None, ())
_UNSEEN_WORK = signature("unobserved work", "graph", None, ())


class Scope(NamedTuple):
    wrappers: tuple[str, ...] = ()
    module: str | None = None


class Meter(Protocol):
    """Takes a reading around each launch."""

    def begin(self) -> Any: ...

    def end(self, begun: Any) -> Any: ...


Call = tuple[Signature, Scope, "int | Notes"]  # with the number of its operands, or the graph that it replays


class Notes:
    """They hold addresses, but no tensor."""

    __slots__ = ("calls", "nodes", "on_cpu", "places", "spans", "tensors", "views")

    def __init__(
        self,
        tensors: TensorMap,
        calls: Sequence[Call],
        views: Sequence[Any] = (),
        places: Sequence[int] = (),
        spans: Sequence[int] = (),
        nodes: Sequence[tuple[Node, ...]] | None = None,
        on_cpu: bool = False,
    ) -> None:
        self.tensors = tensors
        self.on_cpu = on_cpu
        self.calls = calls
        self.views = views  # for each operand of each call: its parameter, dtype, shape and strides
        self.places = places  # for each operand, its address and its storage's number
        self.spans = spans  # for each storage, its address and bytes
        self.nodes = nodes  # for each call; one with none did no device work


class CallLog:
    def __init__(self, tensors: TensorMap, on_cpu: bool, meter: Meter | None = None) -> None:
        self.calls: list[Call] = []
        self.meter = meter
        self.readings: list[Any] = []  # for each call
        self.scope_changes: list[tuple[int, Any, Scope]] = []  # calls so far, a reading, the scope until then
        self.engine_ns = 0  # inside the calls that were watched
        self.thread_ns = 0  # the CPU time that its thread had used when it began
        self.disturbed = False  # something compiled or was captured, so the calls seen are not the program's
        self.most_calls = sys.maxsize  # later ones are left out
        self._tensors = tensors
        self._on_cpu = on_cpu
        # As in `Notes`. They are flat, which spares a tuple for each operand.
        self._views: list[Any] = []
        self._places: list[int] = []
        self._spans: list[int] = []
        self._storages: dict[int, tuple[int, ref[Any]]] = {}  # a storage keeps one Python object while it lives

    def add(self, launched: Signature, values: Sequence[Any], result: Any, scope: Scope, reading: Any) -> bool:
        """Add a launch, unless it did no work or is host work beside an accelerator."""
        views, places, storages = self._views, self._places, self._storages
        works = launched.always_works or (launched.is_transfer and not self._on_cpu)
        given, first, on_host = len(values), len(places), list[int]()
        for at, parameter in launched.operands:
            if at >= given or (value := result if at == RESULT else values[at]) is None:
                continue
            for tensor in (value,) if type(value) in _PLAIN else tensors_in(value):
                try:
                    address, shape, storage = tensor.data_ptr(), tensor.shape, tensor.untyped_storage()
                except RuntimeError:  # it is sparse or nested
                    continue
                known = storages.get(id(storage))
                if known is None or known[1]() is not storage:
                    known = storages[id(storage)] = (len(self._spans) // 2, ref(storage))
                    self._spans += (storage.data_ptr(), storage.nbytes())
                if at == RESULT:
                    # A no-op `to` and a copying `reshape` have like schemas; only the storage tells them apart.
                    # An engine's weak reference is a new storage at the same address.
                    # So is the device's view of pinned host memory.
                    if known[0] in places[first + 1 :: 2] or (address and address in places[first::2] + on_host):
                        continue
                    works = True
                if tensor.is_cpu != self._on_cpu:
                    on_host.append(address)
                elif address or not tensor.is_meta:
                    views += (parameter, tensor.dtype, shape, tensor.stride())
                    places += (address, known[0])
        count = (len(places) - first) // 2
        if not (works and count) or len(self.calls) >= self.most_calls:
            del views[2 * first :], places[first:]
            return False
        self.calls.append((launched, scope, count))
        self.readings.append(reading)
        return True

    def locate_last(self, locate: Callable[[Signature], Signature]) -> None:
        """Most calls launch nothing, so a call site is looked for only once the launch has been added."""
        launched, scope, count = self.calls[-1]
        self.calls[-1] = (locate(launched), scope, count)

    def add_operands(self, launched: Signature, values: Sequence[Any]) -> None:
        """To the last launch, which was handed only their addresses."""
        last, scope, count = self.calls[-1]
        if isinstance(count, int) and self.add(launched, values, None, scope, None):
            *_, added = self.calls.pop()
            assert isinstance(added, int)
            self.calls[-1] = (last, scope, count + added)
            self.readings.pop()

    def last_has_more_of_model(self, values: Sequence[Any]) -> bool:
        """Whether the last launch was handed a weight, buffer or cache that is not among the values."""
        *_, count = self.calls[-1]
        assert isinstance(count, int)
        name_at = self._tensors.name_at
        handed = {name_at(address) for address in self._places[len(self._places) - 2 * count :: 2]}
        given = {name_at(tensor.data_ptr()) for tensor in tensors_in(values)}
        return bool(handed - given - {None})

    def drop_last(self) -> None:
        *_, count = self.calls.pop()
        assert isinstance(count, int)
        self.readings.pop()
        del self._views[len(self._views) - 4 * count :], self._places[len(self._places) - 2 * count :]

    def add_unseen_work(self) -> None:
        """It makes the launches and bytes read as unknown, where an empty log would read as none."""
        self.calls.append((_UNSEEN_WORK, Scope(), 0))
        self.readings.append(0)

    def add_copy(self, name: str, reading: Any) -> None:
        """For an operator that copies on the device, but is handed only tables of addresses on the host."""
        self.calls.append((signature(name, "copy", None, ()), Scope(), 0))
        self.readings.append(reading)

    def add_transfer(self, name: str, moved_bytes: int | None) -> None:
        self.calls.append((signature(name, "transfer", None, ()), Scope(), int(moved_bytes is not None)))
        self.readings.append(0)
        if moved_bytes is None:
            return
        self._views += (("bytes", "read", False), torch.uint8, (moved_bytes,), (1,))
        self._places += (0, len(self._spans) // 2)
        self._spans += (0, moved_bytes)

    def add_replay(self, graph: Notes, reading: Any) -> None:
        self.calls.append((_REPLAY, Scope(), graph))
        self.readings.append(reading)

    def notes(self) -> Notes:
        return Notes(self._tensors, self.calls, self._views, self._places, self._spans, None, self._on_cpu)

    def packed(self, calls: list[Call], nodes: list[tuple[Node, ...]] | None, shared: dict[Any, Any]) -> Notes:
        """Notes small enough to keep for thousands of graphs, whose pieces and sizes have much in common."""
        places, spans = array("Q", self._places), array("Q", self._spans)
        own_nodes = None if nodes is None else _share(nodes, shared)
        views = _share(self._views, shared)
        return Notes(self._tensors, _share(calls, shared), views, places, spans, own_nodes, self._on_cpu)


def _share(values: list[Any], shared: dict[Any, Any]) -> Any:
    whole = tuple(values)
    if (known := shared.get(whole)) is None:
        known = tuple(map(shared.setdefault, whole, whole))
        shared[known] = known
    return known
