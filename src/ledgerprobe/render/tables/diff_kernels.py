"""A diff's kernels: their names for its first line, and their table."""

import re
from collections.abc import Iterator, Sequence

from ledgerprobe.analysis.report.kernel_names import kernel_name, kernel_names, launch_title, where_they_differ
from ledgerprobe.analysis.results.diff import ComparedKernel, DiffResult, KernelDifference, KernelStep, RankDiffResult
from ledgerprobe.render.tables.blocks import Block, Cell, Lines, Section, Table
from ledgerprobe.render.tables.ledger import figure_cell, marked_bytes
from ledgerprobe.render.tables.records import Records
from ledgerprobe.render.text import UNKNOWN, count
from ledgerprobe.store.records.program import SEGMENT_TITLES

_KERNELS_NAMED = 4  # in the first line
_KERNELS_LISTED = 12
_NAME_IN_A_SENTENCE = 60
_DIGEST = re.compile(r"[0-9a-f]{12}")  # of a kernel's code, which tells a reader nothing
_CSV_FIGURES = ("kernels", "copies", "weight_bytes", "activation_bytes", "kv_bytes")


def named_changes(diff: DiffResult) -> str | None:
    """One sentence, with the most launched kernels first."""
    kernels = [kernel for rank in diff.ranks for kernel in rank.kernels]
    if not kernels:
        return None
    in_order = sorted(kernels, key=lambda own: (own.segment != "forward", -max(own.a, own.b)))
    words = list(dict.fromkeys(map(_change_words, in_order)))
    rest = [f"and {len(words) - _KERNELS_NAMED} more"] if len(words) > _KERNELS_NAMED else []
    return f"In B, {'; '.join([*words[:_KERNELS_NAMED], *rest])}."


def _change_words(kernel: ComparedKernel) -> str:
    name = kernel_name(_title(kernel), _NAME_IN_A_SENTENCE)
    if kernel.segment not in ("forward", None):
        name += f" in {SEGMENT_TITLES[kernel.segment]}"
    if kernel.status != "changed":
        return f"{name} was {kernel.status}"
    return f"{name} changed in its {' and '.join(map(_aspect_words, kernel.differences))}"


def _aspect_words(difference: KernelDifference) -> str:
    return difference.aspect.replace("_", " ")


def _title(kernel: ComparedKernel) -> str:
    return launch_title(kernel.name, kernel.symbols_b or kernel.symbols_a)


def changed_kernels_section(result: RankDiffResult, name_width: int) -> Section:
    """The most launched of them."""
    largest = sorted(result.kernels, key=lambda kernel: -max(kernel.a, kernel.b))[:_KERNELS_LISTED]
    blocks = kernel_blocks([kernel for kernel in result.kernels if kernel in largest], name_width)
    if len(result.kernels) > len(largest):
        blocks.append(Lines([f"and {len(result.kernels) - len(largest)} more, which --by kernel lists"], "quiet"))
    return Section(None, blocks)


def kernel_blocks(kernels: Sequence[ComparedKernel], name_width: int) -> list[Block]:
    """A table of what each did to launches and bytes, and a line on how each has changed."""
    phases = list(dict.fromkeys(step.phase for kernel in kernels for step in kernel.steps))
    headings = [] if phases else ["launches A", "B"]
    for phase in phases:
        headings += [f"{phase}:\nlaunches A", "B", "bytes A", "B"]
    table = Table.of(["kernel", "terms", "in B"], headings)
    symbols = {_title(kernel): kernel.symbols_b or kernel.symbols_a for kernel in kernels}
    # A kernel that goes by its whole name is shown by A's.
    names = kernel_names(symbols, name_width, {name: own for name, own in symbols.items() if " > " in name})
    notes = []
    for kernel in kernels:
        name, by_phase = names[_title(kernel)], {step.phase: step for step in kernel.steps}
        cells = [] if phases else [Cell(count(kernel.a), kernel.a), Cell(count(kernel.b), kernel.b)]
        for phase in phases:
            cells += _step_cells(by_phase.get(phase))
        table.add(Cell(name, full=kernel.name), " ".join(kernel.terms) or UNKNOWN, kernel.status, *cells)
        details = list(_details(kernel))
        if details:
            notes.append(f"{name}: {'; '.join(details)}")
    return [table, Lines(notes)]


def _step_cells(step: KernelStep | None) -> list[Cell]:
    if step is None:
        return [Cell(UNKNOWN)] * 4
    sides = step.a.as_figures(), step.b.as_figures()
    return [*(figure_cell(own, "kernels") for own in sides), *(Cell(marked_bytes(own), own.bytes) for own in sides)]


def _details(kernel: ComparedKernel) -> Iterator[str]:
    for difference in kernel.differences:
        if not (difference.a and difference.b) or difference.aspect == "parameters" or _DIGEST.fullmatch(difference.a):
            yield f"changed in its {_aspect_words(difference)}"
        else:
            before, after = where_they_differ(difference.a, difference.b)
            yield f"{_aspect_words(difference)} {before} in A, and {after} in B"
    if kernel.status == "same":
        return
    if kernel.segment is None:
        yield "only in captured graphs that the compared steps do not replay"
    elif (
        kernel.status != "changed" and kernel.steps and not any(own.a.kernels or own.b.kernels for own in kernel.steps)
    ):
        yield "it launches no kernel in the compared steps"
    caller = (kernel.caller_a or kernel.caller_b) if kernel.a > kernel.b else (kernel.caller_b or kernel.caller_a)
    if caller:
        yield f"launched by {caller}"


def kernel_records(diff: DiffResult) -> Records:
    """A row for each kernel in each compared step, or one with no phase."""
    rows: list[dict[str, object]] = []
    for result in diff.ranks:
        emulated = {"emulated_a": result.rank.a.emulated, "emulated_b": result.rank.b.emulated}
        for kernel in result.every_kernel:
            record: dict[str, object] = {
                "rank": kernel.rank,
                "name": _title(kernel),
                "segment": kernel.segment,
                "terms": "+".join(kernel.terms),
                "status": kernel.status,
                "differences": " ".join(each.aspect for each in kernel.differences),
                "details": "; ".join(_details(kernel)),
                "launches_a": kernel.a,
                "launches_b": kernel.b,
                **emulated,
            }
            rows += [record | _step_record(step) for step in kernel.steps] or [record]
    columns = ["rank", "name", "segment", "terms", "status", "differences", "details", "launches_a", "launches_b"]
    columns.append("phase")
    for name in [*_CSV_FIGURES, *(f"{name}_basis" for name in _CSV_FIGURES if name != "copies"), "partial", "emulated"]:
        columns += [f"{name}_a", f"{name}_b"]
    return Records(columns, rows)


def _step_record(step: KernelStep) -> dict[str, object]:
    record: dict[str, object] = {"phase": step.phase}
    for side, figures in (("a", step.a), ("b", step.b)):
        for column in _CSV_FIGURES:
            record[f"{column}_{side}"] = getattr(figures, column)
            record[f"{column}_basis_{side}"] = figures.basis.get(column)
        record[f"partial_{side}"] = " ".join(column for column in _CSV_FIGURES if column in figures.partial)
    return record
