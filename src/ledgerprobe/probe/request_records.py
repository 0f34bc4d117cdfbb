"""Puts requests' events together into records. It runs on the thread that writes them, many events at a time."""

from typing import Any

from ledgerprobe.probe import arguments
from ledgerprobe.store.records.request import LONGEST_ID, Request

_MOST_UNFINISHED_WRITTEN = 2000


class _Running:
    """A request that has been admitted. Its pieces and preemptions are plain tuples, which are quicker to make."""

    __slots__ = ("admitted_ns", "arrived_ns", "first_token_ns", "known", "pieces", "preemptions")

    def __init__(self, known: tuple[int, str, int, int], arrived_ns: int | None, admitted_ns: int) -> None:
        self.known = known  # its number, its id, and its prompt's length and prefix hit
        self.arrived_ns, self.admitted_ns = arrived_ns, admitted_ns
        self.first_token_ns: int | None = None
        self.pieces: list[Any] = []
        self.preemptions: tuple[Any, ...] = ()

    @property
    def is_preempted(self) -> bool:
        return bool(self.preemptions) and self.preemptions[-1][1] is None

    def record(self, output_tokens: int | None, finished_ns: int | None, aborted: bool | None) -> Request:
        times = (self.arrived_ns, self.admitted_ns, self.first_token_ns, finished_ns)
        return Request._make((*self.known, output_tokens, *times, aborted, tuple(self.pieces), self.preemptions))


class RequestRecords:
    """Each event's method takes its time, and then the arguments of the call of `RequestNotes` that made it."""

    def __init__(self) -> None:
        self.finished: list[Request] = []
        self._running: dict[Any, _Running] = {}  # by the engine's id
        self._count = 0

    def prompt(
        self, now_ns: int, request_id: Any, length: Any, cached: Any, tokens: Any, of_batch: Any, waited_ns: Any
    ) -> None:
        if not (type(length) is type(cached) is type(tokens) is type(of_batch) is int and cached >= 0 and tokens >= 0):
            length, cached, tokens, of_batch = arguments.counts("a prompt's sizes", (length, cached, tokens, of_batch))
        running = self._running.get(request_id)
        if running is None:
            self._count += 1
            known = (self._count, _name_of(request_id), length, cached)
            running = self._running[request_id] = _Running(known, _arrival(now_ns, waited_ns), now_ns)
        elif running.is_preempted:
            *earlier, (preempted_ns, _) = running.preemptions
            running.preemptions = (*earlier, (preempted_ns, max(now_ns, preempted_ns)))
        if tokens:
            running.pieces.append((now_ns, tokens, of_batch if of_batch > tokens else tokens))

    def first_token(self, now_ns: int, request_id: Any) -> None:
        running = self._running.get(request_id)
        if running and running.first_token_ns is None:
            running.first_token_ns = now_ns

    def preemption(self, now_ns: int, request_id: Any) -> None:
        running = self._running.get(request_id)
        if running and not running.is_preempted:
            running.preemptions += ((now_ns, None),)

    def finish(self, now_ns: int, request_id: Any, output_tokens: Any, aborted: Any) -> None:
        running = self._running.pop(request_id, None)
        if running:
            if output_tokens is not None and not (type(output_tokens) is int and output_tokens >= 0):
                output_tokens = arguments.count("output_tokens", output_tokens)
            self.finished.append(running.record(output_tokens, now_ns, None if aborted is None else bool(aborted)))

    def unserved(self, now_ns: int, request_id: Any, length: Any, waited_ns: Any) -> None:
        self._count += 1
        lengths = (arguments.count("prompt_tokens", length), None, 0)
        times = (_arrival(now_ns, waited_ns), None, None, now_ns)
        self.finished.append(Request(self._count, _name_of(request_id), *lengths, *times, True, (), ()))

    def unfinished(self, admitted_by_ns: float) -> list[Request]:
        oldest = list(self._running.values())[:_MOST_UNFINISHED_WRITTEN]
        return [running.record(None, None, False) for running in oldest if running.admitted_ns <= admitted_by_ns]


def _name_of(request_id: Any) -> str:
    if type(request_id) is str:
        return request_id[:LONGEST_ID]
    return str(arguments.integer("a request's id, unless it is text,", request_id))


def _arrival(now_ns: int, waited_ns: Any) -> int | None:
    """Two machines' clocks can make a short wait negative."""
    if waited_ns is None:
        return None
    return now_ns - max(waited_ns if type(waited_ns) is int else arguments.integer("waited_ns", waited_ns), 0)
