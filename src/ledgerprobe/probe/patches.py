"""Attribute replacements that can all be undone."""

from collections.abc import Callable
from typing import Any

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper_for: Callable[[Any], Any]) -> bool:
        """Replace `owner.name` with `wrapper_for(owner.name)`. Returns False if there is no such attribute."""
        original = getattr(owner, name, None)
        if original is None:
            return False
        own = vars(owner).get(name, _INHERITED)
        wrapper = wrapper_for(original)
        setattr(owner, name, wrapper)
        self._undo.append((owner, name, own, wrapper))
        return True

    def undo(self) -> None:
        while self._undo:
            owner, name, own, wrapper = self._undo.pop()
            if vars(owner).get(name) is not wrapper:
                continue  # someone has wrapped our wrapper, and theirs must stay
            if own is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, own)
