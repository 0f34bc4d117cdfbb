"""Follows one replica's requests, and chooses those that become spans."""

from collections import defaultdict, deque
from collections.abc import Sequence
from heapq import nlargest

from ledgerprobe.ledger.requests import WholeSteps
from ledgerprobe.sources.live.requests import request_log_of
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.request import Request
from ledgerprobe.store.records.step import Step
from ledgerprobe.store.request_log import RequestLog

DEFAULT_INTERVAL_NS = 60 * 10**9
_SLOWEST_SENT = 3
_STEPS_KEPT = 25_000
_REQUESTS_KEPT = 20_000


class RequestSampler:
    """Of the requests that end in each interval it takes the first, the slowest, and the slowest to begin its answer.

    So a later export of the same run chooses the same ones. An interval of 0 takes them all.
    """

    def __init__(self, interval_ns: int | None) -> None:
        self.steps: deque[Step] = deque(maxlen=_STEPS_KEPT)  # the latest, with none missing between them
        self.recent: dict[int, Request] = {}  # by number. Their prompts may have shared those steps.
        self._interval_ns = DEFAULT_INTERVAL_NS if interval_ns is None else interval_ns or 1
        self._noted: RequestLog | None = None
        self._ended: dict[int, list[Request]] = defaultdict(list)  # by interval
        self._steps_seen = self._whole_since_ns = 0

    def take_steps(self, log: RankLog, steps: Sequence[Step]) -> None:
        if log.step_count == self._steps_seen + len(steps):
            self.steps += steps
        else:  # Some have been rolled up, and these are only samples.
            self.steps.clear()
            self._whole_since_ns = max(self._whole_since_ns, log.latest_ns)
        self._steps_seen = log.step_count

    def whole_steps(self, log: RankLog) -> WholeSteps:
        first_kept_ns = self.steps[0].start_ns if len(self.steps) == _STEPS_KEPT else 0
        return WholeSteps(max(first_kept_ns, self._whole_since_ns), log.closed)

    def chosen(self, log: RankLog, until_ns: float) -> list[Request]:
        """From the intervals that are over by then, in the order in which they ended."""
        self._read(log)
        chosen: dict[int, Request] = {}
        for interval in [interval for interval in self._ended if (interval + 1) * self._interval_ns <= until_ns]:
            ended = self._ended.pop(interval)
            first = min(ended, key=lambda request: request.finished_ns or 0)
            slowest = nlargest(_SLOWEST_SENT, ended, key=lambda request: request.latency_ns or 0)
            slowest_to_begin = max(ended, key=lambda request: request.ttft_ns or 0)
            chosen |= {request.number: request for request in (first, *slowest, slowest_to_begin)}
        return sorted(chosen.values(), key=lambda request: request.finished_ns or 0)

    def _read(self, log: RankLog) -> None:
        self._noted = self._noted or request_log_of(log)
        if self._noted is None:
            return
        for request in self._noted.new_requests():
            self.recent[request.number] = request
            if request.finished_ns is not None:
                self._ended[request.finished_ns // self._interval_ns].append(request)
        let_go = [self.recent.pop(number).finished_ns or 0 for number in list(self.recent)[:-_REQUESTS_KEPT]]
        self._whole_since_ns = max([self._whole_since_ns, self._noted.whole_since_ns or 0, *let_go])
