"""A step as a trace (step > layer > kernel), and a start-up as one (start-up > stage)."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from ledgerprobe.analysis.cache_state import explain_miss
from ledgerprobe.analysis.report import RankReport
from ledgerprobe.ledger.figures import Entry, Figures, group, total
from ledgerprobe.ledger.startup import Startup
from ledgerprobe.ledger.step import NO_WINDOW, Step
from ledgerprobe.ledger.trace import Batch, TracedStep
from ledgerprobe.outputs import telemetry_names as names
from ledgerprobe.outputs.otlp_source import SCOPE, Attributes, Source, Value, encoded, valid_text

# Tempo drops what a trace holds beyond 5 MB, and gRPC refuses a request over 4 MiB. A span takes up to 1 kB.
MOST_KERNEL_SPANS = 3000
_LONGEST_NAME = 200
_MERGES: dict[str, Callable[[Entry], Hashable]] = {
    "kernel": lambda entry: (entry.segment, entry.layer, entry.terms, entry.name),
    "term": lambda entry: (entry.segment, entry.layer, entry.terms),
}


class _Trace:
    def __init__(self, source: Source, trace_id: bytes, shared: Attributes) -> None:
        self._request = ExportTraceServiceRequest()
        self._spans = self._request.resource_spans.add(resource=source.resource).scope_spans.add(scope=SCOPE).spans
        self._id, self._shared = trace_id, encoded(Span, shared)

    def add(self, name: str, parent: Span | None, start_ns: int, end_ns: int, attributes: bytes) -> Span:
        span: Span = self._spans.add(
            trace_id=self._id,
            span_id=span_id(self._id, len(self._spans)),
            parent_span_id=parent.span_id if parent else b"",
            name=valid_text(name, _LONGEST_NAME),
            kind=Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=max(start_ns, 0),
            end_time_unix_nano=max(start_ns, end_ns, 0),
        )
        span.MergeFromString(self._shared + attributes)
        return span

    def request(self) -> bytes:
        return bytes(self._request.SerializeToString())


def span_id(trace_id: bytes, index: int = 0) -> bytes:
    """The root's by default."""
    return trace_id[:5] + (index + 1).to_bytes(3, "big")


def startup_trace(source: Source, rank: RankReport, startup: Startup) -> bytes:
    """Only lengths are recorded, so stages stand end to end, and the whole ends when the probe began."""
    trace = _Trace(source, source.trace_id("start-up"), {names.RANK: rank.log.rank, names.TIME_BASIS: "duration"})
    cache, end = startup.cache, source.origin_ns
    facts = {
        names.KIND: "startup",
        **{name: value for name, value in source.attributes.items() if name != names.RANK},
        names.FINGERPRINT: rank.fingerprint,
        names.CACHE_REASON: rank.cache.reason,
        names.CACHE_WHY_COLD: explain_miss(cache),
        names.CACHE_KEY: cache.key if cache else None,
        names.CACHE_SAVE_FAILED: cache.failed_saves > 0 if cache else None,
        names.KV_CACHE_TOKENS: startup.kv_cache_tokens,
        names.GRAPH_MODE: startup.settings.get("cudagraph_mode"),
    }
    at = end - startup.wall_ns
    root = trace.add("start-up", None, at, end, encoded(Span, facts))
    for stage, length in startup_stages(startup).items():
        at = min(at, end - length)
        span = trace.add(stage, root, at, at + length, encoded(Span, {names.KIND: "stage"}))
        if stage == "cache_load" and cache and cache.load_failures:
            span.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message=valid_text(cache.load_failures[0])))
        at += length
    return trace.request()


def startup_stages(startup: Startup) -> dict[str, int]:
    """Those that ran, in order."""
    cache = startup.cache
    stages = {
        "weights_load": startup.weights_ns,
        "cache_load": cache.load_ns if cache and (cache.artifacts_loaded or cache.load_failures) else None,
        "compile": cache.compile_ns if cache else None,
        "graph_capture": startup.capture_ns,
    }
    return {stage: length for stage, length in stages.items() if length}


def step_trace(source: Source, rank: RankReport, step: Step) -> bytes:
    """Only the step is timed. Its launches share that time equally, in order, so that the tree is readable."""
    context = next((context.tokens for context in step.contexts if context.window == NO_WINDOW), None)
    batch = Batch(step.phase, step.tokens, step.padded_tokens, step.requests, context)
    entries, merged_by = _within_limit(rank.ledger.step_entries(step))
    edges = [step.wall_ns * at // max(len(entries), 1) for at in range(len(entries) + 1)]
    facts: Attributes = {names.TIME_BASIS: "measured", names.OBSERVED: step.observed, names.MERGED_BY: merged_by}
    trace, root = _begin(source, rank, step.start_ns, step.start_ns, step.wall_ns, "step", batch, entries, facts)
    _add_launches(trace, root, entries, edges, timed=False)
    return trace.request()


def recorded_trace(source: Source, rank: RankReport, index: int, step: TracedStep) -> bytes:
    """A run keeps each kernel's length but not its start, so they stand end to end."""
    entries, merged_by = _within_limit(rank.traces.entries([step]))
    edges = [0, *accumulate(_device_time(entry.figures) or 0 for entry in entries)]
    facts = {names.TIME_BASIS: "measured" if step.wall_ns else "not_measured", names.MERGED_BY: merged_by}
    batch, length = rank.traces.batch_of(step), step.wall_ns or edges[-1]
    trace, root = _begin(source, rank, index, step.start_ns, length, step.form, batch, entries, facts)
    _add_launches(trace, root, entries, edges, timed=True)
    return trace.request()


def _begin(
    source: Source,
    rank: RankReport,
    position: int,
    start_ns: int,
    length_ns: int,
    form: str,
    batch: Batch,
    entries: Sequence[Entry],
    facts: Attributes,
) -> tuple[_Trace, Span]:
    trace = _Trace(source, source.trace_id(position), {names.RANK: rank.log.rank, names.PHASE: batch.phase})
    attributes = {
        names.KIND: "step",
        **{name: value for name, value in source.attributes.items() if name != names.RANK},
        names.FINGERPRINT: rank.fingerprint,
        names.TOKENS: batch.tokens,
        names.PADDED_TOKENS: batch.padded_tokens,
        names.REQUESTS: batch.requests,
        names.CONTEXT_TOKENS: batch.context_tokens,
        **facts,
        **_figures(total(entries)),
    }
    start = source.origin_ns + start_ns
    return trace, trace.add(f"{form} {batch.phase}", None, start, start + length_ns, encoded(Span, attributes))


def _add_launches(trace: _Trace, root: Span, entries: Sequence[Entry], edges: Sequence[int], timed: bool) -> None:
    start = root.start_time_unix_nano
    for name, members in _layers(entries):
        layer = encoded(Span, {names.LAYER: entries[members[0]].layer})
        sums = _figures(total(entries[at] for at in members))
        attributes = encoded(Span, {names.KIND: "layer", names.TIME_BASIS: "not_measured", **sums})
        parent = trace.add(name, root, start + edges[members[0]], start + edges[members[-1] + 1], layer + attributes)
        for at in members:
            entry = entries[at]
            time_basis = "duration" if timed and _device_time(entry.figures) is not None else "not_measured"
            own = {names.KIND: "kernel", names.TIME_BASIS: time_basis, names.TERMS: "+".join(entry.terms)}
            attributes = encoded(Span, own | _figures(entry.figures))
            trace.add(entry.name, parent, start + edges[at], start + edges[at + 1], layer + attributes)


def _layers(entries: Sequence[Entry]) -> Iterator[tuple[str, list[int]]]:
    """Each layer and each part outside the layers, with the positions of its launches."""
    members: dict[str, list[int]] = {}
    for at, entry in enumerate(entries):
        outside = entry.terms[0] if entry.segment == "forward" else entry.segment
        members.setdefault(outside if entry.layer is None else f"layer {entry.layer}", []).append(at)
    yield from members.items()


def _within_limit(entries: list[Entry]) -> tuple[list[Entry], str | None]:
    """Merging launches of one layer and term leaves every row of the ledger as it was."""
    merged_by = None
    for name, identity in _MERGES.items():
        if len(entries) > MOST_KERNEL_SPANS:
            examples, merged_by = {identity(entry): entry for entry in entries}, name
            entries = [examples[key]._replace(figures=figures) for key, figures in group(entries, identity).items()]
    if merged_by == "term":
        entries = [entry._replace(name="+".join(entry.terms)) for entry in entries]
    return entries, merged_by


def _device_time(figures: Figures) -> int | None:
    return None if "device_ns" not in figures.values else figures.values["device_ns"] + figures.values.get("copy_ns", 0)


def _figures(figures: Figures) -> dict[str, Value]:
    attributes: dict[str, Value] = {names.figure(column): value for column, value in figures.values.items()}
    attributes |= {names.basis(column): basis for column, basis in figures.basis.items()}
    if figures.partial:
        attributes[names.PARTIAL] = " ".join(sorted(figures.partial))
        attributes |= {names.figure(column): figures.get(column) for column in figures.partial}
    if any(figures.weight_spread):
        weights, (below, above) = figures.values.get("weight_bytes", 0), figures.weight_spread
        attributes |= {names.FEWEST_WEIGHT_BYTES: weights - below, names.MOST_WEIGHT_BYTES: weights + above}
    return attributes
