"""Counts decode steps that take the last one's paths, which are most steps."""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

from ledgerprobe.ledger.step import Outline
from ledgerprobe.probe.passes import Passes
from ledgerprobe.store.step_files import Row


class Repeats:
    """Until `until_ns`, an adapter may set `begun` as such a step begins, and call only `finish`.

    A step has emptied the processor's caches, so every object touched here costs about a microsecond. Hence one small
    object, and the arithmetic left to the writer's thread.
    """

    __slots__ = (
        "_add_row", "_graphs", "_origin_ns", "_passes", "_windows", "beginning_ns", "begun", "finishing_ns", "only_ids",
        "outline", "requests", "summarise", "until_ns",
    )  # fmt: skip

    def __init__(self, passes: Passes, add_row: Callable[[Any], None], origin_ns: int, windows: list[int]) -> None:
        self.until_ns = self.requests = 0
        self.beginning_ns = self.finishing_ns = 0  # the probe's own time
        # The outline, the step's start, what `summarise` made of the cached tokens, and the time after all that.
        self.begun: tuple[Outline, int, Any, int] | None = None
        self.summarise: Callable[[Sequence[int]], Any] = self.contexts if windows else sum
        self.only_ids: list[str] | None = None  # the batch's requests, if the engine holds others too
        self._passes = passes
        self._add_row = add_row
        self._origin_ns = origin_ns
        self._windows = windows
        self._graphs: deque[object] | None = None

    def allow(self, outline: Outline, until_ns: float) -> None:
        passes = self._passes
        self.outline, self.requests, self.until_ns = outline, outline.requests, int(until_ns)
        self._graphs = deque(passes.replayed) if passes.replayed or passes.graphs.captures else None

    def finish(self) -> None:
        end_ns = perf_counter_ns()
        if self._graphs is not None:
            self._check_graphs()
        self._add_row((self.begun, end_ns))
        self.begun = None
        self.finishing_ns += perf_counter_ns() - end_ns

    def contexts(self, cached: Sequence[int]) -> tuple[int, ...]:
        """A decode step's tokens and pairs, which are equal, with no window and then in each."""
        numbers: tuple[int, ...] = 2 * (sum(cached) + len(cached),)
        for window in self._windows:
            numbers += 2 * (sum([before if before < window else window - 1 for before in cached]) + len(cached),)
        return numbers

    def complete(self, rows: list[Any]) -> list[Row]:
        """On the writer's thread: the rows that `finish` left, like all others."""
        origin_ns, has_windows = self._origin_ns, bool(self._windows)
        for at, (begun, end_ns) in enumerate(rows):
            if type(end_ns) is int:
                outline, start_ns, cached, begun_ns = begun
                contexts = cached if has_windows else 2 * (cached + outline.requests,)
                rows[at] = (outline, (start_ns - origin_ns, end_ns - start_ns, *contexts))
                self.beginning_ns += begun_ns - start_ns
        return rows

    def _check_graphs(self) -> None:
        replayed = self._passes.graphs.replayed
        if self.begun and replayed != self._graphs:
            self.begun, self.until_ns = (self._passes.as_estimates(self.outline), *self.begun[1:]), 0
        replayed.clear()
