"""Each step's time on the device, against the durations that the emulated GPU was given."""

import json
import re
import time
from itertools import pairwise

import pytest
import torch

from ledgerprobe import Probe
from ledgerprobe.probe.cuda import step_timer
from ledgerprobe.store.reader import read_run
from tests.support.helpers import diff, ledgerprobe, report, select
from tests.support.scripted_times import as_if_real

MS = 10**6
KERNELS = 7  # whose durations go through one whole turn, of 35 units


class Engine:
    """It launches a graph in each step, and waits for the step `ahead` steps back, as a scheduler does."""

    def __init__(self, run, script, ahead=1):
        self.script, self.ahead, self.done = script, ahead, []
        self.model, self.x = torch.nn.Linear(1, 1), torch.ones(10**6)
        script(unit_ns=0)
        self.probe = Probe(self.model, run)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(KERNELS):
                self.x.sin_()
        self.graph = graph

    def step(self, device_ms, tokens=1, then_sleep_ms=0):
        self.script(unit_ns=device_ms * MS // 35)
        with self.probe.step([tokens], [0 if tokens > 1 else 9]):
            self.graph.replay()
        self.done.append(torch.cuda.current_stream().record_event())
        if len(self.done) > self.ahead:
            self.done.pop(0).synchronize()
        time.sleep(then_sleep_ms / 1000)


def decodes(run, script, device_ms, steps=20, **options):
    engine = Engine(run, script, **options)
    with engine.probe:
        for _ in range(steps):
            engine.step(device_ms, then_sleep_ms=0 if engine.ahead else 7)
    return as_if_real(run)


def steps_of(run):
    return report(run, "--by", "step")["steps"]


def test_a_long_prompts_time_is_in_its_own_step_though_the_host_waits_in_a_later_one(tmp_path, script):
    engine = Engine(tmp_path, script, ahead=3)
    with engine.probe:
        for number in range(12):
            engine.step(*((350, 4000) if number == 6 else (35,)))
    steps = steps_of(as_if_real(tmp_path))
    assert [step["device_ns"] for step in steps[4:10]] == pytest.approx(
        [35 * MS, 35 * MS, 350 * MS, *[35 * MS] * 3], rel=0.001
    )
    assert steps[7]["delay_ns"] > 300 * MS  # The device was still on the prompt.
    assert steps[6]["causes"][0]["kind"] == "prompt"
    slowest = ledgerprobe("report", tmp_path, "--by", "step").stdout.partition("the slowest steps")[2]
    assert re.search(r"(prefill|decode) +([\d.]+) ms", slowest).groups() == ("prefill", "350")
    assert {phase["step_ns"]["clock"] for phase in report(tmp_path)["phases"]} == {"device"}


def test_steps_follow_each_other_on_the_devices_clock(tmp_path, script):
    steps = steps_of(decodes(tmp_path, script, 35, ahead=3))[4:]
    starts = [step["start_ns"] + step["delay_ns"] for step in steps]
    assert [later - earlier for earlier, later in pairwise(starts)] == pytest.approx(
        [35 * MS] * (len(steps) - 1), abs=MS / 2
    )


def test_a_device_that_is_three_times_slower_fails_the_gate(tmp_path, script):
    quick, again, slow = (
        decodes(tmp_path / str(at), script, ms, steps=12, ahead=12) for at, ms in enumerate((14, 14, 42))
    )
    assert diff(quick, again, "--fail-on", "time=5")["ranks"][0]["decode_time"]["percent"] == pytest.approx(0, abs=0.1)
    change = diff(quick, slow, "--fail-on", "time=5", status=1)["ranks"][0]["decode_time"]
    assert (change["percent"], change["basis"]) == (pytest.approx(200, abs=0.1), "measured")


def test_top_and_the_budget_divide_by_the_devices_time(tmp_path, script):
    run = decodes(tmp_path, script, 14, ahead=20)
    rate = KERNELS * 2 * 4 * 10**6 / 0.014
    (line,) = [line for line in ledgerprobe("top", run, "--once").stdout.splitlines() if "GB/s" in line]
    # The first steps are observed, and the device waits for the host in them.
    assert float(line.partition(" GB/s")[0].split()[-1]) == pytest.approx(rate / 1e9, rel=0.15)
    budget = json.loads(ledgerprobe("budget", run, "--format", "json").stdout)
    assert budget["budget"]["achieved"]["tokens_per_second"] == pytest.approx(1 / 0.014, rel=0.01)


def test_the_devices_wait_for_the_host_and_the_host_time_that_it_hides(tmp_path, script):
    waiting, overlapped = (report(decodes(tmp_path / str(ahead), script, 14, ahead=ahead)) for ahead in (0, 20))
    times = waiting["launches"][0]["device_time"]
    assert times["idle_ns"] / times["gaps"] > 7 * MS
    assert times["hidden_ns"] < times["host_ns"]
    assert waiting["bounds"][0]["limit"] == "host"
    times = overlapped["launches"][0]["device_time"]
    assert (times["idle_ns"], times["hidden_ns"]) == (0, times["host_ns"])
    assert times["device_ns"] == pytest.approx(14 * MS * times["steps"], rel=0.001)


def test_events_go_on_the_stream_that_runs_the_model(tmp_path, script):
    engine, stream = Engine(tmp_path, script), torch.cuda.Stream()
    engine.probe.time_steps_on(stream)
    script(unit_ns=MS)
    with engine.probe:
        for _ in range(6):
            with engine.probe.step([1], [9]), torch.cuda.stream(stream):
                engine.graph.replay()
    assert steps_of(as_if_real(tmp_path))[-1]["device_ns"] == pytest.approx(35 * MS, rel=0.001)


def test_a_device_that_hangs_keeps_no_step_out_of_the_run_and_does_not_hold_up_the_exit(tmp_path, script, monkeypatch):
    monkeypatch.setattr(step_timer, "_WAIT_AT_CLOSE_SECONDS", 0.01)
    engine = Engine(tmp_path, script, ahead=9)
    with engine.probe:
        engine.step(7)
        time.sleep(0.05)
        engine.step(1400)
    assert not torch.cuda.current_stream().query()
    (phase,) = select(report(as_if_real(tmp_path))["phases"], phase="decode")
    assert (phase["steps"], phase["device_steps"]) == (2, 1)


def test_a_failed_device_costs_only_the_times(tmp_path, script, monkeypatch, capfd):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(step_timer, "between", fail)
    (phase,) = report(decodes(tmp_path, script, 1))["phases"]
    assert (phase["steps"], phase["device_time_ns"], capfd.readouterr().err) == (20, None, "")
    assert "the device's is unknown" in ledgerprobe("diff", tmp_path, tmp_path, "--fail-on", "time=5", status=1).stdout


def test_durations_that_a_test_gave_are_stored_but_never_shown(tmp_path, script):
    engine = Engine(tmp_path, script)
    with engine.probe:
        for _ in range(8):
            engine.step(1)
    assert all(step.device for step in read_run([tmp_path]).ranks[0].history.steps)
    document = report(tmp_path, "--by", "step")
    assert {each["device_ns"] for each in (*document["steps"], document["totals"])} == {None}
    assert document["phases"][0]["device_time_ns"] is None
    assert document["launches"][0]["device_time"] is None
