"""Hooks for the time before there is a probe. They stay for good, and take arguments by name."""

import inspect
import sys
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

from ledgerprobe.adapter import Hooks, is_probed

_hooks = Hooks()


class StartupCall(NamedTuple):
    arguments: dict[str, Any]  # by name, since their order changes between versions
    started_ns: int


def engine_version() -> str | None:
    return getattr(sys.modules.get("tensorrt_llm"), "__version__", None)


def around(
    owner: Any,
    name: str,
    before: Callable[[StartupCall], None] | None = None,
    after: Callable[[StartupCall], None] | None = None,
) -> bool:
    """Does nothing unless a run directory is named. Returns False if `owner` lacks the function."""
    held = inspect.getattr_static(owner, name, None)
    function: Any = held.__func__ if isinstance(held, classmethod) else held
    if not inspect.isfunction(function):
        return False
    signature, started_ns = inspect.signature(function), 0

    def begin(*args: Any, **kwargs: Any) -> None:
        nonlocal started_ns
        started_ns = perf_counter_ns()
        if before:
            before(StartupCall(signature.bind_partial(*args, **kwargs).arguments, started_ns))

    def end(_result: Any, /, *args: Any, **kwargs: Any) -> None:
        if after:
            after(StartupCall(signature.bind_partial(*args, **kwargs).arguments, started_ns))

    return not is_probed() or _hooks.add(owner, name, begin, end)
