"""Attribute replacements that can all be undone."""

from collections.abc import Callable
from typing import Any

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self.placed: list[tuple[Any, str, Any, Any]] = []
        self.missing: list[str] = []  # what was to be wrapped, and is not there
        self._lifted: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper_for: Callable[[Any], Any]) -> bool:
        """Replace `owner.name` with `wrapper_for(owner.name)`. Returns False if there is no such attribute."""
        original = getattr(owner, name, None)
        if original is None:
            self.missing.append(name)
            return False
        own = vars(owner).get(name, _INHERITED)
        wrapper = wrapper_for(original)
        setattr(owner, name, wrapper)
        self.placed.append((owner, name, own, wrapper))
        return True

    def lift(self) -> None:
        """Undo, until `restore`."""
        while self.placed:
            owner, name, own, wrapper = patch = self.placed.pop()
            if owner.__dict__.get(name) is wrapper:  # or else someone has wrapped it, and theirs must stay
                self._lifted.append(patch)
                _put(owner, name, own)

    def restore(self) -> None:
        while self._lifted:
            owner, name, own, wrapper = patch = self._lifted.pop()
            if owner.__dict__.get(name, _INHERITED) is own:  # or else someone has put a method of theirs there
                _put(owner, name, wrapper)
                self.placed.append(patch)

    def undo(self) -> None:
        self.lift()
        self._lifted.clear()


def _put(owner: Any, name: str, value: Any) -> None:
    """Straight into an object's dictionary, as `torch.nn.Module.__setattr__` is slow. A class's is read-only."""
    if type(own := owner.__dict__) is not dict:
        if value is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    elif value is _INHERITED:
        del own[name]
    else:
        own[name] = value
