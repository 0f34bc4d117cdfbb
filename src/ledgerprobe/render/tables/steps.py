"""The spread of step times, and the slowest steps."""

from collections.abc import Iterator
from datetime import datetime, timezone

from ledgerprobe.analysis.results.ranks import Worker
from ledgerprobe.analysis.results.steps import Clock, RankStepsResult, StepsResult, TimeAxis
from ledgerprobe.render.tables.blocks import Column, Lines, Section, Table
from ledgerprobe.render.tables.phases import describe_slowing
from ledgerprobe.render.tables.ranks import warning_lines
from ledgerprobe.render.text import UNKNOWN, count, duration, ratio
from ledgerprobe.store.windows import seconds


def steps_sections(result: StepsResult) -> Iterator[Section]:
    for rank in result.ranks:
        title = f"rank {rank.worker.rank}: step times, {clock_words(rank.worker, rank.clock)}"
        if not rank.slowest:
            yield Section(title, [Lines(["No step's time is known."])], is_main=True)
            continue
        spreads = Table.of(["phase"], ["steps", "p50", "p90", "p99", "max"])
        notes = []
        for phase in rank.phases:
            spread, slowing = phase.step_ns, describe_slowing(phase)
            if spread:
                times = [spread.p50, spread.p90, spread.p99, spread.max]
                spreads.add(phase.phase, count(spread.steps), *map(duration, times))
            if slowing:
                notes.append(f"{phase.phase}: {slowing}")
        yield Section(title, [spreads, Lines(notes, "quiet")], is_main=True)
        key = (
            f"A reason is given for a step of {rank.slow_ratio} times the median, {duration(rank.median_ns)}, or more."
        )
        yield Section("the slowest steps", [slowest_table(rank), Lines([key], "quiet")])
    yield Section(None, [Lines(time_notes(result.time), "quiet"), warning_lines(result.warnings)])


def slowest_table(rank: RankStepsResult) -> Table:
    has_both = rank.clock == "device" and rank.worker.source is None
    times = ["GPU time", "on host"] if has_both else ["time"]
    table = Table.of(["at", "phase"], [*times, "tokens", "requests", "context", "launches"])
    table.columns.append(Column("why", is_figure=False))
    for step in rank.slowest:
        sizes = [step.tokens, step.requests, ratio(step.context_tokens or None, step.requests), step.kernels]
        _, time_ns = step.extent(rank.clock)
        is_slow = time_ns and rank.median_ns and time_ns >= rank.slow_ratio * rank.median_ns
        why = "; ".join(cause.detail for cause in step.causes) or ("not known" if is_slow else UNKNOWN)
        lengths = map(duration, [time_ns, step.wall_ns] if has_both else [time_ns])
        table.add(seconds(step.start_ns), step.phase, *lengths, *map(count, sizes), why)
    return table


def clock_words(worker: Worker, clock: Clock) -> str:
    if worker.emulated:
        return "measured on the host, beside an emulated GPU that takes no time"
    if clock == "host" and worker.device != "cpu":
        return "measured on the host; each step's time on the GPU is unknown"
    return f"measured on the {clock}"


def time_notes(axis: TimeAxis | None) -> list[str]:
    if axis is None:
        return []
    if axis.started_ns is None:
        notes = ["Times count from the recording's first step."]
    else:
        date = datetime.fromtimestamp(axis.started_ns // 10**9, timezone.utc)
        notes = [f"Times count from the run's start, {date:%Y-%m-%dT%H:%M:%SZ}."]
    window = window_words(axis)
    return [*notes, f"The window is {window}."] if window else notes


def window_words(axis: TimeAxis | None) -> str | None:
    if axis is None or (axis.since_ns is None and axis.until_ns is None):
        return None
    since = max(axis.since_ns or 0, 0)
    until = axis.length_ns if axis.until_ns is None else min(axis.until_ns, axis.length_ns)
    return f"from {seconds(since)} to {seconds(until)} of {seconds(axis.length_ns)}"
