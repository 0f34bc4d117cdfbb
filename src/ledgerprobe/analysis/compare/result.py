"""Builds the results of `diff` and `warm-cold`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ledgerprobe.analysis.compare.by_term import TermTable
from ledgerprobe.analysis.compare.coverage import cover_the_same, why_bytes_are_not_comparable
from ledgerprobe.analysis.compare.diff import Diff, RankDiff
from ledgerprobe.analysis.compare.kernels import KernelComparison
from ledgerprobe.analysis.compare.like_for_like import RowTime, SameStep
from ledgerprobe.analysis.compare.step_time import TimeChange
from ledgerprobe.analysis.compare.warm_cold import Experiment
from ledgerprobe.analysis.findings.result import Adviser
from ledgerprobe.analysis.report.alike import group_alike
from ledgerprobe.analysis.report.cache_state import capacity_change
from ledgerprobe.analysis.report.rank_result import changed_values, engine_fields
from ledgerprobe.analysis.report.rows import group_rows
from ledgerprobe.analysis.results import SCHEMA
from ledgerprobe.analysis.results import diff as results
from ledgerprobe.analysis.results.figures import in_json
from ledgerprobe.analysis.results.findings import AdviceResult
from ledgerprobe.analysis.timeline.result import axis_of, spread_of
from ledgerprobe.hardware.gpus import find_gpu
from ledgerprobe.ledger.figures import BYTE_COLUMNS, in_term_order, total
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.store.records.step import PHASES, Phase

_KERNEL_CHANGES = {
    "added": results.KernelAdded,
    "removed": results.KernelRemoved,
    "changed": results.KernelChange,
}


def diff_result(diff: Diff, gate_failures: list[str], fold: bool) -> results.DiffResult:
    """With `fold`, ranks that are alike in both runs are given once."""
    groups = _group_alike(diff.ranks) if fold else [[rank] for rank in diff.ranks]
    capacity_changes = (capacity_change(rank.before.startup, rank.after.startup) for rank in diff.ranks)
    return results.DiffResult(
        ranks=[_rank_result(alike[0], [rank.rank for rank in alike]) for alike in groups],
        verdict=_verdict(diff),
        same_kernels=diff.same_kernels,
        lone_ranks=diff.lone_ranks,
        capacity_change=next(filter(None, capacity_changes), None),
        windows=results.Windows(*map(axis_of, diff.axes)) if diff.axes else None,
        not_compared=diff.not_compared,
        warnings=diff.warnings,
        gate_failures=gate_failures,
    )


def diff_page_result(diff: Diff, gate_failures: list[str]) -> results.DiffPageResult:
    result = diff_result(diff, gate_failures, fold=True)
    ranks = {rank.rank: rank for rank in diff.ranks}
    adviser, views = Adviser(), []
    for shown in result.ranks:
        rank = ranks[shown.rank.rank]
        gpu = find_gpu(rank.before.worker.device)
        for at, step in enumerate(rank.steps or [None]):
            phase = step.shape.phase if step else None
            view = results.DiffViewResult(
                rank=shown,
                step=shown.steps[at] if step else None,
                rows_a=group_rows(step.before, "layer") if step else [],
                rows_b=group_rows(step.after, "layer") if step else [],
                know_the_same_bytes=step is not None and cover_the_same(step, BYTE_COLUMNS),
                advice_a=_advice(adviser, rank.before, phase),
                advice_b=_advice(adviser, rank.after, phase),
                gpu=gpu if gpu == find_gpu(rank.after.worker.device) else None,
            )
            views.append(view)
    return results.DiffPageResult(result, views)


def warm_cold_result(experiment: Experiment) -> results.WarmCold:
    starts = []
    for start, ranks in experiment.starts:
        starts.append(results.Start(start.name, str(start.run.path), list(map(_side, ranks))))
    comparisons = []
    for each in experiment.comparisons:
        diff = diff_result(each.diff, [], fold=False).document()
        comparisons.append(results.Comparison(each.before.name, each.after.name, each.is_control, diff))
    return results.WarmCold(SCHEMA, experiment.outcome, experiment.verdict, experiment.time_caveat, starts, comparisons)


def _group_alike(ranks: list[RankDiff]) -> list[list[RankDiff]]:
    first_in_a = {each.rank: alike[0].rank for alike in group_alike(rank.before for rank in ranks) for each in alike}
    first_in_b = {each.rank: alike[0].rank for alike in group_alike(rank.after for rank in ranks) for each in alike}
    groups: dict[object, list[RankDiff]] = {}
    for rank in ranks:
        changes = tuple((kernel.name, kernel.status, kernel.differences) for kernel in rank.kernels)
        outcome = rank.same_kernels, changes, rank.why_cold
        groups.setdefault((first_in_a[rank.rank], first_in_b[rank.rank], outcome), []).append(rank)
    return list(groups.values())


def _verdict(diff: Diff) -> results.LedgerVerdict:
    rows_differ = any(rank.rows for rank in diff.ranks)
    if diff.against_plan:
        return "departs" if rows_differ else "as_planned"
    if any(rank.unplaced for rank in diff.ranks):
        return "unknown"
    if not diff.same_kernels:
        return "other_kernels"
    if any(kernel.segment != "forward" for rank in diff.ranks for kernel in rank.kernels):
        return "same_forward"
    if rows_differ or any(rank.kernels for rank in diff.ranks):
        return "other_figures"
    steps = [step for rank in diff.ranks for step in rank.steps]
    return "same" if steps and not any(map(why_bytes_are_not_comparable, steps)) else "same_kernels"


def _rank_result(rank: RankDiff, stands_for: list[int]) -> results.RankDiffResult:
    number, steps = rank.rank, list(map(_step_result, rank.steps))
    phases = [phase for phase in PHASES if phase in rank.before.phases or phase in rank.after.phases]
    document = results.RankDiff(
        rank=number,
        same_kernels=rank.same_kernels,
        a=_side(rank.before),
        b=_side(rank.after),
        steps=[each.step for each in steps],
        served=[results.Served(phase, _served(rank.before, phase), _served(rank.after, phase)) for phase in phases],
        by_term=list(map(_by_term, rank.term_tables)),
        set_up=changed_values(rank.set_up),
        decode_time=results.TimeChange(**_time_fields(rank.time)) if rank.time else None,
        settings=changed_values(rank.settings),
        cache_key_changes=changed_values(rank.key_changes),
        why_cold=rank.why_cold,
        why_unnamed=rank.why_unnamed,
    )
    kernels = [_KERNEL_CHANGES[own.status](**_kernel_fields(number, own)) for own in rank.kernels]
    listed = rank.every_kernel or _unmatched_kernels(rank)
    every_kernel = [results.ComparedKernel(**_kernel_fields(number, own)) for own in listed]
    fusions = []
    for fusion in rank.fusions:
        before, after = results.Fusion(*fusion.before), results.Fusion(*fusion.after)
        fusions.append(results.FusionChange(number, fusion.term, fusion.verdict, before, after))
    rows = []
    for row in rank.rows:
        rows.append(results.RowChange(number, row.phase, row.layer, row.terms, in_json(row.before), in_json(row.after)))
    summaries = sum(summary is not None for summary in rank.summaries)
    return results.RankDiffResult(
        document, stands_for, steps, kernels, every_kernel, fusions, rows, rank.term_tables, summaries
    )


def _side(rank: Ledger) -> results.Side:
    startup = rank.startup
    return results.Side(
        **engine_fields(rank),
        cache_state=rank.cache.state,
        cache_key=startup.cache.key if startup and startup.cache else None,
        fingerprint=rank.fingerprint,
        startup_ns=startup.wall_ns if startup else None,
        kv_cache_tokens=startup.kv_cache_tokens if startup else None,
    )


def _served(rank: Ledger, phase: Phase) -> results.ServedSide | None:
    """Returns what a side served, as it came. The rest of a diff takes the traffic out."""
    if phase not in rank.phases:
        return None
    totals = in_json(total(entry for entry in rank.entries if entry.phase == phase))
    return results.ServedSide(**asdict(rank.phases[phase]), step_ns=spread_of(rank, phase), totals=totals)


def _step_result(step: SameStep) -> results.SameStepResult:
    phase, batch, context = step.shape
    times = [_row_time(row) for row in step.times if not row.all_layers]
    before, after = in_json(total(step.before)), in_json(total(step.after))
    return results.SameStepResult(
        step=results.SameStep(phase, batch, context or None, before, after, times),
        term_times=[_row_time(row) for row in step.times if row.all_layers],
        bytes_compare=why_bytes_are_not_comparable(step) is None,
        flops_compare=cover_the_same(step, ["flops"]),
    )


def _row_time(row: RowTime) -> results.RowTime:
    return results.RowTime(row.layer, row.terms, **_time_fields(row.change))


def _time_fields(change: TimeChange) -> dict[str, Any]:
    return {
        "batch": change.batch,
        "a": results.Timing(**change.before._asdict()),
        "b": results.Timing(**change.after._asdict()),
        "basis": change.basis,
        "percent": change.percent,
        "noise_percent": change.noise_percent,
    }


def _by_term(table: TermTable) -> results.ByTerm:
    return results.ByTerm(
        phase=table.shape.phase if table.shape else "unknown",
        steps=results.StepCounts(*table.steps or (None, None)),
        rows=[results.TermRow(row.terms, in_json(row.before), in_json(row.after)) for row in table.rows],
        portability={each.column: each.verdict for each in table.portability},
    )


def _advice(adviser: Adviser, rank: Ledger, phase: Phase | None) -> AdviceResult | None:
    """A plan has verdicts only for the phase that it was imported with."""
    phase = phase if phase in rank.phases else next(iter(rank.phases), None)
    return adviser.advice_on(rank, phase) if phase else None


def _unmatched_kernels(rank: RankDiff) -> Iterator[KernelComparison]:
    """Where the two runs name their launches differently, each one's are still listed."""
    names = dict.fromkeys(kernel.name for side in rank.launches for kernel in side)
    for name in names:
        old, new = ({use: count for use, count in side.items() if use.name == name} for side in rank.launches)
        terms = in_term_order(term for use in old | new for term in use.terms)
        launches = sum(old.values()), sum(new.values())
        yield KernelComparison(name, "forward", "not_compared", terms, launches, ((), ()), (None, None), (), [])


def _kernel_fields(rank: int, kernel: KernelComparison) -> dict[str, Any]:
    return {
        "rank": rank,
        "name": kernel.name,
        "terms": kernel.terms,
        "a": kernel.launches[0],
        "b": kernel.launches[1],
        "status": kernel.status,
        "segment": kernel.segment,
        "differences": [results.KernelDifference(*each) for each in kernel.differences],
        "symbols_a": kernel.symbols[0],
        "symbols_b": kernel.symbols[1],
        "caller_a": kernel.callers[0],
        "caller_b": kernel.callers[1],
        "steps": [results.KernelStep(own.phase, in_json(own.before), in_json(own.after)) for own in kernel.steps],
    }
