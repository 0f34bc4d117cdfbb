"""A report as one HTML page, with a view for each phase of each kind of rank."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ledgerprobe.analysis.report.kernel_names import ROOMY_NAME
from ledgerprobe.analysis.results.explain import RankLaunchesResult
from ledgerprobe.analysis.results.report import PageResult, PhasePageResult, PhaseResult, RankResult
from ledgerprobe.hardware.gpus import Gpu
from ledgerprobe.ledger.figures import BYTE_COLUMNS, summed
from ledgerprobe.render.html.bars import byte_bars, time_bars
from ledgerprobe.render.html.heat_maps import heat_maps
from ledgerprobe.render.html.launches import PageLaunches
from ledgerprobe.render.html.page import render
from ledgerprobe.render.html.roofline import roofline
from ledgerprobe.render.html.timeline import timeline_chart
from ledgerprobe.render.tables.findings import bound_words, evidence_words, finding_blocks, verdict_blocks
from ledgerprobe.render.tables.gpu_use import GPU_TITLE, gpu_blocks
from ledgerprobe.render.tables.ledger import figure_cell, marked_bytes
from ledgerprobe.render.tables.phases import describe_phase
from ledgerprobe.render.tables.ranks import alike_words, describe_worker, once_for_all_ranks, rank_facts
from ledgerprobe.render.tables.report import ledger_blocks, units_of
from ledgerprobe.render.tables.skew import SKEW_MEANING, skew_table
from ledgerprobe.render.tables.steps import window_words
from ledgerprobe.render.text import UNKNOWN, count, duration, ranks_named


class Tile(NamedTuple):
    label: str
    figure: str
    source: str


def report_page(page: PageResult, launches: Sequence[RankLaunchesResult]) -> str:
    report, views, stored = page.report, [], PageLaunches()
    for rank, drawn, opened in zip(report.ranks, page.ranks, launches, strict=True):
        timeline = timeline_chart(drawn)
        slowest = list(map(stored.add, opened.slowest)) if timeline else []
        for phase, drawn_phase in zip(rank.phases, drawn.phases, strict=True):
            name = phase.sums.phase
            label = f"{ranks_named(rank.stands_for)} {name}" if len(report.places) > 1 else name
            view = _view(rank, phase, drawn_phase, drawn.gpu)
            view |= {"opens": list(map(stored.add, opened.by_phase[name])), "slowest": slowest}
            views.append(view | {"label": label, "timeline": timeline, "is_usual": drawn_phase.advice is rank.advice})
    return render(
        "report.html",
        title=describe_worker(report.ranks[0].rank, []),
        views=views,
        launch_data=stored.as_json(),
        first_view=next((at for at, view in enumerate(views) if view["is_usual"]), 0),
        gpu_title=GPU_TITLE,
        gpu_blocks=gpu_blocks(report.gpu_counters),
        skew=skew_table(report),
        skew_meaning=SKEW_MEANING,
        window=window_words(report.time),
        notes={"Warnings": once_for_all_ranks(report.warnings)},
    )


def _view(rank: RankResult, phase: PhaseResult, drawn: PhasePageResult, gpu: Gpu | None) -> dict[str, Any]:
    advice, rows, steps = drawn.advice, drawn.by_layer, phase.sums.steps or 1
    return {
        "steps": describe_phase(rank, phase),
        "alike": alike_words(rank.stands_for) if len(rank.stands_for) > 1 else None,
        "unit": next(iter(units_of(phase, "step"))),
        "facts": [(label, value) for label, value in rank_facts(rank) if value != UNKNOWN],
        "tiles": list(_tiles(phase, drawn)),
        "bound": bound_words(advice.bound),
        "findings": finding_blocks(advice),
        "bars": byte_bars({"": rows}, steps),
        "time_bars": time_bars(rows, steps),
        "roofline": roofline({"": rows}, gpu),
        "heat_maps": heat_maps(rows, steps),
        "is_timed": advice.is_timed,
        "evidence": evidence_words(advice),
        "verdicts": verdict_blocks(advice, ROOMY_NAME),
        "kernels": ledger_blocks(rank, phase, "kernel", "step", ROOMY_NAME),
    }


def _tiles(phase: PhaseResult, drawn: PhasePageResult) -> Iterator[Tile]:
    whole, sums = summed(row.figures for row in phase.rows), phase.sums
    steps, unit = sums.steps or 1, "a step" if sums.steps else "in all"
    launches, from_host = figure_cell(whole, "kernels", steps).text, figure_cell(whole, "host_launches", steps).text
    counted = {"kernels": "device kernels", "config": "predicted"}.get(whole.basis.get("kernels", ""), "operators")
    yield Tile(
        f"launches {unit}", launches, counted if from_host in (launches, UNKNOWN) else f"{from_host} from the host"
    )
    if whole.bytes and drawn.knows_bytes:
        weights = whole.values["weight_bytes"] / whole.bytes
        them = "them" if whole.is_whole(*BYTE_COLUMNS) else "the known ones are"
        yield Tile(f"bytes {unit}", marked_bytes(whole, steps), f"{weights:.1%} of {them} weights")
        if sums.tokens:
            yield Tile("bytes a token", marked_bytes(whole, sums.tokens), "logical traffic")
        flops = figure_cell(whole, "flops", steps)
        if flops.value:
            yield Tile("FLOPs a byte", count(flops.value / whole.bytes), f"{flops.text} FLOPs {unit}")
    if drawn.time_ns:
        yield Tile(f"time {unit}", duration(drawn.time_ns / steps), f"measured on the {drawn.clock}")
