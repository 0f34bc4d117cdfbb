"""`ledgerprobe explain --request`, and what `report --by request` shares with it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ledgerprobe.cli.streams import utf8_output
from ledgerprobe.errors import InputError

if TYPE_CHECKING:
    from ledgerprobe.render.tables.blocks import Section


def check_request_options(format_: str, options: Mapping[str, object]) -> None:
    """`options` has those that make no sense for requests, each with None unless it was given."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name}: does not apply to requests, each of which is shown whole")
    if format_ not in ("table", "markdown", "json", "csv"):
        raise InputError(f"--format {format_}: does not show requests")


def show_sections(sections: Iterable["Section"], format_: str) -> None:
    from ledgerprobe.render import terminal
    from ledgerprobe.render.markdown import markdown

    if format_ == "table":
        terminal.show(sections)
    else:
        print(markdown(sections), file=utf8_output())


def explain_request(runs: Sequence[Path], request_id: str, rank: int | None, life: int | None, format_: str) -> None:
    from ledgerprobe.analysis.report.ranks import build_report
    from ledgerprobe.analysis.requests.result import RunRequests
    from ledgerprobe.cli.opening import open_run
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.tables.requests import explain_request_sections
    from ledgerprobe.sources.ledgers import ledgers_of

    ledgers = ledgers_of(open_run(runs, life))
    result = RunRequests(ledgers, build_report(ledgers, rank)).explain(request_id)
    if format_ == "json":
        print(as_json(result))
    else:
        show_sections(explain_request_sections(result), format_)
