"""Follows a live run, and exports sampled steps as traces."""

import logging
import threading
import time
from collections import deque

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from ledgerprobe.analysis.report import RankReport
from ledgerprobe.ledger.step import Step
from ledgerprobe.outputs.spans import resource_of, step_spans
from ledgerprobe.store.reader import RankLog, Run

_POLL_SECONDS = 0.5
_EXIT_SECONDS = 5.0
_SPANS_PER_REQUEST = 2000  # well under gRPC's 4 MiB
_STEPS_QUEUED = 1000


class SpanFollower:
    """Samples the first step of each rank and phase, and then one in every `interval_seconds`."""

    def __init__(self, run: Run, exporter: SpanExporter, interval_seconds: float) -> None:
        self.sampled = self.sent = 0
        self.error: Exception | None = None
        self._run = run
        self._exporter = exporter
        self._interval_ns = interval_seconds * 1e9
        self._due_ns: dict[tuple[int, str], float] = {}
        self._ranks: dict[int, tuple[RankReport, Resource]] = {}
        self._queue: deque[tuple[RankLog, Step]] = deque(maxlen=_STEPS_QUEUED)
        self._finishing = threading.Event()
        # The SDK would log every retry into the engine's own output.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def finish(self) -> bool:
        """Returns whether every sampled step was sent. A slow collector gets a few seconds from its last answer."""
        self._finishing.set()
        deadline, sent = time.monotonic() + _EXIT_SECONDS, self.sent
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.05)
            if self.sent > sent:
                deadline, sent = time.monotonic() + _EXIT_SECONDS, self.sent
        return not self._thread.is_alive() and self.error is None and self.sent == self.sampled

    def _follow(self) -> None:
        try:
            last_round = False
            while not last_round:
                last_round = self._finishing.wait(_POLL_SECONDS)
                self._sample()
                while self._queue and self._send(*self._queue[0]):
                    self._queue.popleft()
                    self.sent += 1
        except Exception as error:
            self.error = error

    def _sample(self) -> None:
        for log, step in self._run.new_steps():
            if step.start_ns >= self._due_ns.get((log.rank, step.phase), 0):
                self._due_ns[log.rank, step.phase] = step.start_ns + self._interval_ns
                self._queue.append((log, step))
                self.sampled += 1

    def _send(self, log: RankLog, step: Step) -> bool:
        if log.rank not in self._ranks:
            self._ranks[log.rank] = (RankReport(log), resource_of(log.worker))
        rank, resource = self._ranks[log.rank]
        spans = list(step_spans(rank, step, resource))
        chunks = (spans[start : start + _SPANS_PER_REQUEST] for start in range(0, len(spans), _SPANS_PER_REQUEST))
        return all(self._exporter.export(chunk) == SpanExportResult.SUCCESS for chunk in chunks)
