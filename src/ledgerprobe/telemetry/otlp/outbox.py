"""Delivers one signal's requests in order, from a thread of its own, for as long as it takes."""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ledgerprobe.telemetry.otlp.pieces import halves
from ledgerprobe.telemetry.otlp.transport import Destination, SendError
from ledgerprobe.telemetry.progress import Checkpoint, Progress

_BYTES_HELD = 8 * 2**20  # beyond this the run directory is the queue
_BYTES_PER_REQUEST = 10**6  # an ingress often takes no more; one larger trace is tried whole
_REBUFFS_BEFORE_A_REST = 3  # a wrong token or address is not tried on every request of a long run
_LAST_ANSWER_SECONDS = 0.15
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _LONGEST_RETRY_AFTER = 0.25, 15.0, 300.0


class Parcel(NamedTuple):
    rank: str
    request: bytes
    mark: Checkpoint | None  # reached once this is taken; only the last of several requests for one reading has one


class Outbox:
    def __init__(
        self, destination: Destination, progress: Progress, cumulative: bool, on_answer: Callable[[], None]
    ) -> None:
        self.destination = destination
        self.queued = self.sent = 0  # of parcels with a mark
        self.error: SendError | None = None  # while the collector is busy
        self.refusal: SendError | None = None  # the latest
        self.warning: str | None = None
        self.answered_at = time.monotonic()
        self._on_answer = on_answer
        self._progress = progress
        self._cumulative = cumulative
        self._parcels: deque[Parcel] = deque()
        self._bytes = 0
        self._most_bytes = math.inf  # until the collector says that a request is too large
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._rebuffs = 0  # answers in a row that said `misconfigured`
        self._rest_until = 0.0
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
        """Only a busy collector is sent the same request again, as OTLP's specification requires."""
        while batch := self._next_batch():
            if self._rebuffs >= _REBUFFS_BEFORE_A_REST and time.monotonic() < self._rest_until:
                self._settle(batch, self.refusal)
                continue
            request = b"".join(parcel.request for parcel in batch)  # protobuf merges them
            error = self._attempt(request) if len(batch) > 1 else self._send_in_pieces(request)
            if error and (error.failure == "busy" or (error.failure == "too large" and len(batch) > 1)):
                continue  # with a smaller batch
            self._rebuffs = self._rebuffs + 1 if error and error.failure == "misconfigured" else 0
            self._rest_until = time.monotonic() + _LONGEST_PAUSE_SECONDS
            self.refusal = error or self.refusal
            self._settle(batch, error)

    def _send_in_pieces(self, request: bytes) -> SendError | None:
        pieces, partly_taken = [request], None
        while pieces:
            piece = pieces.pop()
            if len(piece) > self._most_bytes and (smaller := halves(self.destination.signal, piece)):
                pieces += reversed(smaller)
            elif (error := self._attempt(piece)) is None or error.failure == "partly taken":
                partly_taken = error or partly_taken
            elif error.failure == "too large" and not halves(self.destination.signal, piece):
                self._most_bytes = math.inf  # no size would have done, so none was learnt
                return error
            elif error.failure in ("busy", "too large") and not self._stopped:
                pieces.append(piece)
            else:
                return error
        return partly_taken

    def _attempt(self, request: bytes) -> SendError | None:
        refusal = None
        try:
            self.warning = self.destination.send(request) or self.warning
        except SendError as error:
            if error.failure == "busy":
                self.error = error
                self._pause(self._pause_seconds, min(error.retry_after, _LONGEST_RETRY_AFTER))
                self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
                return error
            if error.failure == "too large":
                self._most_bytes = len(request) * 3 // 4
            refusal = error
        self.error, self._pause_seconds, self.answered_at = None, _FIRST_PAUSE_SECONDS, time.monotonic()
        return refusal

    def _next_batch(self) -> list[Parcel]:
        with self._changed:
            self._changed.wait_for(lambda: self._parcels or self._stopped)
            batch: list[Parcel] = []
            size = 0
            for parcel in () if self._stopped else self._parcels:
                size += len(parcel.request)
                # A backend refuses a whole request for one point that is too old, so readings go one by one.
                # So do traces after a failure, in case the collector is too slow for more.
                if batch and (size > min(_BYTES_PER_REQUEST, self._most_bytes) or self._cumulative or self.error):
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

    def _settle(self, batch: list[Parcel], refusal: SendError | None) -> None:
        """A mark stays before a refused trace, for `export` to try it again. Later sums make up for refused ones.

        It passes what was partly taken, which must never be sent twice.
        """
        marks = {}
        for rank, _, mark in batch:
            if refusal and refusal.failure != "partly taken":
                self._with_a_gap.add(rank)
            if mark:
                whole = rank not in self._with_a_gap
                if whole:
                    marks[rank] = mark
                self.sent += not refusal and (whole or not self._cumulative)
                if self._cumulative:
                    self._with_a_gap.discard(rank)
        if marks:
            self._progress.advance(self.destination.label, marks)
        with self._changed:
            self._bytes -= sum(len(self._parcels.popleft().request) for _ in batch)
        self._on_answer()
