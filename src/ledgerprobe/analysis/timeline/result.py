"""Builds the results that show a run in time."""

from dataclasses import asdict

from ledgerprobe.analysis.report.rank_result import worker_of
from ledgerprobe.analysis.report.ranks import Report
from ledgerprobe.analysis.results import steps as results
from ledgerprobe.analysis.timeline.percentiles import step_percentiles
from ledgerprobe.analysis.timeline.selection import select_steps
from ledgerprobe.analysis.timeline.steps import SLOW, RankSteps, steps_by_rank
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.windows import TimeAxis


def axis_of(axis: TimeAxis | None) -> results.TimeAxis | None:
    if axis is None:
        return None
    started_ns = axis.origin_ns if axis.has_dates else None
    return results.TimeAxis(started_ns, axis.length_ns, axis.window.since_ns, axis.window.until_ns)


def clock_of(rank: Ledger) -> results.Clock:
    return rank.timeline.clock if rank.timeline else "device"


def spread_of(rank: Ledger, phase: Phase) -> results.Percentiles | None:
    spread = step_percentiles(rank, phase)
    return results.Percentiles(**spread._asdict(), clock=clock_of(rank)) if spread else None


def timed_phase(rank: Ledger, phase: Phase) -> results.TimedPhase:
    return results.TimedPhase(rank.rank, phase, **asdict(rank.phases[phase]), step_ns=spread_of(rank, phase))


def every_step(report: Report) -> list[results.Step]:
    """Returns every step that the run holds whole, by rank and then in order."""
    return [_step(own, step, own.kernels_in(step)) for own in steps_by_rank(report) for step in own.steps]


def steps_result(report: Report) -> results.StepsResult:
    return results.StepsResult(list(map(rank_steps, steps_by_rank(report))), axis_of(report.axis), report.warnings)


def rank_steps(own: RankSteps) -> results.RankStepsResult:
    return results.RankStepsResult(
        worker=worker_of(own.rank),
        clock=clock_of(own.rank),
        phases=[timed_phase(own.rank, phase) for phase in own.phases],
        slowest=[_step(own, step, own.kernels_in(step)) for step in own.slowest()],
        median_ns=own.median_ns,
        slow_ratio=SLOW,
    )


def trace_result(report: Report, layer: int | None) -> results.TraceResult:
    ranks = []
    for own in steps_by_rank(report):
        recorded = own.rank.timeline.fragments() if own.rank.timeline else []
        fragments = [step for step in recorded if step.batch.phase in own.phases]
        fragment_ids = set(map(id, fragments))
        selection = select_steps(own, fragments, layer, len(report.ranks))
        steps = []
        for at, held in enumerate(selection.steps):
            traced = results.TracedStep(_step(own, held, None), id(held) in fragment_ids, selection.launches.get(at))
            if traced.is_fragment:
                traced.step.causes = []  # It cannot be held against the usual whole step.
            steps.append(traced)
        summed = own.steps_run - len(own.steps)
        dropped = len(own.steps) + len(fragments) - len(steps)
        ranks.append(results.RankTraceResult(worker_of(own.rank), clock_of(own.rank), steps, summed, dropped))
    return results.TraceResult(ranks, layer, axis_of(report.axis), report.warnings)


def _step(own: RankSteps, step: HeldStep, kernels: int | None) -> results.Step:
    return results.Step(
        rank=own.rank.rank,
        start_ns=own.offset_ns + step.start_ns,
        wall_ns=step.wall_ns,
        phase=step.batch.phase,
        tokens=step.batch.tokens,
        requests=step.batch.requests,
        context_tokens=step.batch.context_tokens,
        kernels=kernels,
        in_graphs=step.in_graphs,
        observed=step.was_observed,
        causes=[results.SlowCause(cause.kind, cause.detail) for cause in own.causes(step)],
        device_ns=step.device_ns,
        delay_ns=step.delay_ns,
    )
