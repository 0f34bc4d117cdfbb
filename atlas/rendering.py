"""Fills the page's templates. As a script, it writes docs/atlas.md again from the CSV files, with no engine."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from atlas.entries import TITLES
from atlas.ledgers import STEPS
from atlas.starts import ROOT
from atlas.tables import ENGINES, entries_of, read_csv

DOCS = ROOT / "docs"
PAGES = Path(__file__).with_name("pages")


def _change(before: int, after: int) -> str:
    return "same" if before == after else f"{after / before - 1:+.1%}"


def render(page: str, **facts: object) -> str:
    loader = FileSystemLoader(PAGES)
    pages = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    return pages.get_template(page).render(steps=STEPS, engines=ENGINES, titles=TITLES, change=_change, **facts)


def atlas_page() -> str:
    entries = entries_of(read_csv(DOCS / "atlas.csv"))
    trials, real_server = read_csv(DOCS / "advice-tried.csv"), read_csv(DOCS / "real-server.csv")
    return render("atlas.md", entries=entries, trials=trials, real_server=real_server)


if __name__ == "__main__":
    (DOCS / "atlas.md").write_text(atlas_page())
