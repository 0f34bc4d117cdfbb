"""Wraps the two calls of the worker that make up a step.

The brief wrappers are the whole cost of an ordinary step or a glance, so they name their argument and touch few
objects. They spell out `_call`, as passing `*args` on costs 2 µs a step.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from time import perf_counter_ns
from typing import Any, Protocol

from ledgerprobe import Probe
from ledgerprobe.probe.steps.repeats import Repeats


class Steps(Protocol):
    stages_writes: bool

    def begin(self, scheduled: Any) -> None: ...
    def before_sampling(self) -> None: ...
    def end(self) -> None: ...
    def drop(self) -> None: ...


class StepCalls:
    def __init__(
        self, probe: Probe, steps: Steps, glance: Callable[[Any, Repeats], bool], run: Callable[..., None]
    ) -> None:
        self.steps = steps
        self._probe = probe
        self._glance = glance
        self._run = run

    def wrap_execute(self, execute_model: Callable[..., Any]) -> Callable[..., Any]:
        repeats, glance, stages_writes = self._probe.repeats, self._glance, self.steps.stages_writes

        def in_full(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            repeats.start_ns = None
            if self._probe.active:
                self._run(self.steps.begin, scheduler_output)
            output = self._call(execute_model, scheduler_output, *args, **kwargs)
            self._run(self._probe.pause if output is None else self.steps.end)  # `sample_tokens` follows None
            return output

        def briefly(scheduler_output: Any) -> Any:
            try:
                start_ns, running = perf_counter_ns(), scheduler_output.scheduled_cached_reqs
                if is_brief := (
                    start_ns < repeats.until_ns
                    and scheduler_output.total_num_scheduled_tokens == len(running.req_ids) == repeats.requests
                    and not (scheduler_output.finished_req_ids or scheduler_output.new_block_ids_to_zero)
                    and not scheduler_output.kv_cache_block_copies
                    and not (stages_writes and any(running.new_block_ids))
                    and (repeats.only_ids is None or running.req_ids == repeats.only_ids)
                ) or (start_ns < repeats.glance_until_ns and glance(scheduler_output, repeats)):
                    repeats.start_ns = start_ns
                    if repeats.times_itself:
                        repeats.begun_ns = perf_counter_ns()
            except Exception as error:
                is_brief = False
                self._probe.turn_off(error)
            if not is_brief:
                return in_full(scheduler_output)
            try:
                output = execute_model(scheduler_output)
            except BaseException:
                self._run(self.steps.drop)
                raise
            if output is not None:
                self._run(self.steps.end)
            return output

        return _wrapper(execute_model, briefly, in_full)

    def wrap_sample(self, sample_tokens: Callable[..., Any]) -> Callable[..., Any]:
        repeats = self._probe.repeats

        def in_full(*args: Any, **kwargs: Any) -> Any:
            if self._probe.active and repeats.start_ns is None:
                self._run(self.steps.before_sampling)
            output = self._call(sample_tokens, *args, **kwargs)
            self._run(self.steps.end)
            return output

        def briefly(grammar_output: Any) -> Any:
            if repeats.start_ns is None:
                return in_full(grammar_output)
            try:
                output = sample_tokens(grammar_output)
            except BaseException:
                self._run(self.steps.drop)
                raise
            try:
                repeats.finish()
            except Exception as error:
                self._probe.turn_off(error)
            return output

        return _wrapper(sample_tokens, briefly, in_full)

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException:
            self._run(self.steps.drop)
            raise


def _wrapper(
    method: Callable[..., Any], briefly: Callable[[Any], Any], in_full: Callable[..., Any]
) -> Callable[..., Any]:
    """`briefly` itself, unless another version or someone's wrapper takes other arguments than it does."""

    def either(*args: Any, **kwargs: Any) -> Any:
        return briefly(*args) if len(args) == 1 and not kwargs else in_full(*args, **kwargs)

    theirs, ours = ([(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (method, briefly))
    return wraps(method)(briefly if theirs == ours else either)
