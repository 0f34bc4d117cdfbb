"""Hooks `torch.cuda.CUDAGraph`: observes each graph while it is captured, and then only notes its replays."""

import hashlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, wraps
from itertools import chain, compress
from threading import get_ident
from typing import Any, Protocol

import torch

from ledgerprobe.probe.cuda.graph_nodes import NodeLister
from ledgerprobe.probe.cuda.graph_passes import GraphPass, pass_in
from ledgerprobe.probe.cuda.node_mapping import MappedGraph
from ledgerprobe.probe.messages import cause_of
from ledgerprobe.probe.observe.call_log import CallLog, Meter, Notes, Scope
from ledgerprobe.probe.observe.graph_kernels import GraphKernels
from ledgerprobe.probe.observe.observer import Observer
from ledgerprobe.probe.observe.signatures import signature
from ledgerprobe.probe.observe.tensors import TensorMap
from ledgerprobe.probe.patches import Patches
from ledgerprobe.store.records.program import CapturedGraph, Segment

_REPLAYS_NOTED = 4096  # bounds those that happen outside any step
_GRAPHS_RECORDED = 20_000


class Reporter(Protocol):
    """The probe."""

    active: bool

    def record(self, kind: str, record: object) -> None: ...
    def warn(self, message: str) -> None: ...
    def turn_off(self, error: Exception) -> None: ...


class CaptureListener(Protocol):
    starting_up: bool
    announces_captures: bool  # the adapter has said that the engine's own graphs are being captured
    other_work: Segment | None  # what the engine is doing, while that is no pass of the model

    def new_recording(self, meter: Meter | None) -> CallLog: ...
    def on_capture(self, replaces_graph: bool) -> None: ...


@dataclass(eq=False)
class ObservedGraph:
    """Kept on the engine's graph object, and gone with it."""

    notes: Notes
    broke_in: Scope | None = None  # the wrapper operator inside which its capture ended
    hides_operands: bool = False

    @cached_property
    def model_pass(self) -> GraphPass | None:
        # With nothing to go by it is taken for the forward pass, as engines capture little else.
        return GraphPass("forward", None) if self.hides_operands else pass_in(self.notes)

    def __str__(self) -> str:
        return "graph"  # in the name of a path that it identifies


_UNSEEN = ObservedGraph(
    Notes(TensorMap(torch.nn.Module()), [(signature("unobserved graph", "graph", None, ()), Scope(), 0)]),
    hides_operands=True,
)
_text_of = lru_cache(maxsize=4096)(repr)


class GraphWatch:
    def __init__(self, probe: Reporter, listener: CaptureListener, observer: Observer, device: int) -> None:
        self.captures = 0
        self.replayed: deque[ObservedGraph] = deque(maxlen=_REPLAYS_NOTED)
        self.replay_outside_pass: Callable[[ObservedGraph, Callable[[], None]], None] = lambda _, replay: replay()
        self._probe = probe
        self._listener = listener
        self._observer = observer
        self._device = device
        self._lister: NodeLister | None = None
        self._warned: set[str] = set()
        self._shared: dict[Any, Any] = {}
        self._summaries: dict[tuple[int, int, bool, bool], CapturedGraph] = {}
        self._graph_kernels = GraphKernels()
        self._capture: tuple[CallLog, CallLog | None] | None = None  # and the recording that it interrupts
        self._started_observer = self._in_break = False
        self._patches = Patches()
        graph_class = torch.cuda.CUDAGraph
        self._patches.wrap(graph_class, "capture_begin", self._begin_hook)
        self._patches.wrap(graph_class, "capture_end", self._end_hook)
        self._patches.wrap(graph_class, "replay", self._replay_hook)

    @property
    def is_capturing(self) -> bool:
        return self._capture is not None

    def close(self) -> None:
        self._patches.undo()

    def _replay_hook(self, replay: Callable[[Any], None]) -> Callable[[Any], None]:
        note, observer, listener = self.replayed.append, self._observer, self._listener

        def noted(graph: Any, seen: ObservedGraph) -> None:
            note(seen)
            if observer.recording is None:
                return replay(graph)
            return self._observe_replay(seen, partial(replay, graph))

        @wraps(replay)
        def hooked(graph: Any) -> None:
            seen = getattr(graph, "_ledgerprobe", _UNSEEN)
            if listener.other_work:
                return self.replay_outside_pass(seen, partial(noted, graph, seen))
            if observer.recording is not None:
                return noted(graph, seen)
            note(seen)  # a piecewise step comes here for each of its layers
            return replay(graph)

        return hooked

    def _observe_replay(self, graph: ObservedGraph, replay: Callable[[], None]) -> None:
        observer = self._observer
        if observer.thread != get_ident():
            return replay()
        observer.replay(graph.notes, replay)
        # Between breakable graphs the engine calls the operator's body itself, so no scope would show.
        if graph.broke_in or self._in_break:
            observer.scope, self._in_break = graph.broke_in or Scope(), graph.broke_in is not None
        if graph is _UNSEEN:
            self._warn_once("a graph was captured before the probe could see it, so its kernels are missing")
        return None

    def _begin_hook(self, capture_begin: Callable[..., None]) -> Callable[..., None]:
        @wraps(capture_begin)
        def hooked(graph: Any, *args: Any, **kwargs: Any) -> None:
            capture_begin(graph, *args, **kwargs)
            if self._probe.active:
                self._safely(self._begin, graph)

        return hooked

    def _end_hook(self, capture_end: Callable[..., None]) -> Callable[..., None]:
        @wraps(capture_end)
        def hooked(graph: Any, *args: Any, **kwargs: Any) -> None:
            if self._observer.thread == get_ident():
                self._safely(self._end, graph)
                # A breakable graph ends inside an operator, whose scope the next graph must still see.
                if self._started_observer and not self._observer.depth:
                    self._started_observer = False
                    self._safely(self._observer.stop)
            capture_end(graph, *args, **kwargs)

        return hooked

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self._probe.turn_off(error)

    def _begin(self, graph: Any) -> None:
        observer = self._observer
        self._listener.on_capture(vars(graph).pop("_ledgerprobe", None) is not None)
        if observer.thread is None:
            self._started_observer = True
            observer.start()
        if observer.thread == get_ident():
            self._capture = (self._listener.new_recording(self._working_lister()), observer.recording)
            observer.recording = self._capture[0]

    def _end(self, graph: Any) -> None:
        observer, capture, self._capture = self._observer, self._capture, None
        if capture is None:
            return
        recording, observer.recording = capture
        if observer.error:
            raise observer.error
        self.captures += 1
        notes = self._notes_of(recording)
        broke_in = observer.scope if observer.depth and observer.scope.wrappers else None
        graph._ledgerprobe = ObservedGraph(notes, broke_in, observer.is_blind)
        if self.captures <= _GRAPHS_RECORDED:
            self._probe.record("graph", self._summary(notes))

    def _notes_of(self, recording: CallLog) -> Notes:
        if self._lister and recording.meter:
            try:
                mapped = MappedGraph(recording, self._lister.topology(), self._observer.scope)
                return recording.packed(mapped.calls, mapped.nodes, self._shared)
            except Exception as error:
                self._cannot_list(error)
        return recording.packed(recording.calls, None, self._shared)

    def _summary(self, notes: Notes) -> CapturedGraph:
        starting_up = self._listener.starting_up
        is_trial = starting_up and not self._listener.announces_captures
        identity = (id(notes.calls), id(notes.nodes), starting_up, is_trial)  # `_shared` keeps both alive
        if identity not in self._summaries:
            new_kernels = self._graph_kernels.new_in(notes, (starting_up, is_trial))
            calls = notes.calls if notes.nodes is None else list(compress(notes.calls, notes.nodes))
            nodes = list(chain.from_iterable(notes.nodes or ()))
            if any(node.kind == "nested" for node in nodes):
                self._warn_once("some graphs hold child or conditional graphs, whose kernels are not counted")
            content = " ".join([*(called.code or called.name for called, _, _ in calls), *map(_text_of, nodes)])
            kernels = None if notes.nodes is None else sum(node.kind == "kernel" for node in nodes)
            digest = hashlib.sha256(content.encode()).hexdigest()[:12]
            self._summaries[identity] = CapturedGraph(len(calls), kernels, digest, starting_up, is_trial, ())
            return replace(self._summaries[identity], new_kernels=new_kernels)
        return self._summaries[identity]

    def _working_lister(self) -> NodeLister | None:
        if self._lister is None and "cannot list" not in self._warned:
            try:
                lister = NodeLister(self._device)
                lister.topology()
                self._lister = lister
            except Exception as error:
                self._cannot_list(error)
        return self._lister

    def _cannot_list(self, error: Exception) -> None:
        cause = cause_of(error)
        self._warn_once(
            f"graph nodes cannot be listed, so graphs count operators, not kernels ({cause})", "cannot list"
        )

    def _warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            with suppress(Exception):
                self._probe.warn(message)
