"""Calls of ours around an engine's methods. An error in one turns the probe off, and never reaches the engine."""

from collections.abc import Callable
from functools import wraps
from time import perf_counter_ns
from typing import Any

from ledgerprobe.probe.api import Probe
from ledgerprobe.probe.patches import Patches


class Hooks:
    def __init__(self, probe: Probe, patches: Patches) -> None:
        self._probe = probe
        self._patches = patches

    def add(
        self,
        owner: Any,
        name: str,
        before: Callable[..., None] | None = None,
        after: Callable[[], None] | None = None,
        on_error: Callable[[], None] | None = None,
    ) -> bool:
        """`before` gets the call's arguments. Returns False if `owner` is None or lacks the method."""
        probe, run = self._probe, self.run

        def wrapper_for(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def hooked(*args: Any, **kwargs: Any) -> Any:
                if before and probe.active:
                    started_ns = perf_counter_ns()
                    try:  # `run`, without passing the arguments on twice
                        before(*args, **kwargs)
                    except Exception as error:
                        probe.turn_off(error)
                    probe.budget.hooks_ns += perf_counter_ns() - started_ns
                try:
                    result = original(*args, **kwargs)
                except BaseException:
                    if on_error:
                        run(on_error)
                    raise
                if after:  # even when the probe is off, as it may have an observation to leave
                    run(after)
                return result

            return hooked

        return self._patches.wrap(owner, name, wrapper_for)

    def run(self, action: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        started_ns = perf_counter_ns()
        try:
            action(*args, **kwargs)
        except Exception as error:
            self._probe.turn_off(error)
        self._probe.budget.hooks_ns += perf_counter_ns() - started_ns
