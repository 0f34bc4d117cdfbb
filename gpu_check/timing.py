"""Checks `--kernel-timing` and the step timer against torch.profiler, and gives their costs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ledgerprobe.doctor.accuracy import TAKES_NO_TIME, imported, recorded
from ledgerprobe.doctor.trials import Check, check
from ledgerprobe.ledger.entries import launches_of
from ledgerprobe.ledger.figures import total
from ledgerprobe.render.text import duration
from ledgerprobe.sources.live.warnings import timing_warnings
from ledgerprobe.sources.timing.windows import read_windows
from ledgerprobe.store.reader import read_run

_KERNEL_TOLERANCE = 0.25  # These are two different steps, of kernels that take microseconds.
_STEP_TOLERANCE = 0.05
_TIMES = ("step timer: cost", "step timer: time", "windows: cost", "windows: afterwards")


def check_join(mode: str, directory: Path) -> Check:
    """`directory` has what doctor recorded in that mode."""
    name, run = f"{mode}: join", read_run([directory / "timed"])
    read_windows(run)
    if faults := list(timing_warnings(run.ranks[0])):
        return Check(name, "failed", "; ".join(faults))
    [ledger] = recorded(directory / "timed", only_timed=True).ranks
    steps = sum(sums.steps or 0 for sums in ledger.phases.values())
    if not steps:
        return Check(name, "failed", "no step was timed")
    joined = f"each of {launches_of(ledger.entries) // steps} kernels has its launch"
    if ledger.worker.emulated:
        return Check(name, "ok", joined)
    ours = (total(ledger.entries).get("device_ns") or 0) / steps
    theirs = imported(directory / "profile.json").get("device_ns")
    detail = f"{joined}; they take {duration(ours)}, and {duration(theirs)} by torch.profiler"
    return check(name, is_near(ours, theirs, _KERNEL_TOLERANCE), detail, {"timed_ns": ours, "profiled_ns": theirs})


def check_times(result: dict[str, Any], directory: Path) -> Iterator[Check]:
    """`result` and `directory` are the task's."""
    [windows] = recorded(directory / "windows").ranks
    if windows.worker.emulated:
        yield from (Check(name, "skipped", f"its code ran, but {TAKES_NO_TIME}") for name in _TIMES)
        return
    timer = result["timer"]
    costs = f"{duration(timer['recording_ns'])} a step in the engine, and {duration(timer['reading_ns'])} in the writer"
    yield Check(_TIMES[0], "measured", costs, timer)
    yield _check_step_time(directory, result["profiled_steps"])

    log = read_run([directory / "windows"]).ranks[0]
    count = max(log.timed.waiting, default=0)
    if not (count and windows.overhead):
        yield Check(_TIMES[2], "failed", "no window was opened")
        return
    figures = result["with_windows"] | {"windows": count, "all_ns": windows.overhead.kernel_timing_ns}
    detail = (
        f"{count} took {duration(figures['all_ns'])} in all; the slowest step, which starts CUPTI, took "
        f"{duration(figures['slowest_ns'])}, and the usual one {duration(figures['median_ns'])}"
    )
    yield Check(_TIMES[2], "measured", detail, figures)
    before, after = result["before_ns"], result["after_ns"]
    changes = [f"{mode} {duration(before[mode])}, then {after[mode] / before[mode] - 1:+.1%}" for mode in before]
    detail = f"a step with no probe, before any window and after the last: {'; '.join(changes)}"
    is_as_fast = after["graphed"] <= before["graphed"] * (1 + _STEP_TOLERANCE)  # An eager step's time is too noisy.
    yield check(_TIMES[3], is_as_fast, detail, {"before_ns": before, "after_ns": after})


def _check_step_time(directory: Path, profiled_steps: int) -> Check:
    history = read_run([directory / "steps"]).ranks[0].history
    steps = history.steps[-profiled_steps:] if history else []
    times = sorted(step.device.ns for step in steps if step.device)
    if len(times) < profiled_steps:
        return Check(_TIMES[1], "failed", f"only {len(times)} of {profiled_steps} steps have a time on the device")
    # The device waits for the first step's launch, which the median leaves out.
    ours, profiled = times[len(times) // 2], imported(directory / "profile.json")
    theirs = ((profiled.get("device_ns") or 0) + (profiled.get("copy_ns") or 0)) / profiled_steps
    detail = f"{duration(ours)} a step by its events, and {duration(theirs)} by torch.profiler"
    return check(_TIMES[1], is_near(ours, theirs, _STEP_TOLERANCE), detail, {"steps_ns": times, "profiled_ns": theirs})


def is_near(ours: float, theirs: float | None, tolerance: float) -> bool:
    return bool(theirs and abs(ours / theirs - 1) <= tolerance)
