"""Builds the results of `report --by request` and `explain --request`."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ledgerprobe.analysis.report.layout import place_of
from ledgerprobe.analysis.report.rank_result import worker_of
from ledgerprobe.analysis.report.ranks import Report
from ledgerprobe.analysis.requests.cause_words import causes_in
from ledgerprobe.analysis.requests.causes import Causes
from ledgerprobe.analysis.requests.ids import closeness, public_ids
from ledgerprobe.analysis.requests.serving import Serving
from ledgerprobe.analysis.requests.shares import Shares
from ledgerprobe.analysis.results import SCHEMA
from ledgerprobe.analysis.results import requests as results
from ledgerprobe.analysis.timeline.percentiles import percentile
from ledgerprobe.analysis.timeline.result import axis_of, clock_of
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.ledger import Ledger, RunLedgers
from ledgerprobe.ledger.requests import Requests
from ledgerprobe.store.records.request import Request

SLOWEST_SHOWN = 20


class _Replica:
    """The requests of one rank, which is the first of its replica."""

    def __init__(self, rank: Ledger, requests: Requests, report: Report) -> None:
        self.rank, self.requests = rank, requests
        self.public_id = public_ids(rank.worker.engine)
        self._offset_ns = report.axis.time_of(rank.worker, 0) if report.axis else 0

    @cached_property
    def _serving(self) -> Serving:
        steps = self.rank.timeline.held_steps() if self.rank.timeline else []
        kept = self.requests.kept
        return Serving(steps, kept.around, clock_of(self.rank) == "device", kept.whole_steps)

    @cached_property
    def _shares(self) -> Shares:
        return Shares(self.rank, self._serving, self.requests.kept.around)

    @cached_property
    def _causes(self) -> Causes:
        return Causes(self._serving, self.rank.timeline.compiles if self.rank.timeline else ())

    def time_so_far(self, request: Request) -> int:
        return request.latency_ns or self._serving.end_of(request) - request.start_ns

    def result(self, request: Request, with_causes: bool) -> results.Request:
        result = results.Request(
            self.public_id(request.id),
            request.id,
            self.rank.rank,
            state_of(request),
            self._offset_ns + request.start_ns,
            request.prompt_tokens,
            request.cached_tokens,
            request.output_tokens,
            request.queue_ns,
            request.ttft_ns,
            request.latency_ns,
            len(request.preemptions),
            *self._shares.of(request),
        )
        if with_causes:
            result.causes = causes_in(self._causes.account_of(request), request, self._serving, self.public_id)
        return result

    def warnings(self) -> Iterator[str]:
        yield from self.requests.kept.warnings
        place = place_of(self.rank)
        if place and self.rank.settings.get("pipeline_parallel_size") != "1":
            yield "requests' shares and causes are of the first stage, and the host's time includes the other stages'"


def state_of(request: Request) -> results.State:
    if request.finished_ns is None:
        return "unfinished"
    if request.aborted is None:
        return "ended"
    return "aborted" if request.aborted else "finished"


class RunRequests:
    def __init__(self, run: RunLedgers, report: Report) -> None:
        self._run, self._report = run, report
        self._replicas = [_Replica(rank, rank.requests, report) for rank in report.ranks if rank.requests is not None]
        if not self._replicas:
            raise InputError(_why_none(run.path, run))
        self.warnings = [f"rank {own.rank.rank}: {line}" for own in self._replicas for line in own.warnings()]

    def every_request(self) -> list[results.Request]:
        """The slowest come first."""
        return [own.result(request, at < SLOWEST_SHOWN) for at, (own, request) in enumerate(self._by_time())]

    def summary(self) -> results.RequestsResult:
        by_time = self._by_time()
        left_out = [own.requests.kept.left_out for own in self._replicas]
        return results.RequestsResult(
            worker=worker_of(self._replicas[0].rank),
            slowest=[own.result(request, True) for own, request in by_time[:SLOWEST_SHOWN]],
            states=dict(Counter(state_of(request) for _, request in by_time)),
            left_out=None if None in left_out else sum(filter(None, left_out)),
            spreads=list(_spreads([request for own in self._replicas for request in own.requests.latest()])),
            time=axis_of(self._report.axis),
            warnings=[*self.warnings, *self._report.warnings],
        )

    def explain(self, given: str) -> results.ExplainRequest:
        rate, best = closeness(given), 1
        found: list[tuple[_Replica, Request]] = []
        for own in self._replicas:
            for request in own.requests:
                rating = rate(own.public_id(request.id), request.id)
                if rating > best:
                    best, found = rating, []
                if rating == best:
                    found.append((own, request))
        if not found:
            raise InputError(f"{self._run.path}: has no request {given!r}{self._where_else()}")
        warnings = [*self.warnings, *self._report.warnings]
        if len(found) > SLOWEST_SHOWN:
            warnings.insert(0, f"{len(found):,} requests have this id, and these are the {SLOWEST_SHOWN} slowest")
        found.sort(key=lambda pair: -pair[0].time_so_far(pair[1]))
        del found[SLOWEST_SHOWN:]
        return results.ExplainRequest(
            schema=SCHEMA,
            ranks=[worker_of(own.rank) for own in dict.fromkeys(own for own, _ in found)],
            clock=clock_of(found[0][0].rank),
            time=axis_of(self._report.axis),
            requests=[own.result(request, True) for own, request in found],
            warnings=warnings,
        )

    def _by_time(self) -> list[tuple[_Replica, Request]]:
        pairs = [(own, request) for own in self._replicas for request in own.requests]
        return sorted(pairs, key=lambda pair: -pair[0].time_so_far(pair[1]))

    def _where_else(self) -> str:
        if self._run.lives > 1:
            return f" in life {self._run.life} of {self._run.lives}; --life N chooses another"
        if any(own.requests.kept.left_out for own in self._replicas):
            return "; of its older requests it keeps only the slowest"
        return "; `ledgerprobe report --by request` lists those that it has"


def _why_none(path: Path, run: RunLedgers) -> str:
    holders = [str(rank.rank) for rank in run.ranks if rank.requests is not None]
    if holders:
        return f"{path}: that rank has no requests; each replica's are on its first rank ({', '.join(holders)})"
    if all(rank.worker.source for rank in run.ranks):
        return f"{path}: has no requests, as a recording or a plan does not tell of them"
    gaps = [warning for rank in run.ranks for warning in rank.warnings if "requests" in warning]
    return f"{path}: has no requests, as {gaps[0] if gaps else 'none was served, or its probe did not note them'}"


def _spreads(requests: list[Request]) -> Iterator[results.SpreadResult]:
    finished = [request for request in requests if state_of(request) in ("finished", "ended")]
    times = {
        "waiting": [request.queue_ns for request in requests],
        "first token": [request.ttft_ns for request in requests],
        "each later token": [request.tpot_ns for request in finished],
        "whole request": [request.latency_ns for request in finished],
    }
    for name, own in times.items():
        known = Counter(time_ns for time_ns in own if time_ns is not None)
        if known:
            p50, p90, p99 = (percentile(known, share) for share in (0.5, 0.9, 0.99))
            yield results.SpreadResult(name, known.total(), (p50, p90, p99, max(known)))
