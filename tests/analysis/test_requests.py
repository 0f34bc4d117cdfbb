"""`report --by request` and `explain --request`, on an engine whose every time is scripted."""

import csv
import io

import pytest

from ledgerprobe.analysis.requests.causes import Causes
from ledgerprobe.analysis.requests.serving import Serving
from ledgerprobe.ledger.requests import WholeSteps
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.store import request_files, step_files
from ledgerprobe.store.records.request import PromptPiece, Request
from ledgerprobe.store.records.trace import Batch
from tests.support.helpers import explained_requests, ledgerprobe, report, total
from tests.support.plain_model import record
from tests.support.scripted_requests import MS, eventful_run, scripted_engine


def milliseconds(request):
    return {cause["kind"]: cause["time_ns"] and cause["time_ns"] / MS for cause in request["causes"]}


def by_id(run, *options):
    return {request["id"]: request for request in report(run, "--by", "request", *options)["requests"]}


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    return eventful_run(tmp_path_factory.mktemp("requests"))


def test_each_planted_delay_is_named_with_its_length(eventful):
    (request,) = explained_requests(eventful, "bystander")
    expected = {"queue": 5, "prefill": 12, "decode": 63 * 10, "host": 64, "compile": 500, "stall": 400}
    assert milliseconds(request) == expected | {"other_prompts": 200 + 10}
    assert sum(cause["time_ns"] for cause in request["causes"]) == request["latency_ns"]
    causes = {cause["kind"]: cause for cause in request["causes"]}
    assert [(each["id"], each["tokens"]) for each in causes["other_prompts"]["prompts"]] == [
        ("long", 2000),
        ("victim", 100),
    ]
    assert (causes["compile"]["detail"], causes["compile"]["basis"]) == ("planted", "measured")
    assert causes["other_prompts"]["basis"] == "estimated"


def test_a_preempted_request_waits_and_runs_its_prompt_again(eventful):
    (request,) = explained_requests(eventful, "victim")
    # It arrived while the compile had 289 ms to go.
    expected = {"compile": 289, "queue": 11, "prefill": 20, "decode": 90, "host": 11, "preemption": 20 * 11 + 400 + 21}
    assert milliseconds(request) == expected
    assert (request["preemptions"], request["output_tokens"], request["ttft_ns"]) == (1, 11, 321 * MS)


def test_a_long_prompt_is_its_own_cause(eventful):
    assert milliseconds(explained_requests(eventful, "long")[0]) == {"prefill": 220, "queue": 7, "host": 2}


def test_the_slowest_come_first_and_their_shares_make_the_whole(eventful):
    document = report(eventful, "--by", "request")
    requests = document["requests"]
    assert [request["id"] for request in requests] == ["bystander", "victim", "long"]
    assert total(requests, "bytes") == pytest.approx(total(document["rows"]), abs=3)
    assert total(requests, "device_share") == pytest.approx(1) == total(requests, "bytes_share")
    assert requests[2]["device_ns"] == pytest.approx(220 * MS * 1000 / 1001)


def test_every_format_has_the_same_requests(eventful):
    table = ledgerprobe("report", eventful, "--by", "request").stdout
    assert "3 finished." in table and "preemption (60%)" in table
    assert "| victim |" in ledgerprobe("report", eventful, "--by", "request", "--format", "markdown").stdout
    rows = csv.DictReader(io.StringIO(ledgerprobe("report", eventful, "--by", "request", "--format", "csv").stdout))
    assert {row["id"]: row["prompt_tokens"] for row in rows} == {"bystander": "20", "victim": "100", "long": "2000"}
    assert "long: 2,000 tokens, ~200 ms" in ledgerprobe("explain", eventful, "--request", "bystander").stdout


def test_a_window_has_the_requests_that_began_in_it_and_does_not_guess_beyond_it(eventful):
    assert by_id(eventful, "--since", "1.2s").keys() == {"long", "victim"}
    (request,) = by_id(eventful, "--until", "1.2s").values()
    assert (request["id"], request["bytes"]) == ("bystander", None)
    assert milliseconds(request)["unknown"] > 1000 > milliseconds(request)["host"] * 10


def test_a_request_that_may_have_met_a_stop_string_counts_in_the_percentiles(tmp_path):
    with scripted_engine(tmp_path) as engine:
        engine.step(prompts=[("stopped", 20, 20), ("hung up", 20, 20)])
        engine.decode(5, "stopped", "hung up")
        engine.finish("stopped", aborted=None)
        engine.finish("hung up", aborted=True)
    assert {name: each["state"] for name, each in by_id(tmp_path).items()} == {"stopped": "ended", "hung up": "aborted"}
    lines = ledgerprobe("report", tmp_path, "--by", "request").stdout.splitlines()
    assert [line.split()[2] for line in lines if line.startswith("whole request")] == ["1"]


def test_what_is_not_known_of_a_request_is_null(tmp_path):
    with scripted_engine(tmp_path) as engine:
        engine.step(prompts=[("open", 20, 20), ("hung up", 20, 20, 1)])
        engine.finish("hung up", aborted=True)
        engine.decode(5, "open")
        engine.probe.note_unserved("gave up", 9, 30 * MS)
    requests = by_id(tmp_path)
    assert {name: each["state"] for name, each in requests.items()} == {
        "open": "unfinished",
        "hung up": "aborted",
        "gave up": "aborted",
    }
    assert [requests["open"][key] for key in ("queue_ns", "latency_ns", "output_tokens")] == [None] * 3
    assert milliseconds(requests["open"]) == {"queue": None, "prefill": 7, "other_prompts": 7, "decode": 50, "host": 5}
    assert (milliseconds(requests["gave up"]), requests["gave up"]["ttft_ns"]) == ({"queue": 30}, None)
    assert "is unfinished after 69 ms" in ledgerprobe("explain", tmp_path, "--request", "open").stdout


def test_an_old_request_keeps_what_needs_no_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(step_files, "STEP_BYTES_PER_FILE", 5000)
    monkeypatch.setattr(request_files, "REQUEST_BYTES_PER_FILE", 2000)
    monkeypatch.setattr(request_files, "SLOWEST_KEPT", 2)
    with scripted_engine(tmp_path) as engine:
        engine.step(prompts=[("old and slow", 20, 20, 40)], compile_ms=900)
        engine.finish("old and slow")
        for number in range(200):
            engine.serve(f"r{number}")
            engine.flush()
    (old,) = explained_requests(tmp_path, "old and slow")
    assert (milliseconds(old), old["bytes"]) == ({"compile": 900, "queue": 40, "unknown": 13}, None)
    assert milliseconds(explained_requests(tmp_path, "r199")[0]) == {"decode": 30, "prefill": 12, "host": 4}
    assert "keeps only the slowest" in ledgerprobe("explain", tmp_path, "--request", "r50", status=2).stderr
    table = ledgerprobe("report", tmp_path, "--by", "request").stdout
    assert f"{201 - len(by_id(tmp_path))} older ones are no longer kept" in table
    assert next(line for line in table.splitlines() if line.startswith("whole request")).endswith("46 ms")


def test_a_client_finds_its_request_by_the_id_that_it_saw(tmp_path):
    names = ["0_cmpl-ab-0-1a2b3c4d", "1_cmpl-ab-0-1a2b3c4d", "cmpl-ab-1-00000000", "cmpl-abc-0-ffffffff", "7-12345678"]
    with scripted_engine(tmp_path, engine="vllm") as engine:
        for name in names:
            engine.serve(name)

    def found(given):
        return sorted(request["engine_id"] for request in explained_requests(tmp_path, given))

    assert found("cmpl-ab") == found("ab") == names[:3]
    assert found("cmpl-ab-0") == names[:2]
    assert (found(names[1]), found("7")) == ([names[1]], [names[4]])
    assert "has no request 'cmpl-a'" in ledgerprobe("explain", tmp_path, "--request", "cmpl-a", status=2).stderr


def test_an_id_stays_text(tmp_path):
    with scripted_engine(tmp_path) as engine:
        engine.serve(name := "=1+1 \x1b[31m[x](y) (.*")
    assert "\x1b" not in ledgerprobe("explain", tmp_path, "--request", name).stdout
    assert "'=1+1 ?" in ledgerprobe("report", tmp_path, "--by", "request", "--format", "csv").stdout
    assert r"\[x\](y)" in ledgerprobe("report", tmp_path, "--by", "request", "--format", "markdown").stdout


def test_replicas_and_restarts_list_each_request_once(tmp_path):
    for life, ago in (("first", 3600), ("second", 1800)):
        for rank in range(2):
            with scripted_engine(tmp_path, ago, rank=rank, world_size=2) as engine:
                engine.serve(f"{life} {rank}")
        for path in tmp_path.glob("rank-*"):  # The scripted steps would outlast the real time between the starts.
            path.write_text(path.read_text().replace('"boot":"', '"boot":null,"was":"'))
    assert {name: each["rank"] for name, each in by_id(tmp_path).items()} == {"second 0": 0, "second 1": 1}
    assert by_id(tmp_path, "--life", 1, "--rank", 1).keys() == {"first 1"}
    assert "--life N" in ledgerprobe("explain", tmp_path, "--request", "first 0", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("report", "--by", "request"), "has no requests, as none was served"),
        (("report", "--by", "request", "--layer", 0), "--layer: does not apply"),
        (("report", "--by", "request", "--format", "folded"), "does not show requests"),
        (("explain", "--request", "a", "--term", "norm"), "--term: does not apply"),
    ],
)
def test_a_question_that_has_no_answer_gets_one_line(tmp_path, arguments, cause):
    (line,) = ledgerprobe(arguments[0], record(tmp_path, [3]), *arguments[1:], status=2).stderr.splitlines()
    assert cause in line


def on_a_device(plan):
    """The host takes 1 ms for a step, and runs ahead. Each of `plan` is a step's phase, tokens and device time."""
    steps, free_ms = [], 0
    for phase, tokens, device_ms, *flags in plan:
        start_ms = max(free_ms - 5, len(steps))
        batch = Batch(phase, tokens, tokens, 1 if phase == "prefill" else 2, 100, 100)
        on_device = ("observed" in flags, device_ms * MS, (free_ms - start_ms) * MS)
        steps.append(HeldStep(start_ms * MS, MS, batch, "eager" not in flags, None, *on_device))
        free_ms += device_ms + 2
    return steps, (free_ms - 2) * MS


def test_on_a_gpu_the_devices_time_counts_and_the_hosts_is_only_its_idleness():
    decode = ("decode", 2, 10)
    steps, end_ns = on_a_device(
        [("prefill", 50, 20), *[decode] * 5, ("decode", 2, 34, "eager"), ("decode", 2, 16, "observed")]
    )
    request = Request(1, "a", 50, 0, 8, 0, 0, 20 * MS, end_ns, False, (PromptPiece(0, 50, 50),), ())
    account = Causes(Serving(steps, [request], True, WholeSteps(0, True)), []).account_of(request)
    times = {kind: part.time_ns / MS for kind, part in account.parts.items()}
    assert times == {"prefill": 20, "decode": 70, "eager": 24, "probe": 6, "host": 14}


def test_batches_that_were_scheduled_ahead_find_their_own_steps():
    steps, end_ns = on_a_device([("decode", 2, 10), ("decode", 2, 10), *[("prefill", 64, 30)] * 3, ("prefill", 9, 5)])
    # All four are scheduled before the first of them begins, and while a decode step has yet to.
    pieces = [PromptPiece(6 * MS + at, tokens, tokens) for at, tokens in enumerate([64, 64, 64, 9])]
    request = Request(1, "a", 201, 0, 1, 0, 6 * MS, end_ns, end_ns, False, tuple(pieces), ())
    assert list(map(Serving(steps, [request], True, WholeSteps(0, True)).step_of, pieces)) == [2, 3, 4, 5]
