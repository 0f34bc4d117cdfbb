"""`ledgerprobe explain`"""

from pathlib import Path

import click

from ledgerprobe.cli.common import BATCH, LIFE, PATH, formats
from ledgerprobe.cli.requests import check_request_options, explain_request
from ledgerprobe.cli.streams import utf8_output
from ledgerprobe.errors import InputError
from ledgerprobe.store.records.step import PHASES


@click.command()
@click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN...|TRACE")
@click.option("--layer", type=int, metavar="N", help="The launches of this layer.")
@click.option("--term", metavar="T", help="The launches of this term, such as routing.")
@click.option("--kernel", metavar="TEXT", help="The launches with this in their name, or in their kernels'.")
@click.option("--phase", type=click.Choice(PHASES), help="In a step of this phase.  [default: the commonest]")
@click.option("--batch", type=BATCH, metavar="N", help="In a step of this many requests.")
@click.option("--step", metavar="T", help="In the step at this time, as `report --by step` gives it.")
@click.option("--request", metavar="ID", help="Instead, where the time of the request with this id went.")
@click.option("--rank", type=int, metavar="N", help="On this rank.  [default: the first that has them]")
@LIFE
@formats("json", "markdown")
def explain(
    runs: tuple[Path, ...],
    layer: int | None,
    term: str | None,
    kernel: str | None,
    phase: str | None,
    batch: int | None,
    step: str | None,
    request: str | None,
    rank: int | None,
    life: int | None,
    format_: str,
) -> None:
    """Show a step's launches in order, with their operands, bytes and call sites."""
    from ledgerprobe.analysis.explain.result import Question, explain_result
    from ledgerprobe.analysis.report.kernel_names import LONGEST_NAME
    from ledgerprobe.cli.opening import open_run
    from ledgerprobe.ledger.figures import TERMS
    from ledgerprobe.render import terminal
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.markdown import markdown
    from ledgerprobe.render.tables.explain import explain_sections
    from ledgerprobe.sources.ledgers import ledgers_of

    if request is not None:
        others = {
            "--layer": layer,
            "--term": term,
            "--kernel": kernel,
            "--phase": phase,
            "--batch": batch,
            "--step": step,
        }
        check_request_options(format_, others)
        explain_request(runs, request, rank, life, format_)
        return
    if term is not None and term not in TERMS:
        raise InputError(f"--term {term}: is not a term; the terms are {', '.join(TERMS)}")
    if step is not None and (phase or batch):
        raise InputError("--step: names one step, so it takes no --phase or --batch")
    question = Question(layer, term, kernel, phase, rank, batch, step)
    result = explain_result(ledgers_of(open_run(runs, life)), question, fold=format_ != "json")
    if format_ == "json":
        print(as_json(result.document()))
    elif format_ == "markdown":
        print(markdown(explain_sections(result, question.names_launches, LONGEST_NAME)), file=utf8_output())
    else:
        terminal.show(explain_sections(result, question.names_launches, terminal.name_width()))
