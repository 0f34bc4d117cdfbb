"""The one way in which an adapter wraps an engine's calls."""

import inspect
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from functools import cached_property, partial, wraps
from time import perf_counter_ns
from typing import Any

from ledgerprobe.probe.messages import cause_of, give_up, say
from ledgerprobe.probe.patches import Patches

Callback = Callable[..., Any]


def _say_so(error: Exception) -> None:
    give_up(f"the probe cannot attach ({cause_of(error)})")


class Hooks:
    """Runs callbacks around calls, whose arguments, results and exceptions pass through unchanged.

    An exception in a callback goes to `on_failure`, and never reaches the engine.
    """

    def __init__(self, on_failure: Callable[[Exception], object] = _say_so) -> None:
        self.missing: list[str] = []  # the names that `add` did not find, or refused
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
        only_while: Sized | None = None,
    ) -> bool:
        """Hook `owner.name`, unless these hooks already do. Returns False if it is absent, or cannot be hooked.

        `before` gets the call's arguments, `after` its result and then its arguments, and `on_error` its exception.
        With `around_block` the call makes a context manager, and the callbacks run around its `with` block.
        A call that begins while the collection `only_while` is empty goes straight through.
        """
        if any(placed[0] is owner and placed[1] == name for placed in self._patches.placed):
            return True
        refusal = _why_not_hookable(owner, name)
        if refusal:
            say(f"{name} cannot be hooked, as {refusal}; the engine is unaffected")
        wrapping = partial(self._around_block if around_block else self._around_call, before, after, on_error)
        if only_while is not None:
            wrapping = partial(_skipped_while_empty, only_while, wrapping)
        if not refusal and self._patches.wrap(owner, name, wrapping):
            return True
        self.missing.append(name)
        return False

    def remove(self) -> None:
        self._patches.undo()

    def _around_call(
        self, before: Callback | None, after: Callback | None, on_error: Callback | None, original: Callback
    ) -> Callback:
        run = self._run

        # Every step passes through this, so it is written out and takes no context manager.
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

        async def hooked_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self._between(before, on_error, args, kwargs):
                result = await original(*args, **kwargs)
            if after:
                run(after, (result, *args), kwargs)
            return result

        return wraps(original)(hooked_coroutine if inspect.iscoroutinefunction(original) else hooked)

    def _around_block(
        self, before: Callback | None, after: Callback | None, on_error: Callback | None, original: Callback
    ) -> Callback:
        @wraps(original)
        @contextmanager
        def hooked(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with self._between(before, on_error, args, kwargs), original(*args, **kwargs) as value:
                yield value
            if after:
                self._run(after, (None, *args), kwargs)

        return hooked

    @contextmanager
    def _between(
        self, before: Callback | None, on_error: Callback | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[None]:
        if before:
            self._run(before, args, kwargs)
        try:
            yield
        except BaseException as error:
            if on_error:
                self._run(on_error, (error,), {})
            raise

    def _run(self, callback: Callback, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        started_ns = perf_counter_ns()
        try:
            callback(*args, **kwargs)
        except Exception as error:
            # A call may outlive its hook, whose owner has by then closed or given up.
            if self._patches.placed:
                with suppress(Exception):
                    self._on_failure(error)
        self.spent_ns += perf_counter_ns() - started_ns


def _skipped_while_empty(collection: Sized, wrapping: Callable[[Callback], Callback], original: Callback) -> Callback:
    hooked = wrapping(original)
    if inspect.iscoroutinefunction(original):
        return hooked

    @wraps(original)
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (hooked if collection else original)(*args, **kwargs)

    return chosen


def _why_not_hookable(owner: Any, name: str) -> str | None:
    """None also for a name that is absent."""
    if isinstance(inspect.getattr_static(owner, name, None), property | cached_property):
        return "it is a property"
    held = getattr(owner, name, None)
    if held is None:
        return None
    if not (inspect.isroutine(held) or isinstance(held, partial)):
        return "it is not a function"
    if inspect.isgeneratorfunction(held) or inspect.isasyncgenfunction(held):
        return "it is a generator, whose body runs only after the call has returned"
    if not hasattr(owner, "__dict__"):
        return "its object takes no new attributes"
    return None
