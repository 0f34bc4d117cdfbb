"""Hooks for the time before there is a probe to turn off."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from time import perf_counter_ns
from typing import Any, NamedTuple

from ledgerprobe.probe.messages import say


class Call(NamedTuple):
    arguments: dict[str, Any]  # by name, since their order changes between versions
    started_ns: int


def engine_version() -> str | None:
    return getattr(sys.modules.get("tensorrt_llm"), "__version__", None)


def around(
    owner: Any, name: str, before: Callable[[Call], None] | None = None, after: Callable[[Call], None] | None = None
) -> bool:
    """For good, and once however often it is asked. Returns False if `owner` lacks the function."""
    held = inspect.getattr_static(owner, name, None)
    original: Any = held.__func__ if isinstance(held, classmethod) else held
    if not inspect.isfunction(original):
        return False
    if getattr(original, "_probed", False):
        return True

    def safely(action: Callable[[Call], None] | None, args: Any, kwargs: Any, started_ns: int) -> None:
        try:
            if action:
                action(Call(inspect.signature(original).bind_partial(*args, **kwargs).arguments, started_ns))
        except Exception as error:
            say(f"cannot attach to TensorRT-LLM's {original.__qualname__}; the engine is unaffected ({error!r})")

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        started_ns = perf_counter_ns()
        safely(before, args, kwargs, started_ns)
        result = original(*args, **kwargs)
        safely(after, args, kwargs, started_ns)
        return result

    vars(hooked)["_probed"] = True
    setattr(owner, name, classmethod(hooked) if isinstance(held, classmethod) else hooked)
    return True
