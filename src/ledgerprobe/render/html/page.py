"""Renders a page that needs nothing else, and in which every name stays text."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ledgerprobe import __version__
from ledgerprobe.render.text import printable

_SCRIPTS = ("page.js", "tables.js", "launches.js")


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("ledgerprobe.render.html"),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    templates = files(__package__) / "templates"
    style = (templates / "page.css").read_text("utf-8")
    script = "\n".join((templates / name).read_text("utf-8") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": Markup(style), "script": Markup(script), "script_digest": digest, "version": __version__}
    # As ASCII, the page survives a shell that redirects it in another encoding.
    return environment.get_template(template).render(**assets, **values).encode("ascii", "xmlcharrefreplace").decode()
