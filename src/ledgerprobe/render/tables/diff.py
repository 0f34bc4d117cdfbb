"""What `diff` shows."""

from collections.abc import Iterator
from itertools import groupby

from ledgerprobe.analysis.report.kernel_names import LONGEST_NAME
from ledgerprobe.analysis.results.diff import (
    DiffResult,
    Fusion,
    LedgerVerdict,
    RankDiff,
    RankDiffResult,
    RowChange,
    SameStepResult,
    ServedSide,
    Side,
    TimeChange,
    Windows,
)
from ledgerprobe.render.tables.blocks import Lines, Section, Table
from ledgerprobe.render.tables.diff_kernels import changed_kernels_section, kernel_blocks, named_changes
from ledgerprobe.render.tables.diff_terms import describe_shape, term_section
from ledgerprobe.render.tables.ledger import LEGEND, figure_cell, marked_bytes
from ledgerprobe.render.tables.ranks import alike_words, device_name, engine_name, warning_lines
from ledgerprobe.render.tables.steps import window_words
from ledgerprobe.render.text import UNKNOWN, count, duration, ranges, ranks_named, ratio

_VERDICTS: dict[LedgerVerdict, str] = {
    "departs": "Launches or bytes depart from the plan.",
    "as_planned": "No departure from the plan was found.",
    "unknown": "Whether the kernels are the same is unknown, as a recording lacks some.",
    "other_kernels": "The kernels are not the same.",
    "same_forward": "The same kernels in the forward pass, but not outside it.",
    "other_figures": "The same kernels, but their launches or bytes differ.",
    "same_kernels": "The same kernels.",
    "same": "No difference in kernels, launches or bytes.",
}


def diff_sections(
    diff: DiffResult, by: str | None, name_width: int = LONGEST_NAME, is_comment: bool = False
) -> Iterator[Section]:
    """With no `by`, a comment on a pull request has the changed kernels and the terms, and not every row."""
    yield Section(None, [Lines([headline(diff)], "strong")])
    for result in diff.ranks:
        label = ranks_named(result.stands_for)
        if diff.windows:
            yield Section(None, [served_table(f"{label}, as served", diff.windows, result.rank)])
        summary = Table.of([label, "A", "B"], ["change"])
        add_sides(summary, result.rank)
        for step in result.steps:
            shape = describe_shape(step.step.phase, step.step.batch, step.step.context)
            summary.add(shape, is_strong=True, starts_group=True)
            add_step(summary, step, indent="  ")
        add_decode_time(summary, result.rank)
        yield Section(None, [summary, Lines(rank_notes(result))])
        if by == "kernel":
            yield Section(None, kernel_blocks(result.every_kernel, name_width))
        elif by is None and is_comment:
            yield from [changed_kernels_section(result, name_width)] if result.kernels else []
        elif by is None:
            yield from _change_sections(result, name_width)
        if by == "term" or (by is None and (is_comment or result.summaries == 2)):
            yield from map(term_section, result.term_tables)
    notes = Lines([LEGEND, *(f"not compared: {gap}" for gap in diff.not_compared)], "quiet")
    yield Section(None, [notes, warning_lines(diff.warnings)])


def gate_section(diff: DiffResult) -> Section:
    return Section(None, [Lines([f"The gate failed: {failure}" for failure in diff.gate_failures], "warning")])


def headline(diff: DiffResult) -> str:
    return " ".join([verdict_words(diff), *change_sentences(diff)])


def change_sentences(diff: DiffResult) -> list[str]:
    """A verdict that the kernels differ names them, or says why it cannot."""
    sentences = [named_changes(diff)]
    if diff.verdict == "other_kernels":
        causes = [f"only one run has {ranks_named(diff.lone_ranks)}"] if diff.lone_ranks else []
        causes += dict.fromkeys(rank.rank.why_unnamed for rank in diff.ranks if rank.rank.why_unnamed)
        sentences += [f"{cause[0].upper()}{cause[1:]}." for cause in causes]
    return list(filter(None, sentences))


def verdict_words(diff: DiffResult) -> str:
    sentences = []
    changes = [f"{own.name} {own.before} against {own.after}" for rank in diff.ranks for own in rank.rank.set_up]
    if changes:
        sentences.append(f"The runs are not set up alike: {', '.join(dict.fromkeys(changes))}.")
    verdict = _VERDICTS[diff.verdict]
    # The traffic of two windows is shown too, and may well differ.
    sentences.append(f"In a step of the same size, {verdict[0].lower()}{verdict[1:]}" if diff.windows else verdict)
    if diff.capacity_change:
        sentences.append(diff.capacity_change)
    return " ".join(sentences)


def rank_notes(result: RankDiffResult) -> list[str]:
    notes = []
    if result.rank.why_cold:
        notes.append(f"B was {result.rank.b.cache_state}: {result.rank.why_cold}")
    if len(result.stands_for) > 1:
        notes.append(alike_words(result.stands_for))
    return notes


def add_sides(table: Table, rank: RankDiff) -> None:
    a, b = _side_facts(rank.a), _side_facts(rank.b)
    for label in a:
        table.add(label, a[label], b[label])
    for setting in rank.settings:
        table.add(setting.name, setting.before or UNKNOWN, setting.after or UNKNOWN)


def _side_facts(side: Side) -> dict[str, str]:
    return {
        "engine": engine_name(side),
        "model": f"{side.model}, life {side.life}" if side.life > 1 else side.model,
        "device": device_name(side),
        "fingerprint": side.fingerprint or UNKNOWN,
        "compile cache": side.cache_state or UNKNOWN,
        "start-up": duration(side.startup_ns),
        "KV tokens": count(side.kv_cache_tokens),
    }


def add_step(table: Table, result: SameStepResult, indent: str = "") -> None:
    a, b = result.step.a.as_figures(), result.step.b.as_figures()
    more_launches = _percent_change(a.get("kernels"), b.get("kernels"))
    more_bytes = _percent_change(a.bytes, b.bytes) if result.bytes_compare else UNKNOWN
    more_flops = _percent_change(a.get("flops"), b.get("flops")) if result.flops_compare else UNKNOWN
    table.add(f"{indent}launches", count(a.get("kernels")), count(b.get("kernels")), more_launches)
    table.add(f"{indent}bytes", marked_bytes(a), marked_bytes(b), more_bytes)
    table.add(f"{indent}FLOPs", figure_cell(a, "flops"), figure_cell(b, "flops"), more_flops)
    for time in result.term_times:
        table.add(f"{indent}time in {'+'.join(time.terms)}", *time_cells(time))


def add_decode_time(table: Table, rank: RankDiff) -> None:
    if rank.decode_time:
        label = f"{rank.decode_time.basis} decode time, batch {rank.decode_time.batch}"
        table.add(label, *time_cells(rank.decode_time), starts_group=True)


def _percent_change(old: int | None, new: int | None) -> str:
    if old is None or new is None:
        return UNKNOWN
    return "" if old == new or not old else f"{new / old - 1:+.2%}"


def time_cells(change: TimeChange) -> list[str]:
    cells = []
    for side in (change.a, change.b):
        noise = "" if side.noise_ns is None else f" ± {duration(side.noise_ns)}"
        cells.append(duration(side.median_ns) + noise)
    if change.noise_percent is None:
        return [*cells, f"{change.percent:+.1f}%, noise unknown"]
    within = ", within noise" if abs(change.percent) <= change.noise_percent else ""
    return [*cells, f"{change.percent:+.1f}% ± {change.noise_percent:.1f}%{within}"]


def served_table(label: str, windows: Windows, rank: RankDiff) -> Table:
    table = Table.of([label], ["A", "B", "change"])
    table.add("window", window_words(windows.a) or "the whole run", window_words(windows.b) or "the whole run")
    for served in rank.served:
        a, b = _served_figures(served.a), _served_figures(served.b)
        for name in a | b:
            old, shown_old = a.get(name, (None, UNKNOWN))
            new, shown_new = b.get(name, (None, UNKNOWN))
            change = f"{new / old - 1:+.1%}" if old and new is not None and new != old else ""
            table.add(f"{served.phase}: {name}", shown_old, shown_new, change)
    return table


def _served_figures(side: ServedSide | None) -> dict[str, tuple[float | None, str]]:
    """Returns each figure's value and text, by its label."""
    if side is None:
        return {"steps": (0, "0")}
    steps, totals = side.steps or 1, side.totals.as_figures()
    sizes = {
        "steps": side.steps,
        "requests a step": ratio(side.requests, steps),
        "tokens a step": ratio(side.tokens, steps),
        "context": ratio(side.context_tokens or None, side.requests),
    }
    figures = {label: (size, count(size)) for label, size in sizes.items()}
    figures["launches a step"] = ratio(totals.get("kernels"), steps), figure_cell(totals, "kernels", steps).text
    figures["bytes a step"] = ratio(totals.bytes, steps), marked_bytes(totals, steps)
    if side.step_ns:
        if side.observed_steps is not None:
            figures["steps slowed by observing"] = side.observed_steps, count(side.observed_steps)
        for name in ("p50", "p99", "max"):
            time_ns = getattr(side.step_ns, name)
            figures[f"step time on the {side.step_ns.clock}, {name}"] = time_ns, duration(time_ns)
    return figures


def _change_sections(result: RankDiffResult, name_width: int) -> Iterator[Section]:
    if result.fusions:
        table = Table.of(["term", "in B", "launches in A's forward", "in B's"])
        for fusion in result.fusions:
            table.add(fusion.term, fusion.verdict, _describe_fusion(fusion.a), _describe_fusion(fusion.b))
        yield Section(None, [table])
    if result.kernels:
        yield changed_kernels_section(result, name_width)
    for phase, rows in groupby(result.rows, lambda row: row.phase):
        yield Section(None, [_row_table(phase, list(rows))])


def _describe_fusion(fusion: Fusion) -> str:
    partners = f", with {'+'.join(fusion.fused_with)}" if fusion.fused_with else ""
    return count(fusion.launches) + partners


def _row_table(phase: str, rows: list[RowChange]) -> Table:
    """Layers that changed alike are one line."""
    folded: dict[tuple[bool, tuple[str, ...]], list[int | None]] = {}
    for row in rows:
        bytes_a, bytes_b = marked_bytes(row.a.as_figures()), marked_bytes(row.b.as_figures())
        cells = ("+".join(row.terms), count(row.a.kernels), count(row.b.kernels), bytes_a, bytes_b)
        folded.setdefault((row.layer is None, cells), []).append(row.layer)
    table = Table.of([f"{phase}: layer", "term"], ["launches A", "B", "bytes A", "B"])
    for (_, shown), layers in folded.items():
        table.add(ranges(layers), *shown)
    return table
