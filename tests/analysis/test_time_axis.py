"""Windows, percentiles and the slowest steps, on runs whose clock is made up."""

import csv
import io
import json
import math
import random
import shutil
from datetime import datetime, timedelta, timezone
from unittest.mock import patch

import pytest
import torch
from torch import nn

from ledgerprobe import Probe
from ledgerprobe.probe import api, step_calls
from ledgerprobe.store import intervals, step_files
from ledgerprobe.store.windows import seconds
from tests.support.helpers import ROOT, diff, ledgerprobe, report, select, total
from tests.support.made_up_engines import write_engine
from tests.support.made_up_traces import eager_trace
from tests.support.scripted_requests import scripted_engine

STEPS, EVERY_NS, LONG_PROMPT_AT = 6000, 100_000_000, 777  # ten minutes
SUMS = ("steps", "tokens", "requests", "context_tokens", "wall_ns")
FIGURES = ("kernels", "weight_bytes", "activation_bytes", "flops")


def serve(run):
    """Two requests decode for five minutes and eight after that. Returns each step's phase and time."""
    clock, choose, model, served = [0], random.Random(0), nn.Linear(4, 4), []
    with (
        patch.object(api, "perf_counter_ns", lambda: clock[0]),
        patch.object(step_calls, "perf_counter_ns", lambda: clock[0]),
        Probe(model, run) as probe,
        torch.inference_mode(),
    ):
        for step in range(STEPS):
            requests, prompt = 2 if step < STEPS / 2 else 8, [3000] * (step == LONG_PROMPT_AT)
            phase = "mixed" if prompt else "decode"
            clock[0] = step * EVERY_NS
            probe.begin_step(phase, prompt, [0] * len(prompt) + [100] * (requests - len(prompt)))
            probe.segment("forward")
            model(torch.ones(sum(prompt) + requests - len(prompt), 4))
            clock[0] += (wall_ns := 90_000_000 if prompt else 4_000_000 + choose.randrange(requests * 100_000))
            probe.end_step()
            served.append((phase, wall_ns))
            if step % 20 == 0:
                probe._writer.flush()
    return served


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return (run := tmp_path_factory.mktemp("whole")), serve(run)


@pytest.fixture(scope="module")
def rolled(tmp_path_factory):
    """The same steps, of which the run has room for few."""
    with patch.object(step_files, "STEP_BYTES_PER_FILE", 10_000), patch.object(intervals, "MOST_INTERVALS", 12):
        return (run := tmp_path_factory.mktemp("rolled")), serve(run)


@pytest.fixture(params=["whole", "rolled"])
def either(request):
    return request.getfixturevalue(request.param)


def sums(*documents):
    phases = [phase for document in documents for phase in document["phases"]]
    return [total(phases, name) for name in SUMS] + [total([d["totals"] for d in documents], c) for c in FIGURES]


def test_windows_add_up_to_the_whole(either):
    run, _ = either
    edges = [["--until", "130s"], ["--since", "130s", "--until", "-20s"], ["--since", "-20s"]]
    windows = [report(run, *options) for options in edges]
    assert sums(*windows) == sums(report(run))
    assert total(windows[2]["phases"], "steps") == 200


def test_a_window_takes_the_steps_that_start_in_it_however_its_edges_are_written(whole):
    run, _ = whole
    started = datetime.fromtimestamp(report(run)["time"]["started_ns"] / 1e9, timezone(timedelta(hours=2)))
    dated = started + timedelta(seconds=89.95)
    for since in ("90s", "1.5m", "1m30s", " 90 S", dated.isoformat(), f"{dated.astimezone(timezone.utc):%F %T.%f}Z"):
        assert report(run, "--since", since, "--until", "2min")["phases"][0]["steps"] == 300


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--since", "90"], "is not a time"),
        (["--since", "2026-13-01"], "is not a time"),
        (["--since", "5m", "--until", "1m"], "ends before it begins"),
        (["--since", "2h"], "its steps ran from 0s to 599.9"),
        (["--since", "5m", "--phase", "mixed"], "has no phase mixed in that window"),
        (["--by", "step", "--layer", "0"], "whole steps"),
    ],
)
def test_a_bad_window_gets_one_line(whole, options, cause):
    message = ledgerprobe("report", whole[0], *options, status=2).stderr
    assert cause in message and message.count("\n") == 1


def test_an_edge_inside_an_old_interval_is_named(rolled):
    run, _ = rolled
    (stored,) = run.glob("intervals-*")
    assert len(stored.read_text().splitlines()) == 12
    document = report(run, "--until", "5m")
    (warning,) = (warning for warning in document["warnings"] if "kept only as totals" in warning)
    first, last = (float(word.rstrip("s")) for word in warning.split() if word[0].isdigit() and word.endswith("s"))
    assert total(document["phases"], "steps") == math.ceil(10 * (last if "takes all" in warning else first))
    assert last - first < 150


@pytest.mark.parametrize("since", range(3, 500, 31))
def test_a_window_among_old_totals_is_headed_with_the_time_that_it_counts(rolled, since):
    options = ("--since", f"{since}s", "--until", f"{since + 10}s")
    document = report(rolled[0], *options)
    since_ns, until_ns = document["time"]["since_ns"], document["time"]["until_ns"]
    assert since_ns < (since + 10) * 10**9 and until_ns > since * 10**9
    assert total(document["phases"], "steps") == pytest.approx((until_ns - since_ns) / EVERY_NS, abs=1)
    assert f"from {seconds(since_ns)} to {seconds(until_ns)} of" in ledgerprobe("report", rolled[0], *options).stdout


def test_percentiles_are_exact_until_steps_are_rolled_up_and_then_within_a_hundredth(either, whole):
    times = sorted(wall_ns for phase, wall_ns in either[1] if phase == "decode")
    (decode,) = select(report(either[0])["phases"], phase="decode")
    spread = decode["step_ns"]
    assert (spread["max"], spread["steps"]) == (times[-1], len(times))
    for name in ("p50", "p90", "p99"):
        exact = times[math.ceil(len(times) * int(name[1:]) / 100) - 1]
        assert spread[name] == pytest.approx(exact, rel=0 if either is whole else 0.008)


def test_one_command_names_the_slowest_step_and_its_cause(either):
    lines = ledgerprobe("report", either[0], "--by", "step").stdout.splitlines()
    first = next(line for line in lines if line[:1].isdigit())
    assert first.split()[:4] == ["77.7s", "mixed", "90", "ms"]
    assert "a long prompt in the batch (3,001 tokens, usually 5)" in first


def test_every_held_step_is_in_the_json_and_the_csv(whole):
    run, served = whole
    document = report(run, "--by", "step", "--until", "100s")
    steps = document["steps"]
    assert [(step["phase"], step["wall_ns"]) for step in steps] == served[:1000]
    assert total(steps, "kernels") == document["totals"]["kernels"]
    assert [step["start_ns"] for step in steps if step["causes"]] == [LONG_PROMPT_AT * EVERY_NS]
    text = ledgerprobe("report", run, "--by", "step", "--until", "100s", "--format", "csv").stdout
    assert [int(row["wall_ns"]) for row in csv.DictReader(io.StringIO(text))] == [step["wall_ns"] for step in steps]


def test_a_compile_is_the_cause_of_the_step_that_met_it(tmp_path):
    model = nn.Identity()
    with Probe(model, tmp_path) as probe:
        for step in range(9):
            with probe.step([1], [5]):
                (torch.compile(lambda x: x.sin(), backend="eager") if step == 6 else model)(torch.ones(2))
    steps = report(tmp_path, "--by", "step")["steps"]
    assert [at for at, step in enumerate(steps) if any(c["kind"] == "compile" for c in step["causes"])] == [6]


def test_a_short_compile_is_not_the_cause_of_a_long_stall(tmp_path):
    with scripted_engine(tmp_path) as engine:
        engine.step(prompts=[("a", 20, 20)])
        engine.decode(5, "a")
        engine.step(["a"], compile_ms=2, stall_ms=7800)
        engine.step(["a"], compile_ms=500, stall_ms=500)
    steps = report(tmp_path, "--by", "step")["steps"]
    assert [at for at, step in enumerate(steps) if any(c["kind"] == "compile" for c in step["causes"])] == [7]


def test_a_diff_of_two_windows_shows_what_changed(either):
    run, windows = either[0], ["--window", "2m..4m", "--window", "-1m.."]
    document = diff(run, run, *windows)
    (decode,) = select(document["ranks"][0]["served"], phase="decode")
    assert [decode[side]["requests"] / decode[side]["steps"] for side in "ab"] == [2, 8]
    assert document["same_kernels"]
    for format_ in ("table", "markdown", "html"):
        assert "+300.0%" in ledgerprobe("diff", run, run, *windows, "--format", format_).stdout
    assert "is not a window" in ledgerprobe("diff", run, run, "--window", "5m", status=2).stderr


@pytest.mark.parametrize("damage", ["deleted", "cut", "noise"])
def test_without_its_intervals_a_run_keeps_its_totals(rolled, tmp_path, damage):
    run = shutil.copytree(rolled[0], tmp_path / "run")
    (stored,) = run.glob("intervals-*")
    stored.write_bytes(stored.read_bytes()[:3000] if damage == "cut" else b"\0\n")
    if damage == "deleted":
        stored.unlink()
    assert sums(report(run, "--until", "-5s"), report(run, "--since", "-5s")) == sums(report(rolled[0]))


def test_a_long_run_of_the_first_release_gives_what_it_holds(rolled, tmp_path):
    run = shutil.copytree(rolled[0], tmp_path / "run", ignore=shutil.ignore_patterns("intervals-*"))
    for path in run.glob("steps-*"):
        first, rest = path.read_text().split("\n", 1)
        kept = {
            name: json.loads(first)["rollup"][name] for name in ("tallies", "observed_steps", "latest_ns", "samples")
        }
        path.write_text(f"{json.dumps({'rollup': kept})}\n{rest}")
    document = report(run, "--by", "step")
    assert sums(document) == sums(report(rolled[0]))
    assert 0 < select(document["phases"], phase="decode")[0]["step_ns"]["steps"] < 500
    assert any("percentiles are of the last" in warning for warning in document["warnings"])
    assert document["steps"][0]["start_ns"] == 0


@pytest.mark.parametrize(("name", "rolled_up"), [("vllm", 0), ("graphs", 3), ("recording", 0)])
def test_released_runs_have_steps_and_windows(name, rolled_up):
    run = ROOT / "tests/store/format-1" / name
    document = report(run, "--by", "step")
    assert len(document["steps"]) == sum(phase["steps"] or 0 for phase in document["phases"]) - rolled_up > 1
    edge = f"{document['steps'][1]['start_ns'] / 1e9:.9f}s"
    kernels = [report(run, option, edge)["totals"]["kernels"] for option in ("--until", "--since")]
    assert sum(kernels) == document["totals"]["kernels"]


def test_a_recording_has_no_dates_and_a_plan_no_steps(tmp_path):
    trace, plan = eager_trace().write(tmp_path / "trace.json"), write_engine(tmp_path / "engine")
    assert report(trace, "--by", "step")["steps"][0]["start_ns"] == 0
    assert "no dates" in ledgerprobe("report", trace, "--since", "2026-01-01T00:00Z", status=2).stderr
    for options in (["--since", "1s"], ["--by", "step"]):
        assert "no steps in time" in ledgerprobe("report", plan, *options, status=2).stderr
