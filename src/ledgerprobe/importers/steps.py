"""Cuts a timeline into steps."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from ledgerprobe.attribution.kernel_rules import KernelRules
from ledgerprobe.attribution.sequence import KernelSequence
from ledgerprobe.importers.annotations import Mark, step_marks
from ledgerprobe.importers.capture import Captures
from ledgerprobe.importers.operators import Context, in_context, operators_around
from ledgerprobe.importers.timeline import Call, DeviceEvent, Timeline
from ledgerprobe.ledger.step import Phase, phase_of
from ledgerprobe.ledger.timing import LAYER_RANGE
from ledgerprobe.ledger.trace import Activity, Batch

# TensorRT's mark says nothing of a step, but TensorRT-LLM attends with other kernels in each phase.
_DECODE_ATTENTION = re.compile(r"masked_multihead_attention|kernel_mha|fmha\w*ForGen")
_PREFILL_ATTENTION = re.compile(r"fmha_v2|fmha\w*Context")


class Launched(NamedTuple):
    order_ns: int  # when the host asked for it; the device runs behind
    call: Call | None
    event: DeviceEvent | None
    activity: Activity


@dataclass
class Draft:
    form: Literal["step", "fragment"]
    batch: Batch = field(default_factory=Batch)
    items: list[Launched] = field(default_factory=list)


@dataclass
class Steps:
    drafts: list[Draft]
    engine: str | None
    warnings: list[str]


def cut_into_steps(timeline: Timeline, rules: KernelRules, captures: Captures | None) -> Steps:
    launched, orphans = _in_launch_order(timeline)
    marks = step_marks(timeline.annotations)
    if marks:
        drafts = _by_marks(launched, marks)
    else:
        scheduled = [
            Mark(a.start_ns, Batch(), None) for a in timeline.annotations if a.name.startswith("ProfilerStep#")
        ]
        spans = _by_marks(launched, sorted(scheduled)) if scheduled else [Draft("step", items=launched)]
        drafts = [piece for span in spans for piece in _by_forwards(span, rules)]
    drafts = [draft for draft in (Draft("fragment", items=orphans), *drafts) if draft.items]
    for draft in drafts:
        if not any(item.activity.kind == "kernel" for item in draft.items):
            draft.form, draft.batch = "fragment", Batch()
        elif draft.form == "step" and marks and marks[0].engine == "tensorrt":
            draft.batch = Batch(_phase_by_attention(draft.items))

    warnings = _missing_work(launched, orphans, timeline)
    if not marks and sum(draft.form == "step" for draft in drafts) > 1:
        warnings.append("no engine marked its steps, so they were told from the kernels, any warm-up passes included")
    if captures and (unjoined := sum(not _join_capture(draft, captures) for draft in drafts)):
        warnings.append(f"{unjoined} steps replay graphs that the capture trace lacks, or holds at several sizes")
    return Steps(drafts, next((mark.engine for mark in marks if mark.engine), None) or _engine_of(timeline), warnings)


def _in_launch_order(timeline: Timeline) -> tuple[list[Launched], list[Launched]]:
    """Ordering by launch keeps a replay's kernels together, whatever other streams ran between them."""
    events: dict[int | None, list[DeviceEvent]] = defaultdict(list)
    for event in sorted(timeline.events, key=lambda event: event.start_ns):
        events[event.correlation].append(event)
    if not timeline.calls:
        return _in_device_order(events), []

    calls = sorted((c for c in timeline.calls if c.launches or c.correlation in events), key=lambda call: call.start_ns)
    layers = [marked for marked in timeline.annotations if marked.name.startswith(LAYER_RANGE)]
    contexts = operators_around((call for call in calls if "Graph" not in call.name), timeline.operators + layers)
    launched: list[Launched] = []
    known: dict[Activity, Activity] = {}
    previous: Context | None = None
    for call in calls:
        context, in_graph = contexts.get(call), "GraphLaunch" in call.name
        own = events.pop(call.correlation, []) if call.correlation is not None else []
        for index, event in enumerate(own):
            activity = event.activity._replace(in_graph=in_graph, host_launches=int(call.launches and not index))
            activity, previous = in_context(activity, context, previous), context
            launched.append(Launched(call.start_ns, call, event, known.setdefault(activity, activity)))
        if not own and call.launches:
            launched.append(Launched(call.start_ns, call, None, Activity(call.name, "call", False, 1)))
    left = sorted((event for group in events.values() for event in group), key=lambda event: event.start_ns)
    return launched, [Launched(e.start_ns, None, e, e.activity._replace(in_graph=False, host_launches=0)) for e in left]


def _in_device_order(events: dict[int | None, list[DeviceEvent]]) -> list[Launched]:
    """With no calls recorded, kernels that share a correlation are still known to be one replay."""
    launched = [
        Launched(
            event.start_ns,
            None,
            event,
            event.activity._replace(in_graph=None if correlation is None else len(group) > 1),
        )
        for correlation, group in events.items()
        for event in group
    ]
    return sorted(launched, key=lambda item: item.order_ns)


def _by_marks(launched: list[Launched], marks: list[Mark]) -> list[Draft]:
    """A step lasts until the next one begins, since engines sample outside their step's range."""
    drafts = [Draft("fragment"), *(Draft("step", mark.batch) for mark in marks)]
    starts = [mark.start_ns for mark in marks]
    for item in launched:
        drafts[bisect_right(starts, item.order_ns)].items.append(item)
    return drafts


def _phase_by_attention(items: list[Launched]) -> Phase:
    names = {item.activity.name for item in items}
    return phase_of(*(any(map(kernels.search, names)) for kernels in (_PREFILL_ATTENTION, _DECODE_ATTENTION)))


def _by_forwards(span: Draft, rules: KernelRules) -> list[Draft]:
    sequence = KernelSequence([item.activity for item in span.items], rules)
    if not sequence.has_layers:
        return [Draft("fragment", items=span.items)]
    starts = [0, *(sequence.indices[at] for at in sequence.forward_starts()[1:]), len(span.items)]
    pieces = (span.items[start:end] for start, end in pairwise(starts))
    return [Draft(span.form, _batch_from_shapes(items), items) for items in pieces]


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


def _join_capture(draft: Draft, captures: Captures) -> bool:
    replayed = [at for at, item in enumerate(draft.items) if item.activity.in_graph and item.activity.kind == "kernel"]
    replays = [list(group) for _, group in groupby(replayed, lambda at: draft.items[at].call)]
    if not replays:
        return True
    graphs = captures.match(
        [[draft.items[at].activity.name for at in replay] for replay in replays], draft.batch.tokens
    )
    if graphs is None:
        return False
    for replay, graph in zip(replays, graphs, strict=True):
        for at, context, previous in zip(replay, graph.contexts, (None, *graph.contexts), strict=False):
            draft.items[at] = draft.items[at]._replace(activity=in_context(draft.items[at].activity, context, previous))
    if graphs[0].size and draft.batch.tokens:
        draft.batch = draft.batch._replace(padded_tokens=graphs[0].size)
    return True


def _missing_work(launched: list[Launched], orphans: list[Launched], timeline: Timeline) -> list[str]:
    warnings = []
    empty = [item.activity.name for item in launched if item.event is None]
    if replays := sum("GraphLaunch" in name for name in empty):
        warnings.append(graph_kernels_missing(replays))
    if any("StreamBeginCapture" in call.name for call in timeline.calls):
        warnings.append("it records a graph capture, whose launches run no kernel; such a trace is for --capture")
    elif len(empty) > replays:
        warnings.append(f"{len(empty) - replays} launch calls have no kernel in the recording")
    if kernels := sum(item.activity.kind == "kernel" for item in orphans):
        warnings.append(f"{kernels} kernels have no launch call, so are in phase `unknown` and in no layer")
    return warnings


def graph_kernels_missing(replays: int) -> str:
    return f"the kernels of {replays} graph launches are missing; with nsys, record with --cuda-graph-trace=node"


def _engine_of(timeline: Timeline) -> str | None:
    namespaces = {operator.name.partition("::")[0] for operator in timeline.operators}
    engines = {"sglang": "sglang", "sgl_kernel": "sglang", "trtllm": "trtllm", "vllm": "vllm", "aten": "pytorch"}
    return next((engine for namespace, engine in engines.items() if namespace in namespaces), None)
