"""`ledgerprobe report`"""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ledgerprobe.cli.common import LIFE, PATH, formats, tell
from ledgerprobe.cli.requests import check_request_options, show_sections
from ledgerprobe.cli.streams import utf8_output
from ledgerprobe.errors import InputError
from ledgerprobe.store.records.step import PHASES

if TYPE_CHECKING:
    from ledgerprobe.analysis.report.ranks import Report
    from ledgerprobe.analysis.results.steps import Per
    from ledgerprobe.ledger.ledger import RunLedgers


@click.command()
@click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN...|TRACE")
@click.option(
    "--by", type=click.Choice(["layer", "term", "kernel", "step", "request"]), default="layer", show_default=True
)
@click.option("--since", metavar="T", help="From this time: 90s or 5m into the run, -5m from its end, or ISO 8601.")
@click.option("--until", metavar="T", help="Up to this time.")
@click.option("--phase", type=click.Choice(PHASES), help="Only this phase.")
@click.option("--rank", type=int, metavar="N", help="Only this rank.")
@LIFE
@click.option("--layer", type=int, metavar="N", help="Only this layer. With --by kernel, its launches in order.")
@click.option("--per", type=click.Choice(["step", "token"]), help="[default: step in a table, else the whole run]")
@click.option("--timed", is_flag=True, help="Only the steps that --kernel-timing timed, so that no time is estimated.")
@formats("json", "csv", "html", "markdown", "perfetto", "folded")
@click.option(
    "--weight",
    type=click.Choice(["bytes", "time"]),
    help="What --format folded counts.  [default: time where it is known, else bytes]",
)
def report(
    runs: tuple[Path, ...],
    by: str,
    since: str | None,
    until: str | None,
    phase: str | None,
    rank: int | None,
    life: int | None,
    layer: int | None,
    per: "Per | None",
    timed: bool,
    format_: str,
    weight: str | None,
) -> None:
    """Print the ledger of a run or a recording. Name each node's directory if it spans several."""
    from ledgerprobe.analysis.report.gpu_use import gpu_counters
    from ledgerprobe.analysis.report.ranks import build_report
    from ledgerprobe.cli.opening import open_run
    from ledgerprobe.sources.ledgers import ledgers_of
    from ledgerprobe.store.gpu_counters import read_spans

    _check_options(format_, by, layer, per, weight)
    if by == "request":
        check_request_options(format_, {"--layer": layer, "--phase": phase, "--per": per, "--timed": timed or None})
    run = open_run(runs, life)
    if timed:
        if not any(log.timed.totals.steps.phases for log in run.ranks):
            raise InputError(f"{runs[0]}: has no timed step; record with `ledgerprobe run --kernel-timing`")
        for log in run.ranks:
            log.keep_timed_steps()
    ledgers = ledgers_of(run, since, until)
    chosen = build_report(ledgers, rank, phase, layer)
    if not timed:  # The counters cannot tell the timed steps from those between them.
        spans = {log.rank: read_spans(log.directory, log.worker) for log in run.ranks}
        chosen = replace(chosen, gpu_counters=gpu_counters(ledgers.ranks, spans, rank))
    if (by == "step" or format_ == "perfetto") and chosen.axis is None:
        raise InputError(f"{runs[0]}: has no steps in time, as a plan or a summary has none")
    if by == "request":
        _print_requests(ledgers, chosen, format_)
    elif format_ in ("table", "markdown"):
        _print_tables(chosen, format_, by, layer, per or "step")
    elif format_ in ("json", "csv"):
        _print_data(chosen, format_, by, layer, per or "run")
    elif format_ == "html":
        from ledgerprobe.analysis.explain.page import page_launches
        from ledgerprobe.analysis.report.result import page_result
        from ledgerprobe.render.html.report import report_page

        page = page_result(chosen)
        print(report_page(page, page_launches(chosen, page)))
    elif format_ == "perfetto":
        from ledgerprobe.analysis.timeline.result import trace_result
        from ledgerprobe.render.perfetto.timeline import write_trace

        _tell_beside(chosen, write_trace(trace_result(chosen, layer), sys.stdout))
    else:
        from ledgerprobe.analysis.report.result import stacks_results
        from ledgerprobe.render.folded import folded_stacks

        stacks = folded_stacks(stacks_results(chosen, by), weight, per or "run")
        print("\n".join(stacks.lines), file=utf8_output())
        _tell_beside(chosen, stacks.notes)


def _check_options(format_: str, by: str, layer: int | None, per: str | None, weight: str | None) -> None:
    if by == "step" and layer is not None:
        raise InputError("--layer: --by step shows whole steps")
    if weight and format_ != "folded":
        raise InputError("--weight: is for --format folded")
    if by == "step" and format_ == "folded":
        raise InputError("--by step: a flame graph sums its steps; --format perfetto shows each")
    if per and format_ == "perfetto":
        raise InputError("--per: a trace shows each step as it ran")


def _print_tables(chosen: "Report", format_: str, by: str, layer: int | None, per: "Per") -> None:
    from ledgerprobe.analysis.report.kernel_names import LONGEST_NAME
    from ledgerprobe.analysis.report.result import report_result
    from ledgerprobe.analysis.timeline.result import steps_result
    from ledgerprobe.render import terminal
    from ledgerprobe.render.markdown import LONGEST_COMMENT, markdown
    from ledgerprobe.render.tables.report import report_sections
    from ledgerprobe.render.tables.steps import steps_sections

    if by == "step":
        sections = steps_sections(steps_result(chosen))
    else:
        result = report_result(chosen, by, in_launch_order=layer is not None, fold=True)
        sections = report_sections(result, per, terminal.name_width() if format_ == "table" else LONGEST_NAME)
    if format_ == "table":
        terminal.show(sections)
        return
    page = markdown(sections)
    print(page, file=utf8_output())
    if len(page) > LONGEST_COMMENT:
        tell("this is too long for a comment on GitHub; --by term, --phase or --rank makes it shorter")


def _print_requests(ledgers: "RunLedgers", chosen: "Report", format_: str) -> None:
    from ledgerprobe.analysis.report.result import report_result
    from ledgerprobe.analysis.requests.result import RunRequests
    from ledgerprobe.render.csv import write_csv
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.tables.records import request_records
    from ledgerprobe.render.tables.requests import requests_sections

    requests = RunRequests(ledgers, chosen)
    if format_ == "json":
        document = report_result(chosen, "layer", in_launch_order=False, fold=False).document("run")
        document.requests, document.warnings = requests.every_request(), [*requests.warnings, *document.warnings]
        print(as_json(document))
    elif format_ == "csv":
        write_csv(request_records(requests.every_request()), utf8_output())
        _tell_beside(chosen, requests.warnings)
    else:
        show_sections(requests_sections(requests.summary()), format_)


def _print_data(chosen: "Report", format_: str, by: str, layer: int | None, per: "Per") -> None:
    from ledgerprobe.analysis.report.result import report_result
    from ledgerprobe.analysis.timeline.result import every_step
    from ledgerprobe.render.csv import write_csv
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.tables.findings import finding_lines
    from ledgerprobe.render.tables.records import report_records, step_records

    result = report_result(chosen, "layer" if by == "step" else by, in_launch_order=layer is not None, fold=False)
    if format_ == "json":
        document = result.document(per)
        if by == "step":
            document.steps = every_step(chosen)
        print(as_json(document))
    else:
        write_csv(step_records(every_step(chosen)) if by == "step" else report_records(result, per), utf8_output())
        _tell_beside(chosen, finding_lines(rank.advice for rank in result.ranks if rank.advice))


def _tell_beside(chosen: "Report", notes: Iterable[str]) -> None:
    """Says on standard error what a format for programs has no room for."""
    failed = (
        f"rank {rank.rank}: {check.in_words}" for rank in chosen.ranks for check in rank.checks if not check.holds
    )
    for message in (*notes, *failed, *chosen.warnings):
        tell(message)
    worker = chosen.ranks[0].worker
    if worker.emulated:
        tell(f"this ran on an {worker.device_label}; not real: {worker.not_real}")
