"""The requests that a rank's scheduler noted."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ledgerprobe.store.records.request import Request


class WholeSteps(NamedTuple):
    """The time in which the run holds every step one by one, and every request that was in those."""

    since_ns: int
    to_the_end: bool  # It is not cut short by a kill or a window, or still being written.


class KeptRequests(NamedTuple):
    requests: list[Request]  # in the order in which they began
    around: list[Request]  # with those that began before the window, and may have shared its steps
    left_out: int | None  # finished ones that the run no longer keeps; None in a window that may have had some
    whole_since_ns: int | None  # Of those that finished before this, only the slowest are kept. None if all are.
    whole_steps: WholeSteps
    warnings: list[str]


class Requests(Sequence[Request]):
    """Their times count from the worker's start. They are read when first asked for, as most commands need none.

    A long run keeps its latest requests, and the slowest of the others.
    """

    def __init__(self, read: Callable[[], KeptRequests]) -> None:
        self._read = read

    @cached_property
    def kept(self) -> KeptRequests:
        return self._read()

    def latest(self) -> list[Request]:
        """A fair picture of the traffic, which the slowest of the older requests would spoil."""
        since_ns = self.kept.whole_since_ns
        return [request for request in self if since_ns is None or request.start_ns >= since_ns]

    def __len__(self) -> int:
        return len(self.kept.requests)

    def __getitem__(self, index: Any) -> Any:
        return self.kept.requests[index]

    def __iter__(self) -> Iterator[Request]:
        return iter(self.kept.requests)
