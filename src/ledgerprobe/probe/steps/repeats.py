"""Counts decode steps that take the last one's paths, which are most steps."""

from array import array
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import accumulate, groupby
from operator import itemgetter
from time import perf_counter_ns
from typing import Any

from ledgerprobe.ledger.step import StepTemplate
from ledgerprobe.probe.steps.glances import Glances, Shape
from ledgerprobe.probe.steps.segment_runs import Passes
from ledgerprobe.store.step_files import Row

_Brief = tuple[Any, int, int, int]  # its original, its number, its start and its end
_Glance = tuple[int, Shape, tuple[int, ...], Sequence[int]]  # the count before it, its shape, contexts and cached


class _Original:
    """The step that is repeated. Each repeat adds a token to every request, so its contexts follow from this one's."""

    __slots__ = ("_cached", "_cached_tokens", "_number", "outline")

    def __init__(self, outline: StepTemplate, cached: Sequence[int], number: int) -> None:
        self.outline = outline
        self._number = number
        self._cached_tokens = sum(cached)
        self._cached = array("i", cached) if outline.windows[1:] else None

    def rows(self, repeats: Iterable[_Brief], origin_ns: int) -> Iterator[Row]:
        outline, requests, windows = self.outline, self.outline.requests, self.outline.windows[1:]
        if self._cached:
            cached = sorted(self._cached)
            sums = [0, *accumulate(cached)]
        for _, number, start_ns, end_ns in repeats:
            added = number - self._number + 1
            context = self._cached_tokens + added * requests
            numbers: tuple[int, ...] = (start_ns - origin_ns, end_ns - start_ns, context, context)
            for window in windows:
                within = bisect(cached, window - added)
                numbers += 2 * (sums[within] + within * added + (requests - within) * window,)
            yield outline, numbers


class Repeats:
    """Until `until_ns`, an adapter may set `start_ns` as such a step begins, and call only `finish`.

    Until `glance_until_ns` it may do so for any step, once it has set `original` to a `_Glance` of that step.

    A step has emptied the processor's caches, so every object or builtin touched here costs about a microsecond. Hence
    one small object, the arithmetic left to the writer's thread, and the probe's own time taken only once a flush.
    """

    __slots__ = (
        "_add_row", "_graphs", "_origin_ns", "_passes", "_sample_ns", "_timed_count", "begun_ns", "count",
        "glance_until_ns", "glanced", "glances", "only_ids", "original", "requests", "spent_ns", "start_ns",
        "times_itself", "until_ns",
    )  # fmt: skip

    def __init__(self, passes: Passes, add_row: Callable[[Any], None], origin_ns: int) -> None:
        self.until_ns = self.glance_until_ns = self.requests = self.count = self.glanced = 0
        self.start_ns: int | None = None
        self.original: _Original | _Glance | None = None
        self.only_ids: list[str] | None = None  # the batch's requests, if the engine holds others too
        self.glances: Glances | None = None
        self.times_itself = True  # while set, the adapter sets `begun_ns` as it hands the step to the engine
        self.begun_ns = self.spent_ns = self._sample_ns = self._timed_count = 0
        self._passes = passes
        self._add_row = add_row
        self._origin_ns = origin_ns
        self._graphs: deque[object] | None = None

    def allow(self, outline: StepTemplate, cached: Sequence[int], until_ns: float) -> None:
        self.original = _Original(outline, cached, self.count)
        self.requests, self.until_ns = outline.requests, int(until_ns)
        self._expect_graphs()

    def allow_glances(self, until_ns: int) -> None:
        self.glance_until_ns = until_ns
        self._expect_graphs()

    def forbid(self) -> None:
        self.until_ns = self.glance_until_ns = 0

    def finish(self) -> None:
        end_ns = perf_counter_ns()
        start_ns, self.start_ns = self.start_ns, None
        if start_ns is None:
            return
        if self._graphs is not None:
            self._check_graphs()
        self.count += 1
        self._add_row((self.original, self.count, start_ns, end_ns))
        if self.times_itself and self.begun_ns >= start_ns:
            self._sample_ns, self.times_itself = self.begun_ns - start_ns + perf_counter_ns() - end_ns, False

    def complete(self, rows: list[Any]) -> list[Row]:
        """On the writer's thread: the rows that `finish` left, like all others."""
        untimed, self._timed_count = self.count - self._timed_count, self.count
        self.spent_ns, self.times_itself = self.spent_ns + untimed * self._sample_ns, True
        completed: list[Row] = []
        for first, alike in groupby(rows, itemgetter(0)):
            if type(first) is _Original:
                completed += first.rows(alike, self._origin_ns)
            elif type(first) is tuple and (glances := self.glances):
                count, shape, contexts, cached = first
                if not shape[1]:  # the engine only let finished requests go
                    continue
                outline, steps = glances.predicted.get(shape) or glances.predict(shape), [*alike]
                self.glanced += len(steps)
                _, number, start_ns, end_ns = steps[-1]
                if number == count + 1:
                    completed.append((outline, (start_ns - self._origin_ns, end_ns - start_ns, *contexts)))
                else:
                    completed += _Original(outline, cached, count + 1).rows(steps, self._origin_ns)
            else:
                completed += alike
        return completed

    def _expect_graphs(self) -> None:
        passes = self._passes
        self._graphs = deque(passes.replayed) if passes.replayed or passes.graphs.captures else None

    def _check_graphs(self) -> None:
        replayed = self._passes.graphs.replayed
        if replayed != self._graphs and type(self.original) is _Original:
            self.original, self.until_ns = copy(self.original), 0
            self.original.outline = self._passes.as_estimates(self.original.outline)
        replayed.clear()
