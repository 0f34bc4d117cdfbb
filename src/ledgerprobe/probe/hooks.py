"""The one way in which an adapter wraps an engine's calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from time import perf_counter_ns
from typing import Any

from ledgerprobe.probe.messages import cause_of, say
from ledgerprobe.probe.patches import Patches

Callback = Callable[..., object]


def _say_so(error: Exception) -> None:
    say(f"cannot attach; the engine is unaffected ({cause_of(error)})")


class Hooks:
    """Runs callbacks around calls, whose arguments, results and exceptions pass through unchanged.

    An exception in a callback goes to `on_failure`, and never reaches the engine.
    """

    def __init__(self, on_failure: Callable[[Exception], object] = _say_so) -> None:
        self.missing: list[str] = []  # the names that `add` did not find
        self.spent_ns = 0  # in callbacks
        self._on_failure = on_failure
        self._patches = Patches()

    def add(
        self,
        owner: Any,
        name: str,
        before: Callback | None = None,
        after: Callback | None = None,
        on_error: Callback | None = None,
        around_block: bool = False,
    ) -> bool:
        """Hook `owner.name`, unless these hooks already do. Returns False if `owner` is None or lacks it.

        `before` gets the call's arguments, `after` its result and then its arguments, and `on_error` its exception.
        With `around_block` the call makes a context manager, and the callbacks run around its `with` block.
        """
        run = self._run

        def around_call(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def hooked(*args: Any, **kwargs: Any) -> Any:
                if before:
                    run(before, args, kwargs)
                try:
                    result = original(*args, **kwargs)
                except BaseException as error:
                    if on_error:
                        run(on_error, (error,), {})
                    raise
                if after:
                    run(after, (result, *args), kwargs)
                return result

            return hooked

        def around_with(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            @contextmanager
            def hooked(*args: Any, **kwargs: Any) -> Iterator[Any]:
                if before:
                    run(before, args, kwargs)
                try:
                    with original(*args, **kwargs) as value:
                        yield value
                except BaseException as error:
                    if on_error:
                        run(on_error, (error,), {})
                    raise
                if after:
                    run(after, (None, *args), kwargs)

            return hooked

        is_hooked = any(placed[0] is owner and placed[1] == name for placed in self._patches.placed)
        if is_hooked or self._patches.wrap(owner, name, around_with if around_block else around_call):
            return True
        self.missing.append(name)
        return False

    def remove(self) -> None:
        self._patches.undo()

    def _run(self, callback: Callback, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        started_ns = perf_counter_ns()
        try:
            callback(*args, **kwargs)
        except Exception as error:
            with suppress(Exception):
                self._on_failure(error)
        self.spent_ns += perf_counter_ns() - started_ns
