"""Rolling up old steps, and the observation limit."""

import random

import pytest
import torch
from torch import nn

from ledgerprobe import Probe
from ledgerprobe.probe import api, step_calls
from ledgerprobe.probe.steps import archive, observation_limit, paths, segment_runs
from ledgerprobe.store import step_files, writer
from ledgerprobe.store.reader import Run, read_run
from tests.support.helpers import ledgerprobe, report, total
from tests.support.plain_model import record

pytestmark = pytest.mark.slow


def serve(probe, steps, after_flush=lambda: None):
    choose = random.Random(1)
    for step in range(steps):
        batch = choose.randrange(1, 9)
        with probe.step([choose.randrange(1, 50) if step % 7 == 0 else 1] * batch, [choose.randrange(1, 99)] * batch):
            torch.ones(batch)
        if step % 50 == 0:
            probe._writer.flush()
            after_flush()


def ledger(run):
    document = report(run)
    times = dict.fromkeys(("wall_ns", "observed_ns", "device_time_ns", "step_ns"))  # These differ from run to run.
    return document["rows"], [phase | times for phase in document["phases"]]


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(step_files, "STEP_BYTES_PER_FILE", 10_000)
    monkeypatch.setattr(step_files, "_FIRST_SAMPLE_INTERVAL_NS", 1)
    monkeypatch.setattr(step_files, "_SAMPLES_KEPT", 20)


def test_totals_stay_exact_and_samples_stay_while_old_steps_go(tmp_path, request):
    with Probe(nn.Identity(), tmp_path / "whole") as probe:
        serve(probe, 3000)
    request.getfixturevalue("small_files")
    with Probe(nn.Identity(), tmp_path / "rolled") as probe:
        serve(probe, 3000)
    assert ledger(tmp_path / "rolled") == ledger(tmp_path / "whole")
    assert len(list((tmp_path / "rolled").glob("steps-*"))) == 2
    starts = [step.start_ns for _, step in Run([tmp_path / "rolled"]).new_steps()]
    assert starts == sorted(set(starts))
    assert len(starts) < 500
    assert starts[0] < starts[-1] / 4


@pytest.mark.parametrize("keeps_up", [True, False])
def test_a_follower_ends_with_the_same_totals(tmp_path, small_files, keeps_up):
    with Probe(nn.Identity(), tmp_path) as probe:
        follower, seen = Run([tmp_path]), []
        serve(probe, 2000, lambda: (keeps_up or not seen) and seen.extend(step for _, step in follower.new_steps()))
    seen += [step for _, step in follower.new_steps()]
    assert follower.ranks[0].runs == read_run([tmp_path]).ranks[0].runs
    assert len({step.start_ns for step in seen}) == len(seen)
    assert (len(seen) == 2000) == keeps_up


def test_a_later_file_makes_good_a_damaged_one(tmp_path, small_files):
    with Probe(nn.Identity(), tmp_path) as probe:
        serve(probe, 1000)
    intact = ledger(tmp_path)
    min(tmp_path.glob("steps-*"), key=lambda path: path.stat().st_mtime_ns).write_bytes(b"\0" * 100 + b"\n")
    assert ledger(tmp_path) == intact


def test_rechecks_that_find_nothing_new_stop_growing_the_run(tmp_path):
    sizes = [
        len(read_run([record(tmp_path / str(n), range(2, n), recheck_seconds=0)]).ranks[0].observations)
        for n in (15, 30)
    ]
    assert sizes[0] == sizes[1] < 10
    audit = record(tmp_path / "audit", range(2, 30), observe="every-step")
    assert report(tmp_path / "30")["rows"] == report(audit)["rows"]


def always_new(run, steps):
    with Probe(nn.Identity(), run) as probe:
        for step in range(steps):
            with probe.step([2], variant=step):
                torch.ones(2)
            probe._writer.flush()
    return report(run)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(observation_limit, "ALLOWANCE_NS", 1), (paths, "_MOST_PATHS", 5), (archive, "MOST_BYTES", 1500)],
)
def test_what_a_limit_leaves_unobserved_is_counted_and_estimated(tmp_path, monkeypatch, module, limit, value):
    assert always_new(tmp_path / "free", 60)["totals"]["basis"]["kernels"] == "operators"
    monkeypatch.setattr(module, limit, value)
    monkeypatch.setenv("LEDGERPROBE_MAX_OVERHEAD", "1e-9")
    document = always_new(tmp_path / "limited", 60)
    observed = total(document["phases"], "observed_steps")
    assert 0 < observed < 10
    assert document["ranks"][0]["overhead"]["skipped_observations"] == 60 - observed
    assert (document["totals"]["kernels"], document["totals"]["basis"]["kernels"]) == (60, "estimated")
    assert document["totals"]["estimated_share"]["kernels"] == pytest.approx((60 - observed) / 60)
    assert f"{(60 - observed) / 60:.1%} of launches" in ledgerprobe("report", tmp_path / "limited").stdout
    assert any("unobserved" in warning for warning in document["warnings"])


@pytest.mark.parametrize(("given", "per_cent"), [("", 0.5), ("5%", 5)])
def test_observing_settles_at_its_share_of_the_time_spent_serving(tmp_path, monkeypatch, given, per_cent):
    """Every step takes a new path, and 10 ms that count as observing whenever it is observed."""
    clock = [0]
    for module in (api, step_calls, segment_runs):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: clock[0])
    monkeypatch.setattr(segment_runs, "thread_time_ns", lambda: clock[0])
    monkeypatch.setattr(observation_limit, "ALLOWANCE_NS", 20_000_000)
    monkeypatch.setenv("LEDGERPROBE_MAX_OVERHEAD", given)
    with Probe(nn.Identity(), tmp_path) as probe:
        for step in range(6000):
            probe.begin_step("decode", (), [9])
            probe.segment("forward", None)
            clock[0] += 10_000_000
            probe.end_step()
            if step % 10 == 0:
                probe._writer.flush()
    overhead = read_run([tmp_path]).ranks[0].overhead
    assert 100 * overhead.observing_ns / clock[0] == pytest.approx(per_cent, rel=0.1)


def test_steps_that_a_hung_disk_cannot_take_are_dropped_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_STEPS_QUEUED", 100)
    with Probe(nn.Identity(), tmp_path) as probe, probe._writer._lock:
        for _ in range(130):
            with probe.step([1], [9]):
                torch.ones(1)
    document = report(tmp_path)
    assert document["phases"][0]["steps"] == 100
    assert any(warning.startswith("rank 0: 30 steps are missing") for warning in document["warnings"])
