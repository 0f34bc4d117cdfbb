"""What is known of a live rank's steps on the device. The host's time in a step says nothing of a GPU's."""

from collections import Counter
from typing import Literal

from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import DeviceSpan, Phase, Step
from ledgerprobe.store.records.timing import StepTimes


def clock_of(log: RankLog) -> Literal["host", "device"]:
    return "device" if any(log.device_step_ns.values()) and not log.worker.emulated else "host"


def span_on_device(log: RankLog, step: Step) -> DeviceSpan | None:
    if log.worker.device == "cpu":
        return DeviceSpan(step.wall_ns, None, 0)
    return None if log.worker.emulated else step.device


def unobserved_times(log: RankLog, phase: Phase) -> StepTimes | None:
    """Earlier releases timed only a sample of these."""
    if log.worker.emulated:
        return None
    sampled = (times for times in log.step_times if times.phase == phase and times.steps > 0)
    return log.device_times.get(phase) or next(sampled, None)


def device_sums(log: RankLog, phase: Phase) -> tuple[int, int] | tuple[None, None]:
    """How many steps' time on the device is known, and its sum."""
    if log.worker.device == "cpu":
        return log.phases[phase].count, log.phases[phase].wall_ns
    parts = [each for each in (unobserved_times(log, phase), log.observed_device_times.get(phase)) if each]
    if log.worker.emulated or not parts:
        return None, None
    return sum(each.steps for each in parts), sum(each.device_ns for each in parts)


def spread_of(log: RankLog, phase: Phase) -> tuple[Counter[int], int | None]:
    """By the rank's clock: how many steps took each time, and the longest, which unlike old times is not rounded."""
    slowest = log.slowest.get(phase, ())
    if clock_of(log) == "device":
        times, exact = log.device_step_ns[phase], [step.device.ns for step in slowest if step.device]
    else:
        times, exact = log.step_ns[phase], [step.wall_ns for step in slowest]
    return times, max(exact or times, default=None)
