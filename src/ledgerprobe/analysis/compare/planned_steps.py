"""Like for like where a side is a plan, which can be put through a step of any size."""

from collections import Counter

from ledgerprobe.analysis.compare.coverage import forget_context
from ledgerprobe.analysis.compare.like_for_like import (
    RowTime,
    SameStep,
    Shape,
    forward_and_head,
    forward_caveats,
    same_step,
)
from ledgerprobe.analysis.compare.recorded_steps import mean_context, mean_entries, steps_by_size
from ledgerprobe.analysis.compare.step_time import TimeChange, timing_of
from ledgerprobe.analysis.report.ranks import RankReport
from ledgerprobe.analysis.report.rows import model_order
from ledgerprobe.attribution.tensorrt.ledger import PlanLedger
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.step import Phase

_OUTSIDE_THE_PLAN = "input preparation and the sampler, which a plan does not hold"


def plan_of(rank: RankReport) -> PlanLedger | None:
    """A plan that comes with a recording is compared as that recording."""
    return None if rank.log.traced_steps else rank.traces.plan


def settings_of(report: RankReport) -> dict[str, str]:
    plan, startup = report.traces.plan, report.log.startup
    return plan.settings if plan else startup.settings if startup else {}


def same_planned_step(
    before: RankReport, after: RankReport, phase: Phase, batch: int | None, context: int | None
) -> SameStep | None:
    """At the size asked for, else at one that the run took, else at the first plan's own."""
    plans = [plan for plan in map(plan_of, (before, after)) if plan]
    run = next((rank for rank in (before, after) if not plan_of(rank)), None)
    if not all(plan.build for plan in plans):
        return _as_listed(plans) if phase == "decode" and run is None else None

    if run is None:
        own = plans[0].batch
        requests = (batch or own.requests or 1) if phase == "decode" else 1
        shape, seen = Shape(phase, requests, context or (own.context_tokens or 1) // (own.requests or 1)), None
    elif not (found := _step_of(run, phase, batch, context)):
        return None
    else:
        shape, seen = found
    sides = [
        plan.entries_at(plan.batch_at(phase, shape.batch, shape.context or 1)) if plan else seen or []
        for plan in map(plan_of, (before, after))
    ]
    result = SameStep(shape, sides[0], sides[1], caveats=[_OUTSIDE_THE_PLAN])
    if run and not run.is_recording:
        result.caveats += forward_caveats(run.ledger, shape)
    if not shape.context:
        result.caveats.append(f"attention's KV bytes and FLOPs in {phase}: the contexts differ or are unknown")
        forget_context(result)
    if run is None and all(plan.batch == plan.batch_at(*shape) for plan in plans):
        result.times = _times(plans)
    return result


def _step_of(run: RankReport, phase: Phase, batch: int | None, context: int | None) -> tuple[Shape, list[Entry]] | None:
    if not run.is_recording:
        step = same_step(run.ledger, run.ledger, phase, batch, context)
        return (step.shape, forward_and_head(run.ledger, step.shape)) if step else None
    recorded = steps_by_size(run, phase)
    sizes = [size for size in sorted(recorded) if phase != "decode" or batch in (None, size[0])]
    sizes = [(requests, tokens) for requests, tokens in sizes if tokens % requests == 0]
    if not sizes:
        return None
    requests, tokens = size = max(sizes, key=lambda size: len(recorded[size]))
    length = tokens // requests if phase == "prefill" else mean_context(run, recorded[size]) or 0
    return Shape(phase, requests, length), mean_entries(run, recorded[size])


def _as_listed(plans: list[PlanLedger]) -> SameStep:
    """Layer lists with no model behind them have one size each."""
    before, after = (plan.entries_at(plan.batch) for plan in plans)
    return SameStep(Shape(plans[0].batch.phase, plans[0].batch.requests or 1, 0), before, after, _times(plans))


def _times(plans: list[PlanLedger]) -> list[RowTime]:
    sums: list[Counter[tuple[int | None, tuple[str, ...], bool]]] = [Counter(), Counter()]
    for side, plan in zip(sums, plans, strict=True):
        for entry in plan.entries():
            if time := entry.figures.get("device_ns"):
                side.update({(entry.layer, entry.terms, False): time, (None, entry.terms, True): time})
    rows = sorted(sums[0].keys() & sums[1].keys(), key=lambda row: (model_order(*row[:2]), row[2]))
    means = ([timing_of([side[row] // plan.steps]) for side, plan in zip(sums, plans, strict=True)] for row in rows)
    return [
        RowTime(*row, TimeChange(plans[0].batch.requests or 1, *pair)) for row, pair in zip(rows, means, strict=True)
    ]
