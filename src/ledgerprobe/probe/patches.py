"""Attribute replacements that can all be undone."""

from collections.abc import Callable
from functools import wraps
from inspect import getattr_static, iscoroutinefunction
from types import MethodType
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
        wrapper: Any
        if isinstance(owner, type) and isinstance(held := getattr_static(owner, name), classmethod | staticmethod):
            wrapper = type(held)(wrapper_for(held.__func__))
        elif isinstance(original, MethodType) and original.__self__ is owner:
            wrapper = wrapper_for(original)
            if not isinstance(wrapper, MethodType):
                wrapper = _bound_to(owner, original.__func__, wrapper)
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


def _bound_to(owner: Any, function: Callable[..., Any], wrapper: Callable[..., Any]) -> MethodType:
    """A deep copy of the owner takes a plain function as it is, but binds a method to itself."""

    @wraps(function)
    def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        if instance is owner:
            return wrapper(*args, **kwargs)
        return function(instance, *args, **kwargs)

    @wraps(function)
    async def coroutine_method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await method(instance, *args, **kwargs)

    return MethodType(coroutine_method if iscoroutinefunction(function) else method, owner)
