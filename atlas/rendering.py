"""Fills the pages' templates."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from atlas.entries import TITLES
from atlas.ledgers import STEPS
from atlas.tables import ENGINES


def _change(before: int, after: int) -> str:
    return "same" if before == after else f"{after / before - 1:+.1%}"


def render(page: str, **facts: object) -> str:
    loader = FileSystemLoader(Path(__file__).with_name("pages"))
    pages = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    return pages.get_template(page).render(steps=STEPS, engines=ENGINES, titles=TITLES, change=_change, **facts)
