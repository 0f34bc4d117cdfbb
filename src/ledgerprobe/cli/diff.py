"""`ledgerprobe diff`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ledgerprobe.cli.common import BATCH, CONTEXT, PATH, formats, tell
from ledgerprobe.cli.streams import utf8_output
from ledgerprobe.errors import CheckFailed, InputError

if TYPE_CHECKING:
    from ledgerprobe.analysis.compare.diff import Diff


@click.command()
@click.argument("run_a", type=PATH)
@click.argument("run_b", type=PATH)
@click.option(
    "--by",
    type=click.Choice(["term", "kernel"]),
    help="Set the runs side by side, with a row for each term or fusion, or for each kernel.",
)
@click.option("--batch", type=BATCH, metavar="N", help="Compare decode steps of this many requests.")
@click.option("--context", type=CONTEXT, metavar="N", help="Compare at this context length.")
@click.option(
    "--life",
    "lives",
    type=click.IntRange(min=1),
    multiple=True,
    metavar="N",
    help="Of engines that started again: once for both runs, or twice for A and B.  [default: the last]",
)
@click.option(
    "--window",
    "windows",
    multiple=True,
    metavar="SINCE..UNTIL",
    help="Only the steps between two times, as in 5m..6m or -1m..: once for both runs, or twice for A and B.",
)
@click.option(
    "--fail-on",
    multiple=True,
    metavar="kernels|bytes=PCT|time=PCT",
    help="Exit with 1 if B's kernels differ, or its bytes or time grew by more than PCT. Repeatable.",
)
@formats("json", "html", "markdown", "csv")
def diff(
    run_a: Path,
    run_b: Path,
    by: str | None,
    batch: int | None,
    context: int | None,
    lives: tuple[int, ...],
    windows: tuple[str, ...],
    fail_on: tuple[str, ...],
    format_: str,
) -> None:
    """Compare two runs, or two windows of one, at the same batch and context."""
    from ledgerprobe.analysis.compare.diff import diff_runs
    from ledgerprobe.analysis.compare.gates import failures, left_out, parse_gate
    from ledgerprobe.cli.opening import open_run
    from ledgerprobe.sources.ledgers import ledgers_of
    from ledgerprobe.store.windows import edges_of

    gates = [parse_gate(gate) for option in fail_on for gate in option.split(",")]
    for option, given in (("--life", lives), ("--window", windows)):
        if len(given) > 2:
            raise InputError(f"{option}: give it once for both runs, or twice for A and B")
    edges = [edges_of(windows[0]), edges_of(windows[-1])] if windows else [(None, None), (None, None)]
    life_a, life_b = (lives[0], lives[-1]) if lives else (None, None)
    before, after = open_run([run_a], life_a), open_run([run_b], life_b)
    result = diff_runs(ledgers_of(before, *edges[0]), ledgers_of(after, *edges[1]), batch, context)
    failed = [failure for gate in gates for failure in failures(result, gate)]
    changes = _print(result, failed, by, format_)
    if failed:
        names = f". {' '.join(changes)}" if changes and any(gate.measure == "kernels" for gate in gates) else ""
        raise CheckFailed(f"the gate failed: {'; '.join(failed)}{names}")
    gaps = left_out(result, gates)
    if gaps:
        tell(f"the gate passed, but did not compare: {'; '.join(gaps)}")


def _print(compared: "Diff", failed: list[str], by: str | None, format_: str) -> list[str]:
    """Returns the sentences that name the kernels which changed."""
    from ledgerprobe.analysis.compare.result import diff_page_result, diff_result
    from ledgerprobe.render import terminal
    from ledgerprobe.render.csv import write_csv
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.markdown import markdown
    from ledgerprobe.render.tables.diff import change_sentences, diff_sections, gate_section, headline
    from ledgerprobe.render.tables.diff_kernels import kernel_records
    from ledgerprobe.render.tables.records import diff_records

    if format_ == "html":
        from ledgerprobe.render.html.diff import diff_page

        page = diff_page_result(compared, failed)
        print(diff_page(page))
        return change_sentences(page.diff)
    result = diff_result(compared, failed, fold=format_ in ("table", "markdown"))
    if format_ == "json":
        print(as_json(result.document(by_kernel=by == "kernel")))
    elif format_ == "csv":
        write_csv(kernel_records(result) if by == "kernel" else diff_records(result), utf8_output())
        for note in (headline(result), *(f"not compared: {gap}" for gap in result.not_compared), *result.warnings):
            tell(note)
    elif format_ == "markdown":
        sections = list(diff_sections(result, by, is_comment=True))
        sections.insert(1, gate_section(result))
        print(markdown(sections), file=utf8_output())
    else:
        terminal.show(diff_sections(result, by, terminal.name_width()))
    return change_sentences(result)
