"""Builds the results of `report`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from msgspec.structs import replace

from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.findings.result import Adviser
from ledgerprobe.analysis.findings.rooflines import is_above_peak
from ledgerprobe.analysis.report.alike import group_alike
from ledgerprobe.analysis.report.attributed import Attributed, attributed
from ledgerprobe.analysis.report.graph_coverage import graph_coverage
from ledgerprobe.analysis.report.layout import place_of
from ledgerprobe.analysis.report.rank_result import rank_of
from ledgerprobe.analysis.report.ranks import Report
from ledgerprobe.analysis.report.rows import fold_layers, group_rows
from ledgerprobe.analysis.report.skew import Skew
from ledgerprobe.analysis.results import report as results
from ledgerprobe.analysis.results.figures import Row
from ledgerprobe.analysis.results.steps import PhaseSums
from ledgerprobe.analysis.timeline.result import axis_of, clock_of, rank_steps, timed_phase
from ledgerprobe.analysis.timeline.slices import time_slices
from ledgerprobe.analysis.timeline.steps import steps_of_rank
from ledgerprobe.hardware.gpus import find_gpu
from ledgerprobe.ledger.entries import knows_bytes
from ledgerprobe.ledger.figures import Entry, Figures, group, total
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.store.records.step import Phase


class _PhaseWork(NamedTuple):
    rows: list[Row]
    whole: Figures
    launch_bases: set[str]


class _Work(NamedTuple):
    """This is what follows from a rank's entries alone, so ranks that share those share it."""

    phases: dict[Phase, _PhaseWork]
    attributed: Attributed | None


def report_result(report: Report, by: str, in_launch_order: bool, fold: bool) -> results.ReportResult:
    """With `fold`, ranks and layers that are alike are given once, as people read them."""
    groups = group_alike(report.ranks) if fold else [[rank] for rank in report.ranks]
    adviser, ranks = Adviser(), []
    known: dict[tuple[int, str], _Work] = {}
    for alike in groups:
        rank = alike[0]
        key = id(rank.entries), rank.worker.device
        if key not in known:
            known[key] = _work(report, rank, by, in_launch_order, fold)
        ranks.append(_rank_result(rank, [each.rank for each in alike], known[key], adviser))
    places = []
    for alike in groups:
        layers = sorted({entry.layer for entry in alike[0].entries if entry.layer is not None})
        places += [_place(rank, layers) for rank in alike]
    places.sort(key=lambda place: place.rank)
    skews = list(map(_skew, report.skews))
    return results.ReportResult(by, ranks, places, skews, axis_of(report.axis), report.warnings, report.gpu_counters)


def page_result(report: Report) -> results.PageResult:
    by_kernel = report_result(report, "kernel", in_launch_order=False, fold=True)
    ledgers = {rank.rank: rank for rank in report.ranks}
    adviser, ranks = Adviser(), []
    for result in by_kernel.ranks:
        rank, phases, is_cpu = ledgers[result.rank.rank], [], result.rank.device == "cpu"
        for phase in report.phases_of(rank):
            view, entries = PhaseView(rank, phase), _in_phase(report.entries[rank.rank], phase)
            advice = result.advice
            if not (advice and advice.bound.phase == phase):
                advice = adviser.advice_on(rank, phase)
            phases.append(
                results.PhasePageResult(
                    by_layer=group_rows(entries, "layer"),
                    advice=advice,
                    knows_bytes=knows_bytes(entries),
                    time_ns=view.steps_on_device_ns or view.sums.wall_ns or view.kernel_ns,
                    clock="host" if view.sums.wall_ns and (is_cpu or not view.steps_on_device_ns) else "device",
                )
            )
        steps = steps_of_rank(report, rank)
        slices = time_slices(rank, steps.offset_ns)
        gpu = find_gpu(rank.worker.device)
        ranks.append(results.RankPageResult(phases, rank_steps(steps), slices, knows_bytes(rank.entries), gpu))
    return results.PageResult(by_kernel, ranks)


def stacks_results(report: Report, by: str) -> list[results.StacksResult]:
    def frames(entry: Entry) -> tuple[int | None, tuple[str, ...], str]:
        return entry.layer if by == "layer" else None, () if by == "kernel" else entry.terms, entry.name

    stacks = []
    for rank in report.ranks:
        for phase in report.phases_of(rank):
            grouped = group(_in_phase(report.entries[rank.rank], phase), frames)
            rows = [Row((layer,), terms, name, figures) for (layer, terms, name), figures in grouped.items()]
            sums = PhaseSums(rank.rank, phase, **asdict(rank.phases[phase]))
            stacks.append(results.StacksResult(sums, rank.worker.emulated, rows))
    return stacks


def _in_phase(entries: Sequence[Entry], phase: Phase) -> list[Entry]:
    return [entry for entry in entries if entry.phase == phase]


def _work(report: Report, rank: Ledger, by: str, in_launch_order: bool, fold: bool) -> _Work:
    gpu, phases = find_gpu(rank.worker.device), {}
    for phase in report.phases_of(rank):
        rows = group_rows(_in_phase(report.entries[rank.rank], phase), by, in_launch_order)
        if fold:
            rows = [replace(row, above_peak=is_above_peak(row.figures, gpu)) for row in fold_layers(rows)]
        entries = _in_phase(rank.entries, phase)
        bases = {entry.figures.basis.get("kernels", "") for entry in entries}
        phases[phase] = _PhaseWork(rows, total(entries), bases)
    return _Work(phases, attributed(rank.entries))


def _rank_result(rank: Ledger, stands_for: list[int], work: _Work, adviser: Adviser) -> results.RankResult:
    def usualness(phase: Phase) -> tuple[bool, int, bool]:
        return phase != "unknown", rank.phases[phase].steps or 0, phase == "decode"

    phases = []
    for phase, own in work.phases.items():
        launches = _launches(rank, phase)
        phases.append(results.PhaseResult(timed_phase(rank, phase), launches, own.rows, own.whole, own.launch_bases))
    return results.RankResult(
        rank=rank_of(rank, work.attributed),
        stands_for=stands_for,
        phases=phases,
        advice=adviser.advice_on(rank, max(work.phases, key=usualness)) if work.phases else None,
        clock=clock_of(rank),
        counts_operators=rank.launch_unit == "operators",
        steps_run=sum(sums.steps or 0 for sums in rank.phases.values()),
        checks=[results.Check(rank=rank.rank, **own._asdict()) for own in rank.checks if own.phase in work.phases],
    )


def _launches(rank: Ledger, phase: Phase) -> results.Launches:
    timed, device_time = rank.details[phase].device_times, None
    if timed:
        device_time = results.DeviceTime(*(getattr(timed, name) for name in results.DeviceTime.__struct_fields__))
    return results.Launches(rank.rank, phase, **graph_coverage(rank, phase)._asdict(), device_time=device_time)


def _place(rank: Ledger, layers: list[int]) -> results.RankPlace:
    position = place_of(rank)
    return results.RankPlace(
        rank=rank.rank,
        host=rank.worker.host,
        position=position._asdict() if position else {},
        layers=layers,
        cache_state=rank.cache.state,
        startup_ns=rank.startup.wall_ns if rank.startup else None,
    )


def _skew(skew: Skew) -> results.Skew:
    ranks, values = list(skew.values), list(skew.values.values())
    return results.Skew(skew.phase, skew.across, skew.figure, skew.per, skew.basis, skew.percent, ranks, values)
