"""A report for the terminal."""

from collections.abc import Iterator
from itertools import groupby

from rich.console import Console

from ledgerprobe.analysis.cache_state import explain_miss
from ledgerprobe.analysis.report import RankReport, Report
from ledgerprobe.analysis.rows import RowKey, divisor
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures
from ledgerprobe.ledger.step import NO_WINDOW, Tally
from ledgerprobe.outputs import text
from ledgerprobe.outputs.text import count, duration, layer_label, plural, say, scaled

_HEADINGS = ("engine's\nlaunches", "engine's\nweights", "engine's\nactivations", "engine's\nKV", "model's\nFLOPs")
_Rows = list[tuple[RowKey, Figures]]


def print_report(report: Report, rows: dict[RowKey, Figures], by: str, per: str, output: Console) -> None:
    for rank in report.ranks:
        _print_rank(rank, output)
        own = [row for row in rows.items() if row[0].rank == rank.log.rank]
        for phase, in_phase in groupby(own, lambda row: row[0].phase):
            tally = report.phases[rank.log.rank, phase]
            say(output)
            say(output, f"{phase}, per {per}", "bold")
            say(output, _describe_steps(tally), "dim")
            _print_rows(report, list(in_phase), by, per, output)
        say(output)
    if rows:
        say(output, "Launches count operators and compiled kernels. Bytes are derived from operands.", "dim")
        say(output, "Folded layers show one layer's figures.  ~ estimated  + partial  - unknown", "dim")
    for warning in report.warnings:
        say(output, f"warning: {warning}", "yellow")


def _print_rank(rank: RankReport, output: Console) -> None:
    worker = rank.log.worker
    engine = " ".join(filter(None, (worker.engine, worker.engine_version)))
    say(output, f"{worker.model} on {engine}, {worker.device}, rank {rank.log.rank}", "bold")
    for label, value in _rank_facts(rank):
        say(output, f"  {label:<14} {value}")


def _rank_facts(rank: RankReport) -> Iterator[tuple[str, str]]:
    if startup := rank.log.startup:
        cache, settings = startup.cache, startup.settings
        yield "compile cache", f"{rank.cache.state}: {rank.cache.reason}"
        if why := explain_miss(cache):
            yield "why", why
        stages = {"weights": startup.weights_ns}
        if cache:
            stages |= {
                "torch.compile": cache.compile_ns,
                "cache load": cache.load_ns if cache.artifacts_loaded else None,
            }
        parts = "".join(f", {name} {duration(time)}" for name, time in stages.items() if time)
        yield "start-up", f"{duration(startup.wall_ns)} measured{parts}"
        if startup.kv_cache_tokens is not None:
            yield "KV capacity", plural(startup.kv_cache_tokens, "token")
        fusions = [name.removeprefix("fusion.") for name, on in settings.items() if "fusion." in name and on == "True"]
        graphs = settings.get("cudagraph_mode", "unknown").lower()
        yield "settings", f"CUDA graphs: {graphs}; fusion passes: {', '.join(fusions) or 'none'}"
    yield "fingerprint", rank.fingerprint or text.UNKNOWN
    by_share: dict[str, list[int]] = {}
    for layer in rank.weights:
        by_share.setdefault("100%" if layer.share == 1 else f"{min(layer.share, 0.999):.1%}", []).append(layer.layer)
    if by_share:
        yield "weights seen", "; ".join(f"{share} in layers {layer_label(at)}" for share, at in by_share.items())


def _describe_steps(tally: Tally) -> str:
    tokens, requests, context = (
        count(value / tally.count) for value in (tally.tokens, tally.requests, tally.context_tokens[NO_WINDOW])
    )
    means = (
        f"tokens {tokens}, requests {requests}, context {context}, host time {duration(tally.wall_ns / tally.count)}"
    )
    return f"{plural(tally.count, 'step')}; on average {means}"


def _print_rows(report: Report, rows: _Rows, by: str, per: str, output: Console) -> None:
    labels = {"layer": ["layer", "term"], "term": ["term"], "kernel": ["launch", "term"]}[by]
    table = text.new_table(labels, (*_HEADINGS, "share of\nbytes"))
    whole = Figures()
    for _, figures in rows:
        whole.add(figures)

    for layers, block in _fold(rows):
        for index, (at, figures) in enumerate(block):
            first = {"layer": ["" if index else layer_label(layers)], "term": [], "kernel": [at.name or ""]}[by]
            share = text.UNKNOWN
            if figures.bytes is not None and whole.bytes:
                share = f"{len(layers) * figures.bytes / whole.bytes:.1%}"
            text.add_row(table, [*first, "+".join(at.terms), *_cells(figures, divisor(report, at, per)), share])
        table.add_section()
    for unit in (per, "token" if per == "step" else "step"):
        label = [""] * (len(labels) - 1) + [f"per {unit}"]
        text.add_row(table, [*label, *_cells(whole, divisor(report, rows[0][0], unit)), ""], "bold")
    output.print(table)


def _fold(rows: _Rows) -> list[tuple[list[int | None], _Rows]]:
    """Layers whose rows are identical become one block."""
    blocks: dict[object, tuple[list[int | None], _Rows]] = {}
    for position, (layer, grouped) in enumerate(groupby(rows, lambda row: row[0].layer)):
        block = list(grouped)
        content = tuple((at.terms, at.name, *figures.values.items(), *figures.basis.items()) for at, figures in block)
        blocks.setdefault(position if layer is None else content, ([], block))[0].append(layer)
    return list(blocks.values())


def _cells(figures: Figures, per: int) -> Iterator[str]:
    for column in ("kernels", *BYTE_COLUMNS, "flops"):
        value = figures.get(column)
        if value is None:
            yield text.UNKNOWN
            continue
        shown = count(value / per) if column == "kernels" else scaled(value / per, "" if column == "flops" else "B")
        yield "~" * (figures.basis.get(column) == "estimated" and value > 0) + shown + "+" * (column in figures.partial)
