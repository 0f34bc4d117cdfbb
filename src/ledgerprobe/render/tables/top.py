"""What a frame of `top` shows."""

from collections.abc import Iterator
from typing import NamedTuple

from ledgerprobe.analysis.results.steps import PhaseSums
from ledgerprobe.analysis.results.top import TopResult
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures, summed
from ledgerprobe.render.tables.blocks import Block, Lines, Section, Table
from ledgerprobe.render.tables.ledger import COLUMNS, figure_cell
from ledgerprobe.render.tables.ranks import describe_worker
from ledgerprobe.render.tables.shares import Shares
from ledgerprobe.render.text import UNKNOWN, count, duration, plural, ranges, ratio, scaled

_COLUMNS = ("kernels", *BYTE_COLUMNS, "flops", "device_ns")
_BAR = 8
_LONGEST_LABEL = 22
_OBSERVED_TO_MENTION = 0.01
_LEGEND = "Times are measured, bytes derived.  ~ estimated or sampled  * from config  + partial"
KEYS = "q quit   r next rank   p next phase   b by term or layer"


class _Line(NamedTuple):
    label: str
    layers: int
    figures: Figures


def top_sections(top: TopResult | None, fewer_rows: int = 0) -> Iterator[Section]:
    """The smallest rows are summed, if the ledger must have fewer."""
    if top is None:
        yield Section(None, [Lines(["waiting for an engine to load its model"])])
        return
    worker = top.worker
    life = f", life {worker.life}" if worker.life > 1 else ""
    yield Section(describe_worker(worker, [worker.rank]) + life, [_rank_table(top)])
    notes = [f"warning: {warning}" for warning in top.warnings]
    if worker.layers_started:
        notes.insert(0, f"scaled from {worker.layers_started} layers to the model's {top.depth}, so no time is shown")
    if top.sums is None:
        step = f"{top.phase} step" if top.phase else "step"
        yield Section(None, [Lines([f"rank {worker.rank} has run no {step} yet"]), Lines(notes, "warning")])
        return
    period = "the whole run" if top.seconds is None else f"the last {top.seconds:.0f} s"
    unit = f"per step, over {plural(top.sums.steps, 'step')} in {period}" if top.sums.steps else "in all"
    whole = summed(row.figures for row in top.by_term)
    blocks: list[Block] = [
        _ledger_table(top, top.sums, whole, fewer_rows),
        Lines([_rates(top.sums, whole)]),
        Lines([_LEGEND], "quiet"),
        Lines(notes, "warning"),
    ]
    yield Section(f"rank {worker.rank}, {top.phase}, {unit}", blocks)


def _rank_table(top: TopResult) -> Table:
    has_host = any(rank.host_ns for rank in top.ranks)
    times = ["GPU step", "on host"] if has_host else ["step"]
    table = Table.of(["rank", "state", "cache"], ["steps", "steps/s", "tokens/s", "batch", *times])
    table.spare = ["steps", "steps/s", "batch", "on host"]
    for rank in top.ranks:
        counts = map(count, [rank.steps, rank.steps_per_second, rank.tokens_per_second, rank.batch])
        cells = [str(rank.rank), rank.state, rank.cache_state or UNKNOWN, *counts, duration(rank.step_ns)]
        cells += [duration(rank.host_ns)] * has_host
        table.add(*cells, is_strong=rank.rank == top.worker.rank and len(top.ranks) > 1)
    return table


def _rates(sums: PhaseSums, whole: Figures) -> str:
    mark = "" if whole.is_whole(*BYTE_COLUMNS) else "+"
    facts = []
    if whole.bytes is not None and sums.tokens:
        facts.append(f"{scaled(whole.bytes / sums.tokens, 'B')}{mark} a token")
    if whole.bytes is not None and sums.steps and (device_ns := sums.mean_device_ns):
        facts.append(f"{scaled(1e9 * whole.bytes / sums.steps / device_ns, 'B/s')}{mark} of the device's time")
    in_graphs = ratio(whole.get("graph_kernels"), whole.get("kernels"))
    if in_graphs is not None:
        facts.append(f"{in_graphs:.0%} of launches in CUDA graphs")
    observed = ratio(sums.observed_steps, sums.steps) or 0
    if sums.observed_ns and observed >= _OBSERVED_TO_MENTION:
        facts.append(f"{observed:.0%} of steps slowed by observing")
    return ", ".join(facts)


def _ledger_table(top: TopResult, sums: PhaseSums, whole: Figures, fewer_rows: int) -> Table:
    is_timed = bool(whole.get("device_ns"))
    shares = Shares(((row.terms, row.figures) for row in top.by_term), is_timed)
    lines = _lines(top)
    if top.by == "term" or fewer_rows:
        lines.sort(key=lambda line: -((line.figures.get("device_ns") if is_timed else line.figures.bytes) or 0))
    kept = max(len(lines) - fewer_rows - 1, 1)
    if len(lines) > kept + 1:
        rest = lines[kept:]
        lines[kept:] = [_Line(f"{len(rest)} more", 1, summed(line.figures for line in rest))]

    columns = [column for column in _COLUMNS if whole.get(column) or column in BYTE_COLUMNS]
    table = Table.of([top.by], [*(COLUMNS[column].short for column in columns), f"share of {shares.measure}"])
    table.spare = ["FLOPs", "KV", "activations", "weights", "launches"]
    steps = sums.steps or 1
    for label, layers, figures in lines:
        share = shares.of(figures)
        bar = UNKNOWN if share is None else f"{'█' * round(share * _BAR)} {shares.cell(figures):>5}"
        if len(label) > _LONGEST_LABEL:
            label = label[: _LONGEST_LABEL - 1] + "…"
        table.add(label, *(figure_cell(figures, column, layers * steps) for column in columns), bar)
    totals = [figure_cell(whole, column, steps) for column in columns]
    table.add("per step" if sums.steps else "in all", *totals, is_strong=True)
    return table


def _lines(top: TopResult) -> list[_Line]:
    if top.by == "term":
        return [_Line("+".join(row.terms), 1, row.figures) for row in top.by_term]
    lines = []
    for row in top.by_layer:
        label = ranges(row.layers) or "outside"
        lines.append(_Line(f"{label} each" if len(row.layers) > 1 else label, len(row.layers), row.figures))
    return lines
