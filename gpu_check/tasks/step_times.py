"""Times the step timer and kernel timing themselves. torch.profiler comes last, as it leaves CUPTI attached."""

import statistics
from pathlib import Path
from time import monotonic, perf_counter_ns
from typing import Any

import torch

from ledgerprobe import Probe
from ledgerprobe.probe import settings
from ledgerprobe.probe.cuda.step_timer import StepTimer
from ledgerprobe.probe.selfcheck.runs import WARM_UP_STEPS, StepFunction, Trial
from ledgerprobe.store.records.step import Step

# The emulated GPU only shows that this code runs.
_STEPS, _SECONDS, _WIDTH = (3, 0, 64) if settings.is_emulated() else (300, 3, 8192)
_PROFILED_STEPS = 30


def measure(directory: Path) -> dict[str, Any]:
    trials = {mode: Trial(mode) for mode in ("eager", "graphed")}
    result = {"timer": _timer_cost()}
    # Both graphs are captured before CUPTI first comes, as an engine's are.
    bare = {mode: trial.prepare() for mode, trial in trials.items()}
    with Probe(trials["graphed"].model, directory / "windows", engine="gpu-check", kernel_timing=True) as probe:
        step = trials["graphed"].prepare()
        result["before_ns"] = {mode: _median_ns(trials[mode], bare[mode]) for mode in trials}
        times: list[int] = []
        ends = monotonic() + _SECONDS
        while len(times) < _STEPS or monotonic() < ends:
            times.append(trials["graphed"].time(step, probe))
    result["with_windows"] = {"slowest_ns": max(times), "median_ns": statistics.median(times)}
    result["after_ns"] = {mode: _median_ns(trials[mode], bare[mode]) for mode in trials}
    _profile_timed_steps(directory)
    return result | {"profiled_steps": _PROFILED_STEPS}


def _median_ns(trial: Trial, step: StepFunction) -> float:
    return statistics.median(trial.time(step) for _ in range(_STEPS))


def _timer_cost() -> dict[str, float]:
    """For each step, on the engine's thread and on the writer's. Only the first round has to make its events."""
    timer = StepTimer(torch.device("cuda"), perf_counter_ns(), lambda: False)
    recording, reading = [], []
    for first in range(0, 5 * _STEPS, _STEPS):
        steps = [Step(number, 1, "decode", 1, 1, 1, (), ()) for number in range(first, first + _STEPS)]
        started_ns = perf_counter_ns()
        for step in steps:
            timer.begin_step()
            timer.end_step(step.start_ns)
        recording.append((perf_counter_ns() - started_ns) / _STEPS)
        torch.cuda.synchronize()
        started_ns = perf_counter_ns()
        finished = timer.finished(steps, is_last=True)
        reading.append((perf_counter_ns() - started_ns) / _STEPS)
        if not all(step.device for step in finished):
            raise RuntimeError("the step timer left steps without a time")
    return {"recording_ns": statistics.median(recording), "reading_ns": statistics.median(reading)}


def _profile_timed_steps(directory: Path) -> None:
    """The host runs ahead of these steps, so each one's time on the device is that of its kernels."""
    model = torch.nn.Linear(_WIDTH, _WIDTH, bias=False, device="cuda", dtype=torch.float16)
    rows = torch.randn(_WIDTH, _WIDTH, device="cuda", dtype=torch.float16)
    with Probe(model, directory / "steps", engine="gpu-check") as probe:

        def serve(steps: int) -> None:
            for _ in range(steps):
                with probe.step([_WIDTH]):
                    model(rows)
            torch.cuda.synchronize()

        serve(WARM_UP_STEPS)
        with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
            serve(_PROFILED_STEPS)
    profile.export_chrome_trace(str(directory / "profile.json"))
