"""The one way in which an adapter wraps an engine's calls."""

import inspect
from collections.abc import Callable, Sized
from contextlib import ContextDecorator, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial, wraps
from time import perf_counter_ns
from types import MethodType
from typing import Any

from ledgerprobe.probe.messages import cause_of, give_up, say
from ledgerprobe.probe.patches import Patches

Callback = Callable[..., Any]


def _say_so(error: Exception) -> None:
    give_up(f"the probe cannot attach ({cause_of(error)})")


@dataclass(slots=True)
class _Block(ContextDecorator):
    """A hooked context manager. Every step enters one, and a generator would cost several times as much."""

    run: Callable[[Callback, tuple[Any, ...], dict[str, Any]], None]
    before: Callback | None
    after: Callback | None
    on_error: Callback | None
    original: Callback
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    manager: Any = None

    def __enter__(self) -> Any:
        if self.before:
            self.run(self.before, self.args, self.kwargs)
        try:
            self.manager = self.original(*self.args, **self.kwargs)
            return self.manager.__enter__()
        except BaseException as error:
            self._failed(error)
            raise

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        try:
            is_handled = self.manager.__exit__(kind, error, traceback)
        except BaseException as raised:
            self._failed(raised)
            raise
        if error is not None and not is_handled:
            self._failed(error)
        elif self.after:
            self.run(self.after, (None, *self.args), self.kwargs)
        return bool(is_handled)

    def _recreate_cm(self) -> "_Block":
        """As a decorator it is entered anew at each call."""
        return replace(self)

    def _failed(self, error: BaseException) -> None:
        if self.on_error:
            self.run(self.on_error, (error,), {})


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
        A plain call that begins while the collection `only_while` is empty goes straight through.
        """
        if any(placed[0] is owner and placed[1] == name for placed in self._patches.placed):
            return True
        refusal = _why_not_hookable(owner, name)
        if refusal:
            say(f"{name} cannot be hooked, as {refusal}; the engine is unaffected")
        if around_block:
            wrapping = partial(self._around_block, before, after, on_error)
        else:
            wrapping = partial(self._around_call, owner, before, after, on_error, only_while)
        if not refusal and self._patches.wrap(owner, name, wrapping):
            return True
        self.missing.append(name)
        return False

    def remove(self) -> None:
        self._patches.undo()

    def _around_call(
        self,
        owner: Any,
        before: Callback | None,
        after: Callback | None,
        on_error: Callback | None,
        only_while: Sized | None,
        original: Callback,
    ) -> Callback:
        run = self._run
        # An object's own method stays one, so that a deep copy of the object gets it bound to itself, and unhooked.
        is_method = isinstance(original, MethodType) and original.__self__ is owner and not isinstance(owner, type)
        function = original.__func__ if isinstance(original, MethodType) and is_method else original

        # Every step passes through this, and each further call costs a microsecond there, so it is written out.
        def hooked(*given: Any, **kwargs: Any) -> Any:
            if (only_while is not None and not only_while) or (is_method and given[0] is not owner):
                return function(*given, **kwargs)
            args = given[1:] if is_method else given
            if before:
                started_ns = perf_counter_ns()
                try:
                    before(*args, **kwargs)
                except Exception as error:
                    self._fail(error)
                self.spent_ns += perf_counter_ns() - started_ns
            try:
                result = function(*given, **kwargs)
            except BaseException as error:
                if on_error:
                    run(on_error, (error,), {})
                raise
            if after:
                started_ns = perf_counter_ns()
                try:
                    after(result, *args, **kwargs)
                except Exception as error:
                    self._fail(error)
                self.spent_ns += perf_counter_ns() - started_ns
            return result

        async def hooked_coroutine(*args: Any, **kwargs: Any) -> Any:
            if before:
                run(before, args, kwargs)
            try:
                result = await original(*args, **kwargs)
            except BaseException as error:
                if on_error:
                    run(on_error, (error,), {})
                raise
            if after:
                run(after, (result, *args), kwargs)
            return result

        if inspect.iscoroutinefunction(original):
            return wraps(original)(hooked_coroutine)
        wrapper = wraps(function)(hooked)
        return MethodType(wrapper, owner) if is_method else wrapper

    def _around_block(
        self, before: Callback | None, after: Callback | None, on_error: Callback | None, original: Callback
    ) -> Callback:
        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> _Block:
            return _Block(self._run, before, after, on_error, original, args, kwargs)

        return hooked

    def _run(self, callback: Callback, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        started_ns = perf_counter_ns()
        try:
            callback(*args, **kwargs)
        except Exception as error:
            self._fail(error)
        self.spent_ns += perf_counter_ns() - started_ns

    def _fail(self, error: Exception) -> None:
        # A call may outlive its hook, whose owner has by then closed or given up.
        if self._patches.placed:
            with suppress(Exception):
                self._on_failure(error)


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
