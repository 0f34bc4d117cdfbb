"""Cuts a timeline into steps."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, islice, pairwise, takewhile
from typing import Literal

from ledgerprobe.engines import installed_profiles
from ledgerprobe.ledger.rules.kernels import KernelRules
from ledgerprobe.sources.trace.placing.forward_passes import find_forwards
from ledgerprobe.sources.trace.placing.kernel_sequence import KernelSequence
from ledgerprobe.sources.trace.timeline.capture import Captures
from ledgerprobe.sources.trace.timeline.copy_kernels import with_copy_kernels_as_copies
from ledgerprobe.sources.trace.timeline.device_time import (
    StepTime,
    cut_overlong,
    describe_overlong,
    describe_stalls,
    mark_waits,
    time_steps,
)
from ledgerprobe.sources.trace.timeline.events import DeviceEvent, Timeline
from ledgerprobe.sources.trace.timeline.launch_order import Launched, in_launch_order
from ledgerprobe.sources.trace.timeline.operators import in_context
from ledgerprobe.sources.trace.timeline.step_marks import StepMark, step_marks
from ledgerprobe.store.records.step import Phase, phase_of
from ledgerprobe.store.records.trace import Activity, Batch, TracedStep

# TensorRT's mark says nothing of a step, but a built engine attends with other kernels in each phase.
_DECODE_ATTENTION = re.compile(r"masked_multihead_attention|kernel_mha|fmha\w*ForGen")
_PREFILL_ATTENTION = re.compile(r"fmha_v2|fmha\w*Context")
_WINDOW_EVENTS = 30_000
_LONGEST_STEP = 100_000  # events, in a timeline that is read in windows
_MOST_DRAFT_PASSES = 16


@dataclass
class Piece:
    form: Literal["step", "fragment"]
    batch: Batch = field(default_factory=Batch)
    items: list[Launched] = field(default_factory=list)
    depth: int = 0  # the attentions and recurrences in its longest forward pass
    mark: StepMark | None = None

    @property
    def lacks_kernels(self) -> bool:
        return any(activity.lacks_kernels for _, _, _, activity in self.items if activity.kind == "call")


class TimelineSteps:
    """Iterate once, and then ask for the warnings."""

    def __init__(self, timeline: Timeline, rules: KernelRules, captures: Captures | None, is_timed: bool) -> None:
        """Unless `is_timed`, the device's times are made up, and the steps keep none of them."""
        self._is_timed = is_timed
        self._timeline, self._rules, self._captures = timeline, rules, captures
        self.marks = step_marks(timeline.annotations)
        self.engine = next((mark.engine for mark in self.marks if mark.engine), None) or _engine_of(timeline)
        self._counts: Counter[str] = Counter()
        self._stalls: list[tuple[int, int]] = []
        self._overlong: list[DeviceEvent] = []

    def __iter__(self) -> Iterator[tuple[TracedStep, list[Activity]]]:
        for piece, time in self._timed_pieces():
            if self._captures:
                self._counts["unjoined"] += not _join_capture(piece, self._captures)
            self._count(piece)
            step = self._timed_step(piece, time) if self._is_timed else _untimed_step(piece)
            yield step, _with_streams(piece.items)

    def _timed_step(self, piece: Piece, time: StepTime) -> TracedStep:
        self._stalls += () if time.stalls and piece.lacks_kernels else time.stalls
        events = [item.event for item in piece.items]
        times = tuple(event.duration_ns - event.waiting_ns if event else 0 for event in events)
        return TracedStep(
            *(piece.form, piece.batch, (), times),
            start_ns=time.start_ns if any(times) else piece.items[0].order_ns,
            wall_ns=time.wall_ns,
            busy_ns=time.busy_ns,
            stall_ns=sum(length for _, length in time.stalls),
            queued_ns=time.queued_ns,
            waits_ns=_waits(events),
        )

    def _timed_pieces(self) -> Iterator[tuple[Piece, StepTime]]:
        """A timeline of the device alone is read a window at a time, and its last steps are left for the next."""
        timeline = self._timeline
        size = None if timeline.calls or timeline.annotations else _WINDOW_EVENTS
        events, window, is_last = iter(timeline.events), list[DeviceEvent](), False
        while not is_last:
            fresh = list(islice(events, size))
            window, is_last = with_copy_kernels_as_copies(window + fresh), len(fresh) != size
            self._overlong += cut_overlong(window) if self._is_timed else ()
            mark_waits(window)
            pieces = self._cut(window)
            times = time_steps([piece.items for piece in pieces])
            done = len(pieces) if is_last else max(len(pieces) - 2, len(window) > _LONGEST_STEP)
            yield from zip(pieces[:done], times, strict=False)
            window = [item.event for piece in pieces[done:] for item in piece.items if item.event]

    def _cut(self, events: list[DeviceEvent]) -> list[Piece]:
        scheduled = (a.start_ns for a in self._timeline.annotations if a.name.startswith("ProfilerStep#"))
        marks = self.marks or [StepMark(start_ns, Batch(), None) for start_ns in sorted(scheduled)]
        launched, orphans = in_launch_order(events, self._timeline, [mark.start_ns for mark in marks])
        self._counts["orphans"] += sum(item.activity.kind == "kernel" for item in orphans)
        spans = _by_marks(launched, marks) if marks else [Piece("step", items=launched)]
        pieces = [piece for span in spans if span.items for piece in self._by_forwards(span)]
        if not self.marks or any(mark.verifies for mark in marks):
            pieces = self._with_drafts_joined(pieces)
        # Steps that verify drafts are the decode steps, unless there are plain ones, which are not alike.
        decodes = any(piece.batch.phase == "decode" for piece in pieces)
        for piece in pieces:
            if not (any(item.activity.kind == "kernel" for item in piece.items) or piece.lacks_kernels):
                piece.form, piece.batch = "fragment", Batch()
            elif piece.mark and piece.mark.engine == "tensorrt":
                piece.batch = Batch(_phase_by_attention(piece.items))
            elif piece.mark and piece.mark.verifies and not decodes:
                piece.batch = piece.batch._replace(phase="decode")
        return [Piece("fragment", items=orphans), *pieces] if orphans else pieces

    def _by_forwards(self, span: Piece) -> list[Piece]:
        """A marked step holds its drafter's passes too, so only another pass as deep as its own starts a new one."""
        sequence = KernelSequence([item.activity for item in span.items], self._rules)
        forwards = find_forwards(sequence)
        if not forwards:
            return [span if self.marks else Piece("fragment", items=span.items)]
        if self.marks:
            depth = max(len(forward.mixers) for forward in forwards)
            forwards = [forward for forward in forwards if len(forward.mixers) == depth]
        starts = [0, *(sequence.indices[forward.start] for forward in forwards[1:]), len(span.items)]
        parts = (span.items[start:end] for start, end in pairwise(starts))
        pieces = [
            Piece(span.form, _batch_from_shapes(items), items, len(forward.mixers))
            for items, forward in zip(parts, forwards, strict=True)
        ]
        if self.marks:
            pieces[0].batch, pieces[0].mark = span.batch, span.mark
        return pieces

    def _with_drafts_joined(self, pieces: list[Piece]) -> list[Piece]:
        """A few passes of under half the depth, between two steps, are a drafter's and belong to the first."""
        joined: list[Piece] = []
        at = 0
        while at < len(pieces):
            step, following = pieces[at], pieces[at + 1 : at + 2 + _MOST_DRAFT_PASSES]
            joined.append(step)
            at += 1
            drafts = list(takewhile(lambda p: 0 < 2 * p.depth < joined[-1].depth and not p.lacks_kernels, following))
            # At the recording's end, a short pass may be a step that was cut off.
            is_closed = at + len(drafts) < len(pieces) or self._counts["drafts"]
            if is_closed and len(drafts) <= _MOST_DRAFT_PASSES:
                step.items += [item for draft in drafts for item in draft.items]
                self._counts["drafts"] += len(drafts)
                at += len(drafts)
        return joined

    def _count(self, piece: Piece) -> None:
        self._counts["unmarked"] += piece.form == "step" and not (self.marks and piece.mark)
        for _, call, event, activity in piece.items if self._timeline.calls else ():
            if event is None and activity.lacks_kernels:
                self._counts["replays" if activity.is_replay else "calls"] += 1
            self._counts["uncalled"] += call is None and activity.kind == "kernel"

    def warnings(self) -> Iterator[str]:
        counts, calls = self._counts, self._timeline.calls
        if counts["replays"]:
            yield graph_kernels_missing(counts["replays"])
        if any("StreamBeginCapture" in call.name for call in calls):
            yield "it records a graph capture, whose launches run no kernel; such a trace is for --capture"
        elif counts["calls"]:
            yield f"{counts['calls']} launch calls have no kernel in the recording"
        if counts["orphans"]:
            yield f"{counts['orphans']} kernels have no launch call, so are in phase `unknown` and in no layer"
        if placed := counts["uncalled"] - counts["orphans"]:
            yield f"{placed} kernels have no launch call, and were placed between their neighbours"
        if unknown := [mark.unknown for mark in self.marks if mark.unknown]:
            yield f"{len(unknown)} step marks such as {unknown[0][:80]!r} are not known, so their phase is `unknown`"
        if self.marks and counts["unmarked"]:
            yield f"{counts['unmarked']} steps have no mark, so were told from the kernels and are in phase `unknown`"
        elif counts["unmarked"] > 1:
            yield "no engine marked its steps, so they were told from the kernels, any warm-up passes included"
        if counts["unjoined"]:
            yield f"{counts['unjoined']} steps replay graphs that the capture trace lacks, or holds at several sizes"
        yield from filter(None, (describe_overlong(self._overlong), describe_stalls(self._stalls, calls)))


def _untimed_step(piece: Piece) -> TracedStep:
    """It starts when the host launched its first work."""
    return TracedStep(piece.form, piece.batch, (), (None,) * len(piece.items), start_ns=piece.items[0].order_ns)


def _waits(events: list[DeviceEvent | None]) -> tuple[int, ...] | None:
    if any(event.stream is None for event in events if event and event.activity.kind == "kernel"):
        return None
    waits = tuple(event.waiting_ns if event else 0 for event in events)
    return waits if any(waits) else ()


def _with_streams(items: list[Launched]) -> list[Activity]:
    """A replay's streams differ from one to the next, so they are numbered anew, from the one with most kernels."""
    streams = Counter(item.event.stream for item in items if item.event and item.activity.kind == "kernel")
    numbers = {stream: number for number, (stream, _) in enumerate(streams.most_common())}
    activities = []
    for item in items:
        number = numbers[item.event.stream] if item.event and item.activity.kind == "kernel" else 0
        activities.append(_on_stream(item.activity, number) if number else item.activity)
    return activities


@lru_cache(maxsize=4096)
def _on_stream(activity: Activity, stream: int) -> Activity:
    return activity._replace(stream=stream)


def _by_marks(launched: list[Launched], marks: list[StepMark]) -> list[Piece]:
    """A step lasts until the next one begins, since engines sample outside their step's range."""
    pieces = [Piece("fragment"), *(Piece("step", mark.batch, mark=mark) for mark in marks)]
    starts = [mark.start_ns for mark in marks]
    for item in launched:
        pieces[bisect_right(starts, item.order_ns)].items.append(item)
    return pieces


def _phase_by_attention(items: list[Launched]) -> Phase:
    names = {item.activity.name for item in items}
    return phase_of(*(any(map(kernels.search, names)) for kernels in (_PREFILL_ATTENTION, _DECODE_ATTENTION)))


def _batch_from_shapes(items: list[Launched]) -> Batch:
    """Plain PyTorch's attention takes queries and keys as [requests, tokens, heads, size]."""
    for item in items:
        operators, arguments = item.activity.operators, item.activity.arguments or ()
        if (
            operators
            and operators[-1].endswith("_attention_forward")
            and [len(a.shape) for a in arguments[:2]] == [4, 4]
        ):
            (requests, new), length = arguments[0].shape[:2], arguments[1].shape[1]
            pairs = requests * (new * length - math.comb(new, 2))
            return Batch("decode" if new == 1 else "prefill", requests * new, None, requests, requests * length, pairs)
    return Batch()


def _join_capture(piece: Piece, captures: Captures) -> bool:
    replayed = [at for at, item in enumerate(piece.items) if item.activity.in_graph and item.activity.kind == "kernel"]
    replays = [list(group) for _, group in groupby(replayed, lambda at: piece.items[at].call)]
    if not replays:
        return True
    graphs = captures.match(
        [[piece.items[at].activity.name for at in replay] for replay in replays], piece.batch.tokens
    )
    if graphs is None:
        return False
    for replay, graph in zip(replays, graphs, strict=True):
        for at, context, previous in zip(replay, graph.contexts, (None, *graph.contexts), strict=False):
            piece.items[at] = piece.items[at]._replace(activity=in_context(piece.items[at].activity, context, previous))
    if graphs[0].size and piece.batch.tokens:
        piece.batch = piece.batch._replace(padded_tokens=graphs[0].size)
    return True


def graph_kernels_missing(replays: int) -> str:
    return f"the kernels of {replays} graph launches are missing; with nsys, record with --cuda-graph-trace=node"


def _engine_of(timeline: Timeline) -> str | None:
    namespaces = {operator.name.partition("::")[0] for operator in timeline.operators}
    engines = (each.name for each in installed_profiles() if not namespaces.isdisjoint(each.operator_namespaces))
    return next(engines, "pytorch" if "aten" in namespaces else None)
