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

from ledgerprobe.ledger.step import Outline
from ledgerprobe.probe.passes import Passes
from ledgerprobe.store.step_files import Row


class _Original:
    """The step that is repeated. Each repeat adds a token to every request, so its contexts follow from this one's."""

    __slots__ = ("_cached", "_cached_tokens", "_number", "outline")

    def __init__(self, outline: Outline, cached: Sequence[int], number: int) -> None:
        self.outline = outline
        self._number = number
        self._cached_tokens = sum(cached)
        self._cached = array("i", cached if outline.windows[1:] else ())

    def rows(self, repeats: Iterable[tuple[Any, int, int, int]], origin_ns: int) -> Iterator[Row]:
        outline, requests, windows = self.outline, self.outline.requests, self.outline.windows[1:]
        cached = sorted(self._cached)
        sums = [0, *accumulate(cached)]
        for _, number, start_ns, end_ns in repeats:
            added = number - self._number + 1
            contexts: tuple[int, ...] = 2 * (self._cached_tokens + added * requests,)
            for window in windows:
                within = bisect(cached, window - added)
                contexts += 2 * (sums[within] + within * added + (requests - within) * window,)
            yield outline, (start_ns - origin_ns, end_ns - start_ns, *contexts)


class Repeats:
    """Until `until_ns`, an adapter may set `start_ns` as such a step begins, and call only `finish`.

    A step has emptied the processor's caches, so every object or builtin touched here costs about a microsecond. Hence
    one small object, the arithmetic left to the writer's thread, and the probe's own time taken only once a flush.
    """

    __slots__ = (
        "_add_row", "_graphs", "_origin_ns", "_original", "_passes", "_sampled_ns", "_samples", "begun_ns", "count",
        "only_ids", "requests", "start_ns", "times_itself", "until_ns",
    )  # fmt: skip

    def __init__(self, passes: Passes, add_row: Callable[[Any], None], origin_ns: int) -> None:
        self.until_ns = self.requests = self.count = 0
        self.start_ns: int | None = None
        self.only_ids: list[str] | None = None  # the batch's requests, if the engine holds others too
        self.times_itself = True  # while set, the adapter sets `begun_ns` as it hands the step to the engine
        self.begun_ns = self._sampled_ns = self._samples = 0
        self._passes = passes
        self._add_row = add_row
        self._origin_ns = origin_ns
        self._graphs: deque[object] | None = None

    @property
    def spent_ns(self) -> int:
        return self._sampled_ns * self.count // max(self._samples, 1)

    def allow(self, outline: Outline, cached: Sequence[int], until_ns: float) -> None:
        passes = self._passes
        self._original = _Original(outline, cached, self.count)
        self.requests, self.until_ns = outline.requests, int(until_ns)
        self._graphs = deque(passes.replayed) if passes.replayed or passes.graphs.captures else None

    def finish(self) -> None:
        end_ns = perf_counter_ns()
        start_ns, self.start_ns = self.start_ns, None
        if start_ns is None:
            return
        if self._graphs is not None:
            self._check_graphs()
        self.count += 1
        self._add_row((self._original, self.count, start_ns, end_ns))
        if self.times_itself and self.begun_ns >= start_ns:
            self._sampled_ns += self.begun_ns - start_ns + perf_counter_ns() - end_ns
            self._samples, self.times_itself = self._samples + 1, False

    def complete(self, rows: list[Any]) -> list[Row]:
        """On the writer's thread: the rows that `finish` left, like all others."""
        self.times_itself = True
        completed: list[Row] = []
        for first, alike in groupby(rows, itemgetter(0)):
            if type(first) is _Original:
                completed += first.rows(alike, self._origin_ns)
            else:
                completed += alike
        return completed

    def _check_graphs(self) -> None:
        replayed = self._passes.graphs.replayed
        if replayed != self._graphs:
            self._original, self.until_ns = copy(self._original), 0
            self._original.outline = self._passes.as_estimates(self._original.outline)
        replayed.clear()
