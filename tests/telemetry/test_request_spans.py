"""Requests as spans."""

import time

from ledgerprobe.telemetry.destinations import destinations
from ledgerprobe.telemetry.exporting import Export
from ledgerprobe.telemetry.feeds import ExportSettings
from ledgerprobe.telemetry.progress import Progress
from tests.support.helpers import ledgerprobe
from tests.support.scripted_requests import MS, eventful_run, scripted_engine


def export(run, collector, *options):
    ledgerprobe("export", run, "--otlp", collector.url, *options)
    requests = [span for span in collector.roots if span.name == "request"]
    return {facts_of(span)["gen_ai.request.id"]: span for span in requests}, len(requests)


def facts_of(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def test_a_span_has_its_requests_causes_and_its_links_lead_to_steps_that_were_sent(tmp_path, collector):
    span = export(eventful_run(tmp_path), collector)[0]["bystander"]
    facts = facts_of(span)
    assert (facts["gen_ai.usage.input_tokens"], facts["gen_ai.usage.output_tokens"]) == (20, 64)
    assert (facts["ledgerprobe.request.time.compile_ns"], facts["ledgerprobe.request.cause"]) == (500 * MS, "decode")
    times = [value for name, value in facts.items() if name.startswith("ledgerprobe.request.time.")]
    assert sum(times) == span.end_time_unix_nano - span.start_time_unix_nano
    roots = {(root.trace_id, root.span_id): root for root in collector.roots}
    assert len(roots) == len(collector.roots), "a step is sent once"
    linked = [roots[link.trace_id, link.span_id] for link in span.links]
    assert {(step.end_time_unix_nano - step.start_time_unix_nano) // MS for step in linked} >= {12, 110, 410, 510}
    assert {facts_of(step)["ledgerprobe.span.kind"] for step in linked} == {"step", "linked_step"}


def test_each_minute_sends_its_first_request_and_its_slowest_and_only_once(tmp_path, collector):
    with scripted_engine(tmp_path, engine="vllm") as engine:
        for minute in range(2):
            for number, decodes in enumerate([1, 2, 30, 2, 40, 2, 50, 2]):
                engine.serve(f"cmpl-{minute}x{number}-0-1a2b3c4d", decodes, waited_ms=20 * (number == 5))
            engine.wait(60_000)
    expected = {f"cmpl-{minute}x{number}-0" for minute in range(2) for number in (0, 2, 4, 5, 6)}
    assert export(tmp_path, collector)[0].keys() == expected
    assert export(tmp_path, collector)[1] == 10
    assert len(export(tmp_path, collector, "--again", "--span-interval", 0)[0]) == 16


def test_a_run_that_is_followed_sends_a_minutes_requests_once_it_is_over(tmp_path, collector):
    with scripted_engine(tmp_path, ago_seconds=90) as engine:
        engine.serve("in the first minute")
        engine.wait(80_000)
        engine.serve("in the second")
        engine.flush()
        settings = ExportSettings(None, 10**8, 0)
        traces = {"traces": destinations(collector.url)["traces"]}
        following = Export(tmp_path, traces, settings, Progress(tmp_path), print, live=True)
        deadline = time.monotonic() + 60
        while not any(span.name == "request" for span in collector.roots) and time.monotonic() < deadline:
            time.sleep(0.05)
        while_running = [facts_of(span).get("gen_ai.request.id") for span in collector.roots if span.name == "request"]
    following.close()
    assert while_running == ["in the first minute"]
    assert export(tmp_path, collector)[1] == 2
