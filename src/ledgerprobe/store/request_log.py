"""Reads the requests that a rank's scheduler noted, whole or while their files grow."""

from collections.abc import Iterator
from contextlib import suppress
from os import listdir
from pathlib import Path

import msgspec

from ledgerprobe.errors import blaming
from ledgerprobe.store.directory import requests_files, requests_stop_marker
from ledgerprobe.store.records.request import Preemption, Request


class _Line(msgspec.Struct):
    requests: tuple[Request, ...] = ()
    earlier: int | None = None  # how many had finished before this file
    until_ns: int = 0  # when the last of those did
    slowest: tuple[Request, ...] = ()  # of those
    warning: str | None = None


_STOPPED = "the probe could write no more requests, so later ones are missing"
_decode = msgspec.json.Decoder(_Line).decode


class RequestLog:
    """The times that it gives count from the worker's start, as a step's do."""

    def __init__(self, directory: Path, scheduler: str, worker_started_ns: int) -> None:
        self.finished = 0  # of the whole run, those that are no longer kept included
        self.whole_since_ns: int | None = None  # Of those that finished before this, only the slowest were read.
        self.damaged_records = 0
        self.warnings: list[str] = []
        self._directory, self._scheduler, self._started_ns = directory, scheduler, worker_started_ns
        self._file = -1  # the number of the one being read
        self._offset = 0

    def exists(self) -> bool:
        return bool(self._files())

    def new_requests(self) -> Iterator[Request]:
        """The records written since the last call. An unfinished request may come again, and a finished one never."""
        for origin_ns, number, path in self._files():
            if number < self._file:
                continue
            if _STOPPED not in self.warnings and requests_stop_marker(path.parent, self._scheduler, origin_ns).exists():
                self.warnings.append(_STOPPED)
            with blaming(path), suppress(FileNotFoundError), path.open("rb") as file:  # It may have been rolled up.
                if number > self._file:
                    self._file, self._offset = number, 0
                file.seek(self._offset)
                for raw in file:
                    if not raw.endswith(b"\n"):
                        break
                    self._offset += len(raw)
                    yield from self._take(raw, origin_ns - self._started_ns)

    def _take(self, raw: bytes, later_ns: int) -> list[Request]:
        try:
            line = _decode(raw)
        except (msgspec.DecodeError, ValueError, RecursionError):
            self.damaged_records += 1
            return []
        if line.warning and line.warning not in self.warnings:
            self.warnings.append(line.warning)
        requests = line.requests
        if line.earlier is not None:
            # The slowest stand in for the earlier requests only if those have not been read.
            if self.finished == 0:
                requests, self.whole_since_ns = line.slowest, line.until_ns + later_ns
            self.finished = line.earlier
        else:
            self.finished += sum(request.finished_ns is not None for request in requests)
        possible = [_shifted(request, later_ns) for request in requests if _is_possible(request)]
        self.damaged_records += len(requests) - len(possible)
        return possible

    def _files(self) -> list[tuple[int, int, Path]]:
        """A scheduler starts with its worker or after it. Any later one of that name is a restart's."""
        with blaming(self._directory):
            files = requests_files(self._directory, self._scheduler, listdir(self._directory))
        origins = [origin_ns for origin_ns, _, _ in files if origin_ns >= self._started_ns]
        return [each for each in files if origins and each[0] == origins[0]]


def _is_possible(request: Request) -> bool:
    times = (request.arrived_ns, request.admitted_ns, request.first_token_ns, request.finished_ns)
    known = [time_ns for time_ns in times if time_ns is not None]
    counts = (request.prompt_tokens, request.cached_tokens or 0, request.output_tokens or 0)
    if not known or known != sorted(known) or min(counts) < 0 or max(-known[0], known[-1], *counts) >= 2**62:
        return False
    return all(0 <= piece.tokens <= piece.step_tokens < 2**62 for piece in request.pieces)


def _shifted(request: Request, by_ns: int) -> Request:
    if not by_ns:
        return request

    def later(time_ns: int | None) -> int | None:
        return None if time_ns is None else time_ns + by_ns

    return request._replace(
        arrived_ns=later(request.arrived_ns),
        admitted_ns=later(request.admitted_ns),
        first_token_ns=later(request.first_token_ns),
        finished_ns=later(request.finished_ns),
        pieces=tuple([piece._replace(noted_ns=piece.noted_ns + by_ns) for piece in request.pieces]),
        preemptions=tuple([Preemption(start_ns + by_ns, later(end_ns)) for start_ns, end_ns in request.preemptions]),
    )
