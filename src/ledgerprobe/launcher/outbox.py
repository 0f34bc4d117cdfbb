"""Delivers one signal's requests in order, from a thread of its own, for as long as it takes."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ledgerprobe.launcher.progress import Mark, Progress
from ledgerprobe.outputs.otlp_transport import Destination, SendError

_BYTES_HELD = 8 * 2**20  # beyond this the run directory is the queue
_BYTES_PER_REQUEST = 2**20
_LAST_ANSWER_SECONDS = 0.15
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _LONGEST_RETRY_AFTER = 0.25, 15.0, 300.0


class Parcel(NamedTuple):
    rank: str
    request: bytes
    mark: Mark | None  # reached once this is taken; only the last of several requests for one reading has one


class Outbox:
    def __init__(
        self, destination: Destination, progress: Progress, cumulative: bool, on_answer: Callable[[], None]
    ) -> None:
        self.destination = destination
        self.queued = self.sent = 0  # of parcels with a mark
        self.error: SendError | None = None  # of the latest attempt
        self.refusal: SendError | None = None
        self.answered_at = time.monotonic()
        self._on_answer = on_answer
        self._progress = progress
        self._cumulative = cumulative
        self._parcels: deque[Parcel] = deque()
        self._bytes = 0
        self._with_a_gap: set[str] = set()
        self._changed = threading.Condition()
        self._hurrying = self._stopped = False
        self._thread = threading.Thread(target=self._deliver, daemon=True)
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._bytes >= _BYTES_HELD

    @property
    def is_empty(self) -> bool:
        return not self._parcels

    def put(self, parcel: Parcel) -> None:
        with self._changed:
            if not self._parcels:
                self.answered_at = time.monotonic()
            self._parcels.append(parcel)
            self._bytes += len(parcel.request)
            self.queued += parcel.mark is not None
            self._changed.notify()

    def hurry(self) -> None:
        """From now on, pause no longer than the collector asks."""
        with self._changed:
            self._hurrying = True
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        self._thread.join(_LAST_ANSWER_SECONDS)

    def _deliver(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while batch := self._next_batch():
            taken = True
            try:
                self.destination.send(b"".join(parcel.request for parcel in batch))  # protobuf merges them
            except SendError as error:
                if error.failure != "refused":
                    self.error = error
                    self._pause(pause, min(error.retry_after, _LONGEST_RETRY_AFTER))
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                    continue
                self.refusal, taken = error, False
            self.error, pause, self.answered_at = None, _FIRST_PAUSE_SECONDS, time.monotonic()
            self._settle(batch, taken)

    def _next_batch(self) -> list[Parcel]:
        with self._changed:
            self._changed.wait_for(lambda: self._parcels or self._stopped)
            batch: list[Parcel] = []
            size = 0
            for parcel in () if self._stopped else self._parcels:
                size += len(parcel.request)
                # A backend refuses a whole request for one point that is too old, so readings go one by one.
                # So do traces after a failure, in case the collector is too slow for more.
                if batch and (size > _BYTES_PER_REQUEST or self._cumulative or self.error):
                    break
                batch.append(parcel)
            return batch

    def _pause(self, seconds: float, at_least: float) -> None:
        began = time.monotonic()
        with self._changed:
            # Jittered, so that a fleet does not return to a recovering collector all at once.
            self._changed.wait_for(lambda: self._hurrying or self._stopped, seconds * random.uniform(0.8, 1.2))
            rest = max(at_least, _FIRST_PAUSE_SECONDS * 0.8) - (time.monotonic() - began)
            self._changed.wait_for(lambda: self._stopped, max(rest, 0))

    def _settle(self, batch: list[Parcel], taken: bool) -> None:
        """A mark stays before a refused trace, for `export` to try it again. Later sums make up for refused ones."""
        marks = {}
        for rank, _, mark in batch:
            if not taken:
                self._with_a_gap.add(rank)
            if mark:
                whole = rank not in self._with_a_gap
                if whole:
                    marks[rank] = mark
                self.sent += whole if self._cumulative else taken
                if self._cumulative:
                    self._with_a_gap.discard(rank)
        if marks:
            self._progress.advance(self.destination.label, marks)
        with self._changed:
            self._bytes -= sum(len(self._parcels.popleft().request) for _ in batch)
        self._on_answer()
