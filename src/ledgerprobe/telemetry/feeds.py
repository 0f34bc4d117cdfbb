"""Decides what to send of a run as it is read: which steps become traces, and when metrics are taken."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opentelemetry.sdk.trace import ReadableSpan

from ledgerprobe.ledger.ledger import RankFacts
from ledgerprobe.sources.running import RunningLedger
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import Step
from ledgerprobe.store.records.trace import span_of
from ledgerprobe.telemetry import spans
from ledgerprobe.telemetry.cumulative import recorded_lengths, step_lengths
from ledgerprobe.telemetry.gpu_metrics import gpu_readings
from ledgerprobe.telemetry.identity import RankIdentity, has_a_clock, last_step_end_ns, run_name
from ledgerprobe.telemetry.metric_points import MILLISECOND, RankSeries, count_points
from ledgerprobe.telemetry.metrics import readings
from ledgerprobe.telemetry.outbox import Message, Outbox
from ledgerprobe.telemetry.progress import Checkpoint, Progress
from ledgerprobe.telemetry.request_sampling import RequestSampler
from ledgerprobe.telemetry.request_spans import request_traces
from ledgerprobe.telemetry.sampling import StepSampler

_STARTUP = -1  # The start-up's trace has this position, before every step's.
_IDLE_NS = 3600 * 10**9  # A killed engine cannot be told from an idle one, and must not be reported for ever.
_FLUSH_LAG_NS = 10**9
_REQUESTS_LAG_NS = 12 * 10**9  # By then the requests that shared a request's steps have been written too.
_SENT_STEPS_KEPT = 50_000


@dataclass(frozen=True)
class ExportSettings:
    span_interval_ns: int | None  # With None, it suits the engine's size.
    metric_interval_ns: int
    layer_series: int
    shift_ns: int = 0


class Ledgers:
    """Feeds share them, as working a program out is the dearest part of an export."""

    def __init__(self) -> None:
        self._by_log: dict[int, RunningLedger] = {}

    def of(self, log: RankLog) -> RunningLedger:
        if id(log) not in self._by_log:
            self._by_log[id(log)] = RunningLedger(log)
        return self._by_log[id(log)]


@dataclass
class _Rank:
    key: str
    source: RankIdentity
    ledger: RunningLedger
    sampler: StepSampler
    requests: RequestSampler
    mark: Checkpoint | None  # This export or an earlier one has queued everything up to here.
    taken_ns: int = -1  # The last step that was seen began then.
    series: RankSeries = field(init=False)
    requests_until_ns: int | None = None  # Every chosen request that ended by then has been queued.
    sent_steps: dict[int, bool] = field(default_factory=dict)  # by their starts: whether with their launches
    due_ns: int = 0
    exact_at: int | None = None  # The last exact reading counted so many steps.

    @property
    def facts(self) -> RankFacts:
        return self.ledger.rank


class Feed:
    """Steps may be shown to a feed again, by a new reader of the same run."""

    def __init__(self, outbox: Outbox, progress: Progress, settings: ExportSettings, ledgers: Ledgers) -> None:
        self._ledgers = ledgers
        self.outbox = outbox
        self._progress = progress
        self._settings = settings
        self._ranks: dict[tuple[str, int, int, int], _Rank] = {}

    def take(self, log: RankLog, steps: Sequence[Step]) -> Iterator[None]:
        """Yields wherever it can be paused, as does `caught_up`."""
        raise NotImplementedError

    def caught_up(self, log: RankLog, live: bool) -> Iterator[None]:
        """All that the rank has written is read."""
        raise NotImplementedError

    def _rank(self, log: RankLog) -> _Rank:
        worker = log.worker
        identity = (worker.host, worker.started_ns, worker.rank, log.serial)
        if identity not in self._ranks:
            key = "/".join(map(str, identity))
            origin_ns = worker.started_ns + self._settings.shift_ns
            if not has_a_clock(log):
                origin_ns = time.time_ns() - span_of(log.traced_steps)[1]
            source = RankIdentity(log, run_name(log, self._progress.run), self._progress.origin_ns(key, origin_ns))
            mark = self._progress.mark(self.outbox.destination.label, key)
            sampler = StepSampler(log, self._settings.span_interval_ns)
            requests = RequestSampler(self._settings.span_interval_ns)
            self._ranks[identity] = _Rank(key, source, self._ledgers.of(log), sampler, requests, mark)
            self._begin(self._ranks[identity])
        rank = self._ranks[identity]
        if rank.source.log is not log:
            rank.source.log, rank.ledger = log, self._ledgers.of(log)
            rank.sampler = StepSampler(log, self._settings.span_interval_ns)
            rank.requests = RequestSampler(self._settings.span_interval_ns)
        return rank

    def _begin(self, rank: _Rank) -> None:
        pass


class TraceFeed(Feed):
    def caught_up(self, log: RankLog, live: bool) -> Iterator[None]:
        rank = self._rank(log)
        self._send_startup(rank)
        # A recording is short and was made to be looked at, so all its steps are sent.
        for index, step in enumerate(log.traced_steps):
            if _is_new(rank, index):
                self._send(rank, index, spans.recorded_trace(rank.source, rank.facts, index, step))
                yield
        if log.scheduler:
            yield from self._send_requests(rank, live)
            for start_ns in list(rank.sent_steps)[:-_SENT_STEPS_KEPT]:
                del rank.sent_steps[start_ns]

    def take(self, log: RankLog, steps: Sequence[Step]) -> Iterator[None]:
        rank = self._rank(log)
        if log.scheduler:
            rank.requests.take_steps(log, steps)
        for step in rank.sampler.chosen(steps):
            if log.scheduler:
                rank.sent_steps[step.start_ns] = True
            if _is_new(rank, step.start_ns):
                self._send_startup(rank)
                self._send(rank, step.start_ns, spans.step_trace(rank.source, rank.facts, step))
                yield

    def _begin(self, rank: _Rank) -> None:
        mark = self._progress.mark(self.outbox.destination.label, _requests_key(rank))
        rank.requests_until_ns = mark.position if mark else None

    def _send_requests(self, rank: _Rank, live: bool) -> Iterator[None]:
        log, sent_ns = rank.source.log, rank.requests_until_ns
        until_ns = time.time_ns() - log.worker.started_ns - _REQUESTS_LAG_NS if live else math.inf
        chosen = [
            each for each in rank.requests.chosen(log, until_ns) if sent_ns is None or (each.finished_ns or 0) > sent_ns
        ]
        if not chosen:
            return
        traced = {start_ns for start_ns, has_launches in rank.sent_steps.items() if has_launches}
        for request, trace, steps in request_traces(rank.source, rank.facts, rank.requests, chosen, traced):
            end_ns = rank.requests_until_ns = request.finished_ns or 0
            for step in steps:
                if step.start_ns not in rank.sent_steps:
                    rank.sent_steps[step.start_ns] = False
                    linked = spans.linked_step_trace(rank.source, rank.facts, step)
                    self.outbox.put(Message(_requests_key(rank), linked, len(linked), Checkpoint(end_ns - 1)))
            self.outbox.put(Message(_requests_key(rank), trace, len(trace), Checkpoint(end_ns)))
            yield

    def _send_startup(self, rank: _Rank) -> None:
        startup = rank.source.log.startup
        if startup and _is_new(rank, _STARTUP):
            self._send(rank, _STARTUP, spans.startup_trace(rank.source, rank.facts, startup))

    def _send(self, rank: _Rank, position: int, trace: list[ReadableSpan]) -> None:
        rank.mark = Checkpoint(position)
        self.outbox.put(Message(rank.key, trace, len(trace), rank.mark))


def _requests_key(rank: _Rank) -> str:
    """Requests are sent later than their steps, so they have a checkpoint of their own."""
    return f"{rank.key}/requests"


def _is_new(rank: _Rank, position: int) -> bool:
    return rank.mark is None or position > rank.mark.position


class MetricFeed(Feed):
    """Points are stamped with the run's own times, so a run that is sent later draws the same graphs."""

    links_traces = False

    def caught_up(self, log: RankLog, live: bool) -> Iterator[None]:
        rank = self._rank(log)
        if not (log.startup or rank.ledger.phases):
            return
        end_ns = rank.source.origin_ns + last_step_end_ns(log)
        if live and not log.has_ended:
            now = time.time_ns() - _FLUSH_LAG_NS
            if rank.due_ns <= now < end_ns + _IDLE_NS:
                self._send(rank, max(now, end_ns))
                yield
            if now < end_ns + _IDLE_NS:
                return
        if rank.exact_at != _steps(log):
            self._add_recorded_steps(rank)
            self._send(rank, end_ns, exact=True)
            yield

    def _begin(self, rank: _Rank) -> None:
        start_ns = rank.source.origin_ns + span_of(rank.source.log.traced_steps)[0]
        rank.series = RankSeries(rank.source, start_ns, resumed=rank.mark is not None)
        rank.due_ns = rank.mark.position + self._settings.metric_interval_ns if rank.mark else 0
        rank.exact_at = rank.mark.steps if rank.mark else None

    def take(self, log: RankLog, steps: Sequence[Step]) -> Iterator[None]:
        rank = self._rank(log)
        steps = [step for step in steps if step.start_ns > rank.taken_ns]
        if not steps:
            return
        rank.taken_ns, origin_ns = steps[-1].start_ns, rank.source.origin_ns
        for step in steps:
            rank.series.add_step(step.phase, step_lengths(log, step))
        if self.links_traces:
            for step in rank.sampler.chosen(steps):
                end_ns = origin_ns + step.start_ns + step.wall_ns
                rank.series.link_trace(step.phase, rank.source.trace_id(step.start_ns), end_ns, step_lengths(log, step))
        if origin_ns + log.latest_ns >= rank.due_ns:
            self._send(rank, origin_ns + log.latest_ns)
            yield

    def _add_recorded_steps(self, rank: _Rank) -> None:
        for index, step in enumerate(rank.source.log.traced_steps):
            if step.form == "step" and step.wall_ns is not None:
                rank.series.add_step(step.batch.phase, lengths := recorded_lengths(step.wall_ns))
                if self.links_traces:
                    end_ns = rank.source.origin_ns + step.start_ns + step.wall_ns
                    rank.series.link_trace(step.batch.phase, rank.source.trace_id(index), end_ns, lengths)

    def _send(self, rank: _Rank, time_ns: int, exact: bool = False) -> None:
        log = rank.source.log
        previous_ns = rank.mark.position if rank.mark else rank.source.origin_ns + span_of(log.traced_steps)[0]
        time_ns = max(time_ns, previous_ns + MILLISECOND)
        of_gpu = gpu_readings(rank.ledger, time_ns - rank.source.origin_ns, exact)
        taken = [*readings(rank.ledger, self._settings.layer_series, exact), *of_gpu]
        requests = rank.series.requests(taken, previous_ns, time_ns)
        rank.exact_at = _steps(log) if exact else None
        rank.mark, rank.due_ns = Checkpoint(time_ns, rank.exact_at), time_ns + self._settings.metric_interval_ns
        self.outbox.put(Message(rank.key, requests, count_points(requests), rank.mark))


def _steps(log: RankLog) -> int:
    return log.step_count + len(log.traced_steps)
