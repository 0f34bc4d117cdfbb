"""Counts decode steps that take the last one's paths, which are most steps."""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

from ledgerprobe.ledger.step import Outline
from ledgerprobe.probe.passes import Passes
from ledgerprobe.store.step_files import Row


class Repeats:
    """Until `until_ns`, an adapter may set `start_ns` and `cached` as such a step begins, and call only `finish`.

    A step has emptied the processor's caches, so every object touched here costs about a microsecond. Hence one small
    object, and the arithmetic left to the writer's thread.
    """

    __slots__ = (
        "_add_row", "_graphs", "_origin_ns", "_outline", "_passes", "_windows", "cached", "only_ids", "own_ns",
        "requests", "start_ns", "summarise", "until_ns",
    )  # fmt: skip

    def __init__(self, passes: Passes, add_row: Callable[[Any], None], origin_ns: int, windows: list[int]) -> None:
        self.until_ns = self.requests = self.own_ns = 0
        self.start_ns = 0  # while no such step is under way
        self.summarise: Callable[[Sequence[int]], Any] = self.contexts if windows else sum
        self.cached: Any = 0  # what `summarise` made of the requests' cached tokens
        self.only_ids: list[str] | None = None  # the batch's requests, if the engine holds others too
        self._passes = passes
        self._add_row = add_row
        self._origin_ns = origin_ns
        self._windows = windows
        self._graphs: deque[object] | None = None

    def allow(self, outline: Outline, until_ns: float) -> None:
        passes = self._passes
        self._outline, self.requests, self.until_ns = outline, outline.requests, int(until_ns)
        self._graphs = deque(passes.replayed) if passes.replayed or passes.graphs.captures else None

    def finish(self) -> None:
        end_ns = perf_counter_ns()
        if self._graphs is not None:
            self._check_graphs()
        self._add_row((self._outline, self.start_ns, end_ns, self.cached))
        self.start_ns = 0
        self.own_ns += perf_counter_ns() - end_ns

    def contexts(self, cached: Sequence[int]) -> tuple[int, ...]:
        """A decode step's tokens and pairs, which are equal, with no window and then in each."""
        numbers: tuple[int, ...] = 2 * (sum(cached) + len(cached),)
        for window in self._windows:
            numbers += 2 * (sum([before if before < window else window - 1 for before in cached]) + len(cached),)
        return numbers

    def complete(self, rows: list[Any]) -> list[Row]:
        """On the writer's thread: the rows that `finish` left, like all others."""
        origin_ns, has_windows = self._origin_ns, bool(self._windows)
        for at, row in enumerate(rows):
            if len(row) == 4:
                outline, start_ns, end_ns, cached = row
                contexts = cached if has_windows else 2 * (cached + outline.requests,)
                rows[at] = (outline, (start_ns - origin_ns, end_ns - start_ns, *contexts))
        return rows

    def _check_graphs(self) -> None:
        replayed = self._passes.graphs.replayed
        if replayed != self._graphs:
            self._outline, self.until_ns = self._passes.as_estimates(self._outline), 0
        replayed.clear()
