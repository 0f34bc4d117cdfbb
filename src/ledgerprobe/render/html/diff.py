"""A diff as one HTML page, with a view for each rank and step compared."""

from typing import Any

from ledgerprobe.analysis.report.kernel_names import ROOMY_NAME
from ledgerprobe.analysis.results.diff import DiffPageResult, DiffResult, DiffViewResult
from ledgerprobe.render.html.bars import byte_bars
from ledgerprobe.render.html.heat_maps import heat_maps
from ledgerprobe.render.html.page import render
from ledgerprobe.render.html.roofline import roofline
from ledgerprobe.render.tables.blocks import Column, Table
from ledgerprobe.render.tables.diff import (
    add_decode_time,
    add_sides,
    add_step,
    change_sentences,
    rank_notes,
    served_table,
    verdict_words,
)
from ledgerprobe.render.tables.diff_kernels import kernel_blocks
from ledgerprobe.render.tables.diff_terms import describe_shape, term_section
from ledgerprobe.render.tables.findings import proof_cells, verdict_cell
from ledgerprobe.render.tables.ranks import once_for_all_ranks
from ledgerprobe.render.text import UNKNOWN, count, ranks_named


def diff_page(page: DiffPageResult) -> str:
    diff = page.diff
    return render(
        "diff.html",
        title=verdict_words(diff),
        changes=change_sentences(diff),
        views=[_view(diff, view) for view in page.views],
        first_view=0,
        notes={"Not compared": diff.not_compared, "Warnings": once_for_all_ranks(diff.warnings)},
        gate_failures=diff.gate_failures,
    )


def _view(diff: DiffResult, view: DiffViewResult) -> dict[str, Any]:
    rank, step = view.rank.rank, view.step.step if view.step else None
    label: str = step.phase if step else "kernels"
    if len(diff.ranks) > 1 or len(view.rank.stands_for) > 1:
        label = f"{ranks_named(view.rank.stands_for)} {label}"
    runs, totals = Table.of(["", "A", "B"]), Table.of([""], ["A", "B", "change"])
    add_sides(runs, rank)
    if view.step:
        add_step(totals, view.step)
    add_decode_time(totals, rank)
    term_tables = [own for own in view.rank.term_tables if (own.shape and own.shape.phase) == (step and step.phase)]
    sides = {"A": view.rows_a, "B": view.rows_b}
    # Where only one side knows a launch's bytes, they would show as a change.
    maps = [own for own in heat_maps(view.rows_b, 1, view.rows_a) if own.measure != "bytes" or view.know_the_same_bytes]
    return {
        "label": label,
        "shape": describe_shape(step.phase, step.batch, step.context) if step else "the runs share no step",
        "served": served_table("", diff.windows, rank) if diff.windows else None,
        "runs": runs,
        "notes": rank_notes(view.rank),
        "totals": totals,
        "terms": [term_section(table) for table in term_tables],
        "bars": byte_bars(sides, 1),
        "roofline": roofline(sides, view.gpu),
        "heat_maps": maps,
        "verdicts": _verdict_table(view),
        "kernels": kernel_blocks(view.rank.every_kernel, ROOMY_NAME),
        "kernels_unit": _kernels_unit(view),
    }


def _verdict_table(view: DiffViewResult) -> Table:
    table = Table.of(["term"])
    table.columns += [Column("A", False), Column("launches", True), Column("B", False), Column("launches", True)]
    table.columns.append(Column("shown in B by", False))
    if view.advice_a and view.advice_b:
        proofs = proof_cells(view.advice_b, ROOMY_NAME)
        for a, b, proof in zip(view.advice_a.verdicts, view.advice_b.verdicts, proofs, strict=True):
            launches_a, launches_b = (count(side.launches) if side.kernels else UNKNOWN for side in (a, b))
            table.add(a.title, verdict_cell(a), launches_a, verdict_cell(b), launches_b, proof)
    return table


def _kernels_unit(view: DiffViewResult) -> str:
    if any(kernel.steps for kernel in view.rank.every_kernel):
        return "in the same steps, the changed ones first"
    return "in one forward pass, or in the whole of a summary" if view.rank.summaries else "in one forward pass"
