"""What an adapter says of requests comes back from the run, once for each, and within the run's size."""

import errno
import time

import numpy
import pytest
from torch import nn

from ledgerprobe.adapter import Probe, RequestNotes
from ledgerprobe.probe import request_notes
from ledgerprobe.sources.ledgers import ledgers_of
from ledgerprobe.store import request_files
from ledgerprobe.store.reader import read_run


def requests_in(run, **options):
    return [ledger.requests for ledger in ledgers_of(read_run([run], **options)).ranks]


def run_prompt(probe, name, prompt, cached=0, **options):
    probe.begin_step("prefill", [prompt - cached], [cached])
    probe.note_prompt(name, prompt, cached, prompt - cached, **options)
    probe.end_step()


def test_a_request_keeps_its_lengths_and_the_order_of_its_events(tmp_path):
    with Probe(nn.Identity(), tmp_path) as probe:
        run_prompt(probe, 7, numpy.int64(40), 16, waited_ns=5000)
        probe.note_first_token(7)
        probe.note_preemption(7)
        run_prompt(probe, 7, 43, 32)
        probe.note_first_token(7)
        assert probe.note_finish(7, 9)
        assert not probe.note_finish(7, 9)
        probe.note_unserved("late", 12, 800)
        run_prompt(probe, "open", 5)
    ((first, *_),) = (requests,) = requests_in(tmp_path)
    by_id = {request.id: request for request in requests}
    assert (first.id, first.prompt_tokens, first.cached_tokens, first.output_tokens) == ("7", 40, 16, 9)
    assert first.admitted_ns - first.arrived_ns == 5000
    ((preempted_ns, resumed_ns),) = first.preemptions
    assert first.admitted_ns < first.first_token_ns < preempted_ns < resumed_ns < first.finished_ns
    steps = read_run([tmp_path]).ranks[0].history.steps
    assert first.pieces == ((steps[0].start_ns, 24, 24), (steps[1].start_ns, 11, 11))
    assert (by_id["late"].admitted_ns, by_id["late"].aborted, by_id["late"].latency_ns) == (None, True, 800)
    assert (by_id["open"].arrived_ns, by_id["open"].finished_ns, by_id["open"].output_tokens) == (None, None, None)


def test_an_engine_that_tells_of_no_request_has_none_and_not_an_empty_list(tmp_path):
    with Probe(nn.Identity(), tmp_path) as probe:
        probe.begin_startup()
        run_prompt(probe, "warm-up", 4)
        probe.end_startup()
        with probe.step([3]):
            pass
    assert requests_in(tmp_path) == [None]


def test_each_start_has_the_requests_of_its_own_scheduler(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGERPROBE_RUN", str(tmp_path))
    for name in ("before", "after"):
        with Probe(nn.Identity(), tmp_path) as probe:
            probe.take_requests_from("the same name")
            time.sleep(0.02)
            notes = RequestNotes.from_environment("the same name")
            notes.begin_batch(3)
            notes.note_prompt(name, 3, 0, 3)
            with probe.step([3]):
                pass
            notes.note_finish(name, 1)
            notes.close()
    assert [[request.id for request in requests_in(tmp_path, life=life)[0]] for life in (1, 2)] == [
        ["before"],
        ["after"],
    ]
    (step,), ((request,),) = read_run([tmp_path]).ranks[0].history.steps, requests_in(tmp_path)
    assert 20e6 < request.admitted_ns < step.start_ns + 1e5 < request.finished_ns + 2e5


def test_a_long_run_keeps_its_latest_its_slowest_and_what_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(request_files, "REQUEST_BYTES_PER_FILE", 100_000)
    monkeypatch.setattr(request_notes, "UNFINISHED_SECONDS", 0)
    with Probe(nn.Identity(), tmp_path) as probe:
        run_prompt(probe, "stuck", 8)
        for number in range(20_000):
            probe.note_prompt(number, 8, 0, 8, 10**12 if number == 3 else 0)
            probe.note_finish(number, 1)
            if number % 500 == 0:
                probe._notes.flush()
        probe._notes.flush(), probe._writer.flush()
        (requests,) = requests_in(tmp_path)  # as if the engine had been killed
    ids = [request.id for request in requests]
    assert len(ids) == len(set(ids)) == 20_001 - requests.kept.left_out < 5000
    assert {"3", "stuck", "19999"} <= set(ids)
    latest = [int(request.id) for request in requests.latest()]
    assert latest == list(range(latest[0], 20_000))
    assert sum(path.stat().st_size for path in tmp_path.glob("requests-*")) < 350_000


@pytest.mark.parametrize("bad", [(1.5, 4, 0, 4), ("a", 4, -1, 4), ("a", "four", 0, 4), ("a", 4, 0, 4, "soon")])
def test_a_bad_call_costs_only_itself(tmp_path, bad):
    with Probe(nn.Identity(), tmp_path) as probe:
        probe.note_prompt(*bad)
        run_prompt(probe, "good \udc80" + "x" * 1000, 4)
    (requests,) = requests_in(tmp_path)
    assert [request.id for request in requests] == ["good ?" + "x" * 194]
    assert "such calls are left out" in requests.kept.warnings[0]


def test_a_damaged_line_loses_only_its_own_requests(tmp_path):
    with Probe(nn.Identity(), tmp_path) as probe:
        for name in "abc":
            run_prompt(probe, name, 4)
            probe.note_finish(name, 1)
            probe._notes.flush()
    (path,) = tmp_path.glob("requests-*")
    path.write_text(path.read_text().replace('"b",4', '"b",-4').replace('"c",', '"c"'))
    (requests,) = requests_in(tmp_path)
    assert [request.id for request in requests] == ["a"]
    assert requests.kept.warnings == ["damaged records were skipped (2), so requests may be missing"]


def test_requests_that_cannot_be_written_are_said_to_be_missing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Probe(nn.Identity(), tmp_path) as probe:
        for name in "ab":
            run_prompt(probe, name, 4)
            probe.note_finish(name, 1)
            probe._notes.flush()
            monkeypatch.setattr(request_files, "write_all", full_disk)
        assert probe.active
    (requests,) = requests_in(tmp_path)
    assert [request.id for request in requests] == ["a"]
    assert requests.kept.warnings == ["the probe could write no more requests, so later ones are missing"]
