"""The sums of `--kernel-timing`'s windows, on a CPU, where a window needs no trace."""

import json
import shutil
from dataclasses import replace

import pytest

from ledgerprobe.probe.cuda import kernel_timing
from ledgerprobe.sources.timing import summing
from ledgerprobe.sources.timing.windows import read_windows
from ledgerprobe.store import writer
from ledgerprobe.store.reader import Run
from ledgerprobe.store.records.timed_sums import TimedSums, joined
from ledgerprobe.store.sums_file import SumsFile
from tests.support.helpers import report, total
from tests.support.plain_model import record

BATCHES = [2] * 30 + [5] * 30


@pytest.fixture(scope="module")
def unsummed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_timing, "_FIRST_INTERVAL_NS", 0)
        patch.setattr(writer, "WINDOWS_KEPT", None)
        return record(tmp_path_factory.mktemp("timed"), [], decode_batches=BATCHES, kernel_timing=True)


@pytest.fixture
def run(unsummed, tmp_path):
    return shutil.copytree(unsummed, tmp_path / "run")


def windows_of(run):
    return sorted((json.loads(path.read_text()) for path in run.glob("window-*")), key=lambda each: each["number"])


def time_in(windows):
    return sum(ns for window in windows for *_, readings in window["runs"] for ns in readings)


def test_summing_removes_the_windows_and_changes_no_figure(run):
    windows, before = windows_of(run), [report(run), report(run, "--timed")]
    summing.WindowSumming(run).sum_all()
    assert not windows_of(run)
    assert [report(run), report(run, "--timed")] == before
    assert before[1]["totals"]["device_ns"] == time_in(windows)
    assert before[1]["ranks"][0]["timed_steps"] == len(windows) == len(BATCHES) - 1


def test_a_window_of_the_run_has_its_own_timed_steps(run):
    windows = windows_of(run)
    summing.WindowSumming(run).sum_all()
    edge = f"{(windows[40]['step'][0] - 10_000) / 1e9:.6f}s"
    earlier, later = (report(run, "--timed", option, edge) for option in ("--until", "--since"))
    assert (earlier["totals"]["device_ns"], later["totals"]["device_ns"]) == (
        time_in(windows[:40]),
        time_in(windows[40:]),
    )
    assert report(run, "--since", edge)["totals"]["basis"]["device_ns"] == "measured"


def test_old_windows_are_joined_to_stay_within_the_cap_and_none_is_lost(run, monkeypatch):
    before, windows = report(run, "--timed"), windows_of(run)
    monkeypatch.setattr(summing, "MOST_BYTES", 30_000)
    summing.WindowSumming(run).sum_all()
    (sums,) = run.glob("timed-*")
    assert sums.stat().st_size <= 30_000
    assert 1 < len(sums.read_text().splitlines()) < len(windows) / 2
    after = report(run, "--timed")
    assert (after["rows"], after["ranks"][0]["timed_steps"]) == (before["rows"], len(windows))


def test_recent_spans_stay_shorter_than_old_ones(tmp_path):
    file, minute_ns = SumsFile(tmp_path / "sums", TimedSums), 60 * 10**9
    for at in range(7 * 1440):
        file.append([TimedSums(at * minute_ns, at * minute_ns + 1, 1, at + 1)], joined, 50_000)
    spans, _ = file.read_on()
    assert sum(span.windows for span in spans) == 7 * 1440
    assert all(span.windows == 1 for span in spans[-10:])
    assert all(span.latest_ns - span.first_ns < (spans[-1].latest_ns - span.first_ns) / 8 + 2 for span in spans[:-1])


def test_a_follower_counts_each_window_once_whoever_sums_it(run, monkeypatch):
    windows, follower = windows_of(run), Run([run])
    (stream,) = run.glob("rank-*")
    stream.write_text(stream.read_text().replace('{"closed":true}\n', ""))
    list(follower.new_steps())  # It has listed the windows, which are then summed, and the sums joined.
    monkeypatch.setattr(summing, "MOST_BYTES", 30_000)
    summing.WindowSumming(run).sum_all()
    for _ in range(2):
        read_windows(follower)
        timed = follower.ranks[0].timed
        assert sum(sum(runs.kernel_ns) for runs in timed.totals.runs) == time_in(windows)
        list(follower.new_steps())


def test_a_window_that_was_summed_but_not_removed_counts_once(run, unsummed):
    summing.WindowSumming(run).sum_all()
    shutil.copytree(unsummed, run, dirs_exist_ok=True)
    assert report(run, "--timed")["totals"]["device_ns"] == time_in(windows_of(run))
    summing.WindowSumming(run).sum_all()
    assert not windows_of(run)
    assert report(run, "--timed")["totals"]["device_ns"] == time_in(windows_of(unsummed))


def test_windows_that_nothing_summed_are_said_to_be_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_timing, "_FIRST_INTERVAL_NS", 0)
    document = report(record(tmp_path, [], decode_batches=[2] * 30, kernel_timing=True))
    assert any("13 timed steps were not kept" in warning for warning in document["warnings"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda span: replace(span, steps=None),
        lambda span: replace(span, runs=(span.runs[0]._replace(kernel_ns=(1,)),)),
        lambda span: replace(span, runs=(span.runs[0]._replace(observation=10**6),)),
        lambda span: "text",
    ],
)
def test_a_damaged_span_costs_only_itself(run, damage):
    windows = windows_of(run)
    summing.WindowSumming(run).sum_all()
    file = SumsFile(next(run.glob("timed-*")), TimedSums)
    spans, _ = file.read_on()
    file.path.unlink()
    file.append([damage(spans[0]), *spans[1:]], joined, summing.MOST_BYTES)
    document = report(run, "--timed")
    assert total(document["rows"], "device_ns") == time_in(windows[1:])
    assert [warning for warning in document["warnings"] if "timed" in warning] == [
        "rank 0: damaged sums of timed steps were skipped (1)"
    ]


def test_a_damaged_window_costs_only_itself(run):
    windows = windows_of(run)
    next(run.glob("window-*-7.json")).write_text('{"number": 7, "st')
    assert report(run, "--timed")["totals"]["device_ns"] == time_in(windows[:6] + windows[7:])
    summing.WindowSumming(run).sum_all()
    assert report(run, "--timed")["totals"]["device_ns"] == time_in(windows[:6] + windows[7:])
