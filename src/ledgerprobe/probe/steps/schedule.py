"""Decides which segment runs are observed."""

import random

from ledgerprobe.ledger.fit import Span

_REMEMBERED_SIZES = 1024


class PathCoverage:
    """What has been seen of one path. It is observed until its sizes follow from a fit that has been checked."""

    def __init__(self, path_id: int, padded_tokens: int | None = None) -> None:
        self.id = path_id
        self.padded_tokens = padded_tokens  # of a path that replays graphs
        # What has been seen of the launches between its graphs, together with the paths of other padded sizes.
        self.between_graphs: PathCoverage | None = None
        self.settled = False  # any size follows from the fit
        self.known_sizes: set[tuple[int, ...]] = set()
        self._span = Span()
        self._seen: set[tuple[int, ...]] = set()
        self._observations = 0
        self._checked_new_size = False

    def knows(self, size: tuple[int, ...]) -> bool:
        if self.settled or size in self.known_sizes:
            return True
        if self.between_graphs and self.between_graphs.knows((*size, self.padded_tokens or 0)):
            return True
        # A second look shows operands that follow the data, and one at a predicted size shows curvature.
        if self._observations < 2 or not self._span.covers(size):
            return False
        if not self._checked_new_size and size not in self._seen:
            return False
        if len(self.known_sizes) < _REMEMBERED_SIZES:
            self.known_sizes.add(size)
        return True

    def observed_at(self, size: tuple[int, ...]) -> None:
        if self.between_graphs:
            self.between_graphs.observed_at((*size, self.padded_tokens or 0))
        self._observations += 1
        if self._span.add(size):
            self._checked_new_size = False
        elif size not in self._seen:
            self._checked_new_size = True
        if len(self._seen) < _REMEMBERED_SIZES:
            self._seen.add(size)
        self.settled |= self._span.complete and self._checked_new_size


class RecheckTimer:
    def __init__(self, mean_seconds: float, now_ns: int) -> None:
        self._mean_ns = mean_seconds * 1e9
        self._random = random.Random()  # the global generator is the engine's
        self.due_ns = 0.0
        self.restart(now_ns)

    def restart(self, now_ns: int) -> None:
        # A fixed period could fall in step with the workload and always meet the same kind of batch.
        self.due_ns = now_ns + self._mean_ns * self._random.uniform(0.5, 1.5)
