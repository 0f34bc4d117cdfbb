"""One step as a trace: step > layer > kernel."""

from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags

from ledgerprobe import __version__
from ledgerprobe.analysis.report import RankReport
from ledgerprobe.ledger.figures import Entry, Figures, total
from ledgerprobe.ledger.model import Worker
from ledgerprobe.ledger.step import NO_WINDOW, Step
from ledgerprobe.outputs import telemetry_names as names

_SCOPE = InstrumentationScope(names.SCOPE, __version__)
_IDS = RandomIdGenerator()
_Attributes = dict[str, Any]


def resource_of(worker: Worker) -> Resource:
    ours = {
        "service.name": names.SERVICE,
        names.HOST: worker.host,
        names.ENGINE: worker.engine,
        names.ENGINE_VERSION: worker.engine_version,
        names.DEVICE: worker.device,
    }
    users = dict(Resource.create().attributes)
    if str(users.get("service.name")).startswith("unknown_service"):
        del users["service.name"]
    return Resource({**_known(ours), **users})


def step_spans(rank: RankReport, step: Step, resource: Resource) -> Iterator[ReadableSpan]:
    """Only the step is timed. Its launches share that time equally, in order, so that the tree is readable."""
    entries = rank.ledger.step_entries(step)
    trace_id, start_ns = _IDS.generate_trace_id(), rank.log.worker.started_ns + step.start_ns
    shared = {names.RANK: rank.log.rank, names.PHASE: step.phase, names.TIME_BASIS: "not_measured"}

    def span(name: str, parent: ReadableSpan | None, first: int, end: int, attributes: _Attributes) -> ReadableSpan:
        start, stop = (start_ns + step.wall_ns * at // max(len(entries), 1) for at in (first, end))
        return ReadableSpan(
            name,
            SpanContext(trace_id, _IDS.generate_span_id(), is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED)),
            parent=parent.context if parent else None,
            resource=resource,
            attributes=_known({**shared, **attributes}),
            start_time=start,
            end_time=stop,
            instrumentation_scope=_SCOPE,
        )

    root = span(f"step {step.phase}", None, 0, max(len(entries), 1), _step(rank, step) | _figures(total(entries)))
    yield root
    groups: dict[str, list[tuple[int, Entry]]] = {}
    for position, entry in enumerate(entries):
        groups.setdefault(_group_name(entry), []).append((position, entry))
    for name, members in groups.items():
        layer = {names.LAYER: members[0][1].layer}
        attributes = {names.KIND: "layer", **layer, **_figures(total(entry for _, entry in members))}
        parent = span(name, root, members[0][0], members[-1][0] + 1, attributes)
        yield parent
        for position, entry in members:
            attributes = {names.KIND: "kernel", names.TERMS: "+".join(entry.terms), **layer, **_figures(entry.figures)}
            yield span(entry.name, parent, position, position + 1, attributes)


def _group_name(entry: Entry) -> str:
    if entry.layer is not None:
        return f"layer {entry.layer}"
    return entry.terms[0] if entry.segment == "forward" else entry.segment


def _step(rank: RankReport, step: Step) -> _Attributes:
    startup = rank.log.startup
    cache = startup.cache if startup else None
    return {
        names.KIND: "step",
        names.TIME_BASIS: "measured",
        names.MODEL: rank.log.worker.model,
        names.TOKENS: step.tokens,
        names.PADDED_TOKENS: step.padded_tokens,
        names.REQUESTS: step.requests,
        names.CONTEXT_TOKENS: next((context.tokens for context in step.contexts if context.window == NO_WINDOW), None),
        names.OBSERVED: step.observed,
        names.FINGERPRINT: rank.fingerprint,
        names.CACHE_STATE: rank.cache.state,
        names.CACHE_KEY: cache and cache.key,
        names.CACHE_SAVE_FAILED: cache and cache.failed_saves > 0,
        names.COMPILE_NS: cache and cache.compile_ns,
        names.CACHE_LOAD_NS: cache and cache.load_ns,
        names.LATE_COMPILES: len(rank.log.late_compiles),
        names.KV_CACHE_TOKENS: startup and startup.kv_cache_tokens,
        names.GRAPH_MODE: startup and startup.settings.get("cudagraph_mode"),
    }


def _figures(figures: Figures) -> _Attributes:
    return {
        **{names.figure(column): value for column, value in figures.values.items()},
        names.COUNT_BASIS: figures.basis.get("kernels"),
        names.ESTIMATED: " ".join(column for column, basis in figures.basis.items() if basis == "estimated") or None,
        names.PARTIAL: " ".join(sorted(figures.partial)) or None,
    }


def _known(attributes: _Attributes) -> _Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
