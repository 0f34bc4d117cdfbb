"""Reduces one window to its sums."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ledgerprobe.errors import InputError
from ledgerprobe.sources.timing.launch_events import Events, WindowTrace
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.program import Program
from ledgerprobe.store.records.timed_sums import (
    LaunchTime,
    Sighting,
    Sightings,
    TimedRuns,
    TimedSums,
    Unclaimed,
    joined,
)
from ledgerprobe.store.records.timing import TimedRun, Window
from ledgerprobe.store.records.totals import Tally, Totals, stored_tally


def sums_of(window: Window, log: RankLog) -> TimedSums:
    step = window.step
    nothing = TimedSums(step.start_ns, step.start_ns + step.wall_ns, 1, window.number)
    if window.trace is None:
        on_cpu = [[None if ns is None else LaunchTime(ns) for ns in run.readings] for run in window.runs]
        return _with_times(nothing, window, log, on_cpu, [])
    try:
        trace = WindowTrace(window.trace_in(log.directory), (mark for run in window.runs for mark in run.readings))
    except InputError as error:
        return replace(nothing, warnings=(f"a kernel-timing window cannot be read: {error}",))
    if not trace.has_work:
        why = "a kernel-timing window holds no kernel: is CUPTI missing, or held by another profiler?"
        return replace(nothing, warnings=(why,))

    times, sightings = [], []
    for run in window.runs:
        observation = log.observations[run.observation]
        program = log.programs[observation.program]
        found = trace.events_of(program, observation, run.readings)
        times.append([None if events is None else _time_of(events, window.has_times) for events in found])
        if run.is_exact and run.observation not in log.timed.sightings:
            sightings.append(_sightings(run.observation, program, found))
    unclaimed = list(_unclaimed(window, trace.unclaimed))
    return _with_times(replace(nothing, sightings=tuple(sightings)), window, log, times, unclaimed)


def _with_times(
    sums: TimedSums,
    window: Window,
    log: RankLog,
    times: Sequence[Sequence[LaunchTime | None]],
    unclaimed: Sequence[Unclaimed],
) -> TimedSums:
    if not window.is_whole:
        return sums
    steps = Totals()
    steps.add_steps([window.step])
    runs = tuple(_timed_runs(window, run, log, own) for run, own in zip(window.runs, times, strict=True))
    # Joining it with nothing else adds up the runs, and the unclaimed kernels, that came more than once.
    return joined([replace(sums, steps=steps.roll_up(), runs=runs, unclaimed=tuple(unclaimed))])


def _timed_runs(window: Window, run: TimedRun, log: RankLog, times: Sequence[LaunchTime | None]) -> TimedRuns:
    path, own = log.observations[run.observation].key, run.observation if run.is_exact else None
    columns = zip(*[(0, 0, 0, 1) if time is None else (*map(round, time), 0) for time in times], strict=True)
    tally = stored_tally(window.step.phase, path, own, Tally.of([window.step], [run.size or None]))
    return TimedRuns(tally, run.observation, *([column if any(column) else () for column in columns] or [()] * 4))


def _time_of(events: Events, has_times: bool) -> LaunchTime:
    if not has_times:
        return LaunchTime(0)
    kernels = [event for event in events if event.activity.kind == "kernel"]
    kernel_ns, waiting_ns = sum(event.duration_ns for event in kernels), sum(event.waiting_ns for event in kernels)
    copy_ns = sum(event.duration_ns - event.waiting_ns for event in events if event.activity.kind != "kernel")
    return LaunchTime(kernel_ns - waiting_ns, copy_ns, waiting_ns)


def _sightings(observation: int, program: Program, found: Sequence[Events | None]) -> Sightings:
    distinct: dict[Sighting, int] = {}
    of_launches: list[int | None] = []
    for launch, events in zip(program.launches, found, strict=True):
        if events is None or (launch.graph is not None and launch.kind != "graph"):
            of_launches.append(None)
            continue
        kernels = tuple(event.activity.name for event in events if event.activity.kind == "kernel")
        of_launches.append(distinct.setdefault(Sighting(kernels, len(events) - len(kernels)), len(distinct)))
    return Sightings(observation, tuple(distinct), tuple(of_launches))


def _unclaimed(window: Window, events: Events) -> Iterator[Unclaimed]:
    for event in events:
        is_kernel, time = event.activity.kind == "kernel", _time_of([event], window.has_times)
        counts = (int(is_kernel), int(not is_kernel))
        yield Unclaimed(window.step.phase, event.activity.name, *counts, round(time.kernel_ns), round(time.copy_ns))
