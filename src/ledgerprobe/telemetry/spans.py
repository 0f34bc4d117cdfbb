"""A step as a trace (step > layer > kernel), and a start-up as one (start-up > stage)."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Link, SpanContext, Status, StatusCode

from ledgerprobe.analysis.report.cache_state import explain_miss
from ledgerprobe.ledger.figures import Entry, Figures, group, summed, total
from ledgerprobe.ledger.ledger import RankFacts
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.sources.live.step_times import span_on_device
from ledgerprobe.store.records.startup import Startup
from ledgerprobe.store.records.step import Step
from ledgerprobe.store.records.trace import Batch, TracedStep
from ledgerprobe.telemetry import names
from ledgerprobe.telemetry.identity import SCOPE, Attributes, RankIdentity, Sendable, Value, sendable, valid_text

# Tempo drops what a trace holds beyond 5 MB, and a span takes up to 1 kB.
MOST_KERNEL_SPANS = 3000
_LONGEST_NAME = 200
_TIME_BASES: dict[str | None, str] = {"measured": "duration", "estimated": "estimated"}
_MERGES: dict[str, Callable[[Entry], Hashable]] = {
    "kernel": lambda entry: (entry.segment, entry.layer, entry.terms, entry.name),
    "term": lambda entry: (entry.segment, entry.layer, entry.terms),
}


class Trace:
    def __init__(self, source: RankIdentity, trace_id: int, shared: Attributes) -> None:
        self.spans: list[ReadableSpan] = []
        self._resource = source.resource
        self._id = trace_id
        self._shared = sendable(shared)

    def add(
        self,
        name: str,
        parent: SpanContext | None,
        start_ns: int,
        end_ns: int,
        attributes: Sendable,
        status: Status | None = None,
        links: Sequence[Link] = (),
    ) -> SpanContext:
        """A tracer would choose random ids and apply the engine's sampler, so spans are made without one."""
        context = SpanContext(self._id, span_id(self._id, len(self.spans)), is_remote=False)
        span = ReadableSpan(
            valid_text(name, _LONGEST_NAME),
            context,
            parent,
            self._resource,
            self._shared | attributes,
            links=links,
            status=status,  # type: ignore[arg-type]
            start_time=max(start_ns, 0),
            end_time=max(start_ns, end_ns, 0),
            instrumentation_scope=SCOPE,
        )
        self.spans.append(span)
        return context


def span_id(trace_id: int, index: int = 0) -> int:
    """It is the first 5 bytes of the trace's id, and then 3 that number the span. The root has index 0."""
    return (trace_id >> 88 << 24) + index + 1


def startup_trace(source: RankIdentity, rank: RankFacts, startup: Startup) -> list[ReadableSpan]:
    """Only lengths are recorded, so stages stand end to end, and the whole ends when the probe began."""
    trace = Trace(source, source.trace_id("start-up"), {names.RANK: rank.rank, names.TIME_BASIS: "duration"})
    cache, end = startup.cache, source.origin_ns
    facts = {
        names.KIND: "startup",
        **root_facts(source, rank),
        names.CACHE_REASON: rank.cache.reason,
        names.CACHE_WHY_COLD: explain_miss(cache),
        names.CACHE_KEY: cache.key if cache else None,
        names.CACHE_SAVE_FAILED: cache.failed_saves > 0 if cache else None,
        names.KV_CACHE_TOKENS: startup.kv_cache_tokens,
        names.GRAPH_MODE: startup.settings.get("cudagraph_mode"),
    }
    at = end - startup.wall_ns
    root = trace.add("start-up", None, at, end, sendable(facts))
    for stage, length in startup_stages(startup).items():
        at = min(at, end - length)
        status = None
        if stage == "cache_load" and cache and cache.load_failures:
            status = Status(StatusCode.ERROR, valid_text(cache.load_failures[0]))
        trace.add(stage, root, at, at + length, {names.KIND: "stage"}, status)
        at += length
    return trace.spans


def startup_stages(startup: Startup) -> dict[str, int]:
    """The lengths of the stages that ran, in order."""
    cache = startup.cache
    stages = {
        "weights_load": startup.weights_ns,
        "cache_load": cache.load_ns if cache and (cache.artifacts_loaded or cache.load_failures) else None,
        "compile": cache.compile_ns if cache else None,
        "graph_capture": startup.capture_ns,
    }
    return {stage: length for stage, length in stages.items() if length}


def step_trace(source: RankIdentity, rank: RankFacts, step: Step) -> list[ReadableSpan]:
    """It stands where the device ran it, if that is known.

    Launches that have a time stand end to end. If none has, they share the step's equally, so that they read in order.
    """
    assert rank.timeline
    batch, entries = rank.timeline.one_step(step)
    start_ns, length_ns, facts = _live_step(source, rank, step, batch)
    launches = _Launches(entries)
    edges, count = launches.end_to_end(), len(launches.entries)
    if not edges[-1]:
        edges = [length_ns * at // max(count, 1) for at in range(count + 1)]
    trace = Trace(source, source.trace_id(step.start_ns), {names.RANK: rank.rank, names.PHASE: step.phase})
    launches.add_to(trace, f"step {step.phase}", facts, start_ns, length_ns, edges)
    return trace.spans


def linked_step_trace(source: RankIdentity, rank: RankFacts, step: HeldStep) -> list[ReadableSpan]:
    """A step alone, without the thousands of spans of its launches, so that a request's link leads somewhere."""
    start_ns, length_ns, facts = _live_step(source, rank, step.stored, step.batch)
    trace = Trace(source, source.trace_id(step.start_ns), {names.RANK: rank.rank, names.PHASE: step.batch.phase})
    facts[names.KIND] = "linked_step"
    trace.add(f"step {step.batch.phase}", None, start_ns, start_ns + length_ns, sendable(facts))
    return trace.spans


def _live_step(source: RankIdentity, rank: RankFacts, step: Step, batch: Batch) -> tuple[int, int, dict[str, Value]]:
    """Its start, its length and its attributes."""
    on_device = span_on_device(source.log, step)
    start_ns = source.origin_ns + step.start_ns + ((on_device.delay_ns or 0) if on_device else 0)
    facts = _step_facts(source, rank, batch)
    facts |= {names.TIME_BASIS: "measured", names.OBSERVED: step.observed}
    facts |= {names.CLOCK: "device" if on_device else "host", names.HOST_TIME: step.wall_ns}
    return start_ns, on_device.ns if on_device else step.wall_ns, facts


def recorded_trace(source: RankIdentity, rank: RankFacts, index: int, step: TracedStep) -> list[ReadableSpan]:
    """A run keeps each kernel's length but not its start, so they stand end to end."""
    assert rank.timeline
    batch, entries = rank.timeline.one_step(step)
    launches = _Launches(entries)
    edges = launches.end_to_end()
    facts = _step_facts(source, rank, batch) | {names.TIME_BASIS: "measured" if step.wall_ns else "not_measured"}
    facts[names.CLOCK] = "device" if step.wall_ns else None
    trace = Trace(source, source.trace_id(index), {names.RANK: rank.rank, names.PHASE: batch.phase})
    start_ns, length_ns = source.origin_ns + step.start_ns, step.wall_ns or edges[-1]
    launches.add_to(trace, f"{step.form} {batch.phase}", facts, start_ns, length_ns, edges)
    return trace.spans


def root_facts(source: RankIdentity, rank: RankFacts) -> dict[str, Value]:
    return {**source.attributes, names.RANK: None, names.FINGERPRINT: rank.fingerprint}  # Every span has the rank.


def _step_facts(source: RankIdentity, rank: RankFacts, batch: Batch) -> dict[str, Value]:
    return {
        names.KIND: "step",
        **root_facts(source, rank),
        names.TOKENS: batch.tokens,
        names.PADDED_TOKENS: batch.padded_tokens,
        names.REQUESTS: batch.requests,
        names.CONTEXT_TOKENS: batch.context_tokens,
    }


class _Launches:
    """A step's launches, as the spans below its root."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries, self._merged_by = _within_limit(entries)

    def end_to_end(self) -> list[int]:
        return [0, *accumulate(_device_time(entry.figures) or 0 for entry in self.entries)]

    def add_to(
        self, trace: Trace, name: str, facts: Attributes, start_ns: int, length_ns: int, edges: Sequence[int]
    ) -> None:
        """Launch i lasts from `edges[i]` to `edges[i + 1]` after the start."""
        layers: dict[str, list[int]] = {}
        for position, entry in enumerate(self.entries):
            layers.setdefault(_layer_name(entry), []).append(position)
        sums = {layer: total(self.entries[at] for at in positions) for layer, positions in layers.items()}
        of_step = {**facts, names.MERGED_BY: self._merged_by, **_figures(summed(sums.values()))}
        root = trace.add(name, None, start_ns, start_ns + length_ns, sendable(of_step))

        times = [start_ns + edge for edge in edges]
        for layer, positions in layers.items():
            first, last = positions[0], positions[-1]
            of_layer = {names.LAYER: self.entries[first].layer, names.KIND: "layer", names.TIME_BASIS: "not_measured"}
            parent = trace.add(layer, root, times[first], times[last + 1], sendable(of_layer | _figures(sums[layer])))
            for at in positions:
                entry = self.entries[at]
                trace.add(entry.name, parent, times[at], times[at + 1], self._of_launch(entry))

    def _of_launch(self, entry: Entry) -> Sendable:
        own = {
            names.LAYER: entry.layer,
            names.KIND: "kernel",
            names.TIME_BASIS: _TIME_BASES.get(entry.figures.basis.get("device_ns"), "not_measured"),
            names.TERMS: "+".join(entry.terms),
        }
        return sendable(own | _figures(entry.figures))


def _layer_name(entry: Entry) -> str:
    """A part outside the layers, such as the sampler, stands where a layer would."""
    if entry.layer is not None:
        return f"layer {entry.layer}"
    return entry.terms[0] if entry.segment == "forward" else entry.segment


def _within_limit(entries: list[Entry]) -> tuple[list[Entry], str | None]:
    """Merging launches of one layer and term leaves every row of the ledger as it was."""
    merged_by = None
    for name, identity in _MERGES.items():
        if len(entries) > MOST_KERNEL_SPANS:
            merged_by = name
            examples = {identity(entry): entry for entry in entries}
            entries = [examples[key]._replace(figures=figures) for key, figures in group(entries, identity).items()]
    if merged_by == "term":
        entries = [entry._replace(name="+".join(entry.terms)) for entry in entries]
    return entries, merged_by


def _device_time(figures: Figures) -> int | None:
    return None if "device_ns" not in figures.values else figures.values["device_ns"] + figures.values.get("copy_ns", 0)


def _figures(figures: Figures) -> dict[str, Value]:
    attributes: dict[str, Value] = {names.figure(column): value for column, value in figures.values.items()}
    attributes |= {names.basis(column): basis for column, basis in figures.basis.items()}
    attributes[names.BYTES_PER_SECOND] = figures.bytes_per_second
    if figures.partial:
        attributes[names.PARTIAL] = " ".join(sorted(figures.partial))
        attributes |= {names.figure(column): figures.get(column) for column in figures.partial}
    if any(figures.weight_spread):
        weights, (below, above) = figures.values.get("weight_bytes", 0), figures.weight_spread
        attributes |= {names.FEWEST_WEIGHT_BYTES: weights - below, names.MOST_WEIGHT_BYTES: weights + above}
    return attributes
