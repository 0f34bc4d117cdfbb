"""A request as a span, with the causes of its time and links to its steps."""

from collections.abc import Collection, Iterator, Sequence
from heapq import nlargest
from typing import NamedTuple

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Link, SpanContext

from ledgerprobe.analysis.requests.cause_words import causes_in
from ledgerprobe.analysis.requests.causes import Causes
from ledgerprobe.analysis.requests.ids import public_ids
from ledgerprobe.analysis.requests.serving import Serving
from ledgerprobe.ledger.ledger import RankFacts
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.sources.live.steps_in_time import LiveTimeline
from ledgerprobe.store.records.request import Request
from ledgerprobe.telemetry import names
from ledgerprobe.telemetry.identity import RankIdentity, Value, sendable
from ledgerprobe.telemetry.request_sampling import RequestSampler
from ledgerprobe.telemetry.spans import Trace, root_facts, span_id

_SLOWEST_LINKED = 6
_TRACED_LINKED = 8


class RequestTrace(NamedTuple):
    request: Request
    spans: list[ReadableSpan]
    steps: list[HeldStep]  # to which it links


def request_traces(
    source: RankIdentity, rank: RankFacts, sampler: RequestSampler, chosen: Sequence[Request], traced: Collection[int]
) -> Iterator[RequestTrace]:
    """`traced` has the starts of the steps that were sent with their launches."""
    timeline = rank.timeline
    assert isinstance(timeline, LiveTimeline)
    around = sampler.recent | {request.number: request for request in chosen}
    steps, whole = timeline.held(sampler.steps), sampler.whole_steps(source.log)
    serving = Serving(steps, around.values(), timeline.clock == "device", whole)
    causes, public_id = Causes(serving, timeline.compiles), public_ids(rank.worker.engine)
    for request in chosen:
        assert request.finished_ns is not None
        facts = root_facts(source, rank) | _request_facts(request) | {names.REQUEST_ID: public_id(request.id)}
        parts = causes_in(causes.account_of(request), request, serving, public_id)
        facts |= {names.request_time(part.kind): part.time_ns for part in parts}
        facts[names.REQUEST_CAUSE] = parts[0].kind if parts and parts[0].time_ns else None
        linked = _linked_steps(request, serving, traced)
        links = [_link_to(source, step) for step in linked]
        trace = Trace(source, source.trace_id(("request", request.number)), {names.RANK: rank.rank})
        times = (source.origin_ns + request.start_ns, source.origin_ns + request.finished_ns)
        trace.add("request", None, *times, sendable(facts), links=links)
        yield RequestTrace(request, trace.spans, linked)


def _request_facts(request: Request) -> dict[str, Value]:
    return {
        names.KIND: "request",
        names.TIME_BASIS: "measured",
        names.ENGINE_REQUEST_ID: request.id,
        names.INPUT_TOKENS: request.prompt_tokens,
        names.OUTPUT_TOKENS: request.output_tokens,
        names.CACHED_TOKENS: request.cached_tokens,
        names.TTFT: request.ttft_ns,
        names.PREEMPTIONS: len(request.preemptions),
        names.ABORTED: request.aborted,
    }


def _linked_steps(request: Request, serving: Serving, traced: Collection[int]) -> list[HeldStep]:
    """The first of its prompt, the slowest while it ran, and some whose launches were sent."""
    during = [at for times in serving.running_times(request) for at in serving.steps_between(*times)]
    with_launches = [at for at in during if serving.host_starts[at] in traced]
    first = [serving.step_of(piece) for piece in request.pieces[:1]]
    linked = {*first, *nlargest(_SLOWEST_LINKED, during, key=serving.length_of), *with_launches[:_TRACED_LINKED]}
    return [serving.steps[at] for at in sorted(at for at in linked if at is not None)]


def _link_to(source: RankIdentity, step: HeldStep) -> Link:
    trace_id = source.trace_id(step.start_ns)
    return Link(SpanContext(trace_id, span_id(trace_id), is_remote=False), {names.PHASE: step.batch.phase})
