"""Flattens an engine's settings into text, leaving out what might be a credential."""

import json
import re
from collections.abc import Iterator, Mapping

_SECRET_NAME = re.compile(
    r"(?<![a-z])(key|apikey|token|secret|password|passwd|credentials?|auth|authorization|headers|cookie|signature)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_URL = re.compile(r"(\w+://)(?:[^/\s]*@)?([^?#\s]*)\S*")


def scrub(text: str) -> str:
    """Remove the user, password and query from any URL."""
    return _URL.sub(r"\1\2", text)


def flatten(name: str, value: object) -> dict[str, str]:
    """{"a": {"b": 1}} under "x" gives {"x.a.b": "1"}."""
    return dict(_leaves(name, value))


def _leaves(name: str, value: object) -> Iterator[tuple[str, str]]:
    value = _as_mapping(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item)
    elif isinstance(value, list | tuple):
        # Each item is screened under its own name, in case it holds a mapping.
        items = [text for item in value for _, text in _leaves(name, item)]
        if items or not value:
            yield name, f"[{', '.join(items)}]"
    elif value is None or isinstance(value, bool | int | float) or not _SECRET_NAME.search(name):
        yield name, scrub(str(value))


def _as_mapping(value: object) -> object:
    """Engines also spell a mapping as JSON text, or as a list of pairs."""
    if isinstance(value, str) and value.startswith("{"):
        try:
            return json.loads(value)
        except ValueError:
            return value
    if isinstance(value, list | tuple) and value and all(_is_named_pair(item) for item in value):
        return dict(value)
    return value


def _is_named_pair(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
