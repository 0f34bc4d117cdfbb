"""Attribute replacements that can all be undone."""

from collections.abc import Callable
from inspect import getattr_static
from typing import Any

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self.placed: list[tuple[Any, str, Any, Any]] = []  # the owner, the name, what it held itself, and our wrapper

    def wrap(self, owner: Any, name: str, wrapper_for: Callable[[Any], Any]) -> bool:
        """Replace `owner.name` with `wrapper_for(owner.name)`. Returns False if there is no such attribute."""
        original = getattr(owner, name, None)
        if original is None:
            return False
        if isinstance(owner, type) and isinstance(held := getattr_static(owner, name), classmethod | staticmethod):
            wrapper = type(held)(wrapper_for(held.__func__))
        else:
            wrapper = wrapper_for(original)
        own = vars(owner).get(name, _INHERITED)
        setattr(owner, name, wrapper)
        self.placed.append((owner, name, own, wrapper))
        return True

    def undo(self) -> None:
        while self.placed:
            owner, name, own, wrapper = self.placed.pop()
            if vars(owner).get(name) is not wrapper:  # someone has wrapped it since, and theirs must stay
                continue
            if own is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, own)
