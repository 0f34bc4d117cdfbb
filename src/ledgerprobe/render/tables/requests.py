"""The slowest requests, and where one request's time went."""

from collections.abc import Iterator

from ledgerprobe.analysis.results.requests import CauseKind, ExplainRequest, Request, RequestCause, RequestsResult
from ledgerprobe.render.tables.blocks import Block, Column, Facts, Lines, Section, Table
from ledgerprobe.render.tables.ranks import describe_worker, warning_lines
from ledgerprobe.render.tables.steps import clock_words, time_notes
from ledgerprobe.render.text import UNKNOWN, count, duration, plural, ratio, scaled
from ledgerprobe.store.windows import seconds

_TITLES: dict[CauseKind, str] = {
    "queue": "waiting",
    "prefill": "its own prefill",
    "decode": "decoding",
    "other_prompts": "others' prompts",
    "preemption": "preemption",
    "compile": "a compile",
    "eager": "eager steps",
    "probe": "the probe",
    "stall": "a stall",
    "host": "the host",
    "unknown": "not known",
}
_WORTH_NAMING = 0.01  # of a request's time
_LEGEND = "Times are measured in the engine's scheduler, and tokens are its own counts.  ~ estimated"


def requests_sections(result: RequestsResult) -> Iterator[Section]:
    spreads = Table.of(["time"], ["requests", "p50", "p90", "p99", "max"])
    for spread in result.spreads:
        spreads.add(spread.name, count(spread.requests), *map(duration, spread.times_ns))
    blocks: list[Block] = [Lines([_count_words(result)], "quiet", is_prose=True)]
    if result.spreads:
        blocks.append(spreads)
    yield Section(f"{describe_worker(result.worker, [])}: requests", blocks, is_main=True)
    notes = time_notes(result.time)
    if result.slowest:
        yield Section("the slowest requests", [_slowest_table(result.slowest)])
        notes = [_LEGEND, *notes, "`ledgerprobe explain RUN --request ID` says where a request's time went."]
    if any(cause.kind == "unknown" for request in result.slowest for cause in _causes_of(request)[:1]):
        notes.append("The run holds only its latest steps one by one. --since -5m lists the slowest requests of those.")
    if "ended" in result.states:
        notes.append("Those that `ended` met a stop string or were aborted, which the engine does not tell apart.")
    if result.worker.emulated:
        notes.append("The emulated GPU takes no time, so these times are the host's alone.")
    yield Section(None, [Lines(notes, "quiet"), warning_lines(result.warnings)])


def _count_words(result: RequestsResult) -> str:
    words = ", ".join(f"{number:,} {state}" for state, number in result.states.items()) or "No request began"
    if result.left_out == 0:
        return f"{words}."
    older = "Older ones" if result.left_out is None else f"{result.left_out:,} older ones"
    return f"{words}. {older} are no longer kept, but for the slowest, which the percentiles leave out."


def _slowest_table(requests: list[Request]) -> Table:
    figures = ["at", "time", "waiting", "first\ntoken", "prompt", "cached", "output", "pre-\nempted"]
    table = Table.of(["request"], [*figures, "share of\nbytes", "share of\nGPU time"])
    table.columns.append(Column("most of its time", is_figure=False))
    table.spare = ["cached", "at", "waiting", "pre-\nempted", "output", "prompt"]
    for request in requests:
        times = map(duration, [_time_of(request), request.queue_ns, request.ttft_ns])
        counts = map(count, [request.prompt_tokens, request.cached_tokens, request.output_tokens, request.preemptions])
        shares = map(_estimated_share, [request.bytes_share, request.device_share])
        largest = _causes_of(request)[:1]
        why = [f"{_TITLES[cause.kind]} ({_share_of(cause, request)})" for cause in largest if cause.time_ns]
        if request.state in ("aborted", "unfinished"):
            why.append(request.state)
        table.add(request.id, seconds(request.start_ns), *times, *counts, *shares, "; ".join(why))
    return table


def explain_request_sections(result: ExplainRequest) -> Iterator[Section]:
    workers = {worker.rank: worker for worker in result.ranks}
    for request in result.requests:
        facts = [("served by", describe_worker(workers[request.rank], [request.rank])), *_facts(request)]
        yield Section(f"request {request.id}", [Facts(facts)], is_main=True)
        yield Section("where its time went", [_causes_table(request)])
    notes = [_LEGEND, f"Steps are {clock_words(result.ranks[0], result.clock)}.", *time_notes(result.time)]
    yield Section(None, [Lines(notes, "quiet"), warning_lines(result.warnings)])


def _facts(request: Request) -> Iterator[tuple[str, str]]:
    if request.engine_id != request.id:
        yield "in the engine", request.engine_id
    began = "was admitted" if request.queue_ns is None else "arrived"
    ended = "is unfinished" if request.state == "unfinished" else request.state.replace("aborted", "was aborted")
    yield "time", f"{began} at {seconds(request.start_ns)}, and {ended} after {duration(_time_of(request))}"
    if request.ttft_ns is not None:
        yield "first token", f"after {duration(request.ttft_ns)}"
    cached = f" ({request.cached_tokens:,} cached)" if request.cached_tokens else ""
    output = "" if request.output_tokens is None else f", {request.output_tokens:,} of output"
    yield "tokens", f"{request.prompt_tokens:,} of prompt{cached}{output}"
    if request.bytes:
        yield "bytes", f"~{scaled(request.bytes, 'B')}, {_estimated_share(request.bytes_share)} of the rank's"
    if request.device_ns:
        yield "GPU time", f"~{duration(request.device_ns)}, {_estimated_share(request.device_share)} of the rank's"


def _causes_table(request: Request) -> Table:
    table = Table.of(["cause"], ["time", "share"])
    table.columns.append(Column("detail", is_figure=False))
    for cause in _causes_of(request):
        mark = "~" if cause.basis == "estimated" else ""
        table.add(_TITLES[cause.kind], mark + duration(cause.time_ns), _share_of(cause, request), cause.detail)
        lead = "" if cause.kind == "other_prompts" else "meanwhile, "
        for prompt in cause.prompts:
            if prompt.time_ns >= _WORTH_NAMING * _time_of(request):
                table.add(
                    "", "", "", f"  {lead}{prompt.id}: {plural(prompt.tokens, 'token')}, ~{duration(prompt.time_ns)}"
                )
    return table


def _causes_of(request: Request) -> list[RequestCause]:
    return request.causes or []


def _time_of(request: Request) -> int:
    """An unfinished request's is up to the last step."""
    return request.latency_ns or sum(cause.time_ns or 0 for cause in _causes_of(request))


def _share_of(cause: RequestCause, request: Request) -> str:
    share = ratio(cause.time_ns, _time_of(request))
    if share is None:
        return UNKNOWN
    return "<1%" if share < 0.005 else f"{share:.0%}"


def _estimated_share(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<0.01%" if 0 < share < 0.0001 else f"~{100 * share:.3g}%"
