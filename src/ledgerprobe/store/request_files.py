"""Keeps one scheduler's requests within a size cap. Each file opens with the slowest of all the requests before it.

A scheduler may run in another process than its workers. So its files bear a name that the worker's stream refers to.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from heapq import nlargest
from io import FileIO
from itertools import chain
from pathlib import Path

from ledgerprobe.store.directory import requests_path, requests_stop_marker, run_file
from ledgerprobe.store.json_lines import lines, write_all
from ledgerprobe.store.records.request import Request

REQUEST_BYTES_PER_FILE = 2_000_000
SLOWEST_KEPT = 200  # by the whole time, and as many by the time to the first token
_FILES_KEPT = 2
_SLOWEST_BYTES = 300_000
_REQUESTS_A_LINE = 1000
_RANKED_AT_ONCE = 8000


def scheduler_name(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:8]


class RequestFiles:
    def __init__(self, run: Path, scheduler: str, origin_ns: int) -> None:
        """The requests' times count from `origin_ns`, which counts from the epoch. Nothing is made until `write`."""
        self._place = (run, scheduler, origin_ns)
        self._file: FileIO | None = None
        self._number = self._bytes = self._finished = self._until_ns = 0
        self._slowest: list[Request] = []
        self._unfinished: dict[int, Request] = {}  # as the open file has them
        self._warnings: list[str] = []

    def write(self, finished: list[Request], unfinished: list[Request] | None, warnings: list[str]) -> None:
        """Of `unfinished`, only those that have changed are written again. None leaves them as they were."""
        if warnings:
            self._append([{"warning": warning} for warning in warnings])
            self._warnings += warnings
        for first in range(0, len(finished), _REQUESTS_A_LINE):
            batch = finished[first : first + _REQUESTS_A_LINE]
            self._append([{"requests": batch}])
            self._finished += len(batch)
            self._until_ns = batch[-1].finished_ns or 0
            self._slowest += batch
            if len(self._slowest) >= _RANKED_AT_ONCE:
                self._slowest = _slowest_of(self._slowest)
            if self._unfinished:
                for request in batch:
                    self._unfinished.pop(request.number, None)
        if unfinished:
            changed = [request for request in unfinished if self._unfinished.get(request.number) != request]
            if changed:
                self._append([{"requests": changed}])
            self._unfinished = {request.number: request for request in unfinished}

    def mark_stopped(self) -> None:
        """An empty file needs no block, so a full disk still takes one."""
        with suppress(OSError):
            requests_stop_marker(*self._place).touch(0o600)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _append(self, records: Iterable[object]) -> None:
        if self._file is None:
            self._file = FileIO(requests_path(*self._place, 0), "x", opener=run_file)
        elif self._bytes >= REQUEST_BYTES_PER_FILE:
            self._start_next_file(self._file)
        data = lines(records)
        write_all(self._file, data)
        self._bytes += len(data)

    def _start_next_file(self, full: FileIO) -> None:
        self._file = FileIO(requests_path(*self._place, self._number + 1), "x", opener=run_file)
        full.close()
        self._number, self._bytes = self._number + 1, 0
        self._slowest = _within_bytes(_slowest_of(self._slowest))
        opening: list[object] = [{"earlier": self._finished, "until_ns": self._until_ns, "slowest": self._slowest}]
        opening.append({"requests": list(self._unfinished.values())})
        opening += [{"warning": warning} for warning in self._warnings]
        data = lines(opening)
        write_all(self._file, data)
        self._bytes = min(len(data), REQUEST_BYTES_PER_FILE // 2)
        requests_path(*self._place, self._number - _FILES_KEPT).unlink(missing_ok=True)


def _slowest_of(requests: list[Request]) -> list[Request]:
    """The two rankings take turns, so that the slowest of both come first."""
    by_latency = nlargest(SLOWEST_KEPT, requests, key=lambda request: request.latency_ns or 0)
    by_ttft = nlargest(SLOWEST_KEPT, requests, key=lambda request: request.ttft_ns or 0)
    in_turns = chain.from_iterable(zip(by_latency, by_ttft, strict=True))
    return list({request.number: request for request in in_turns}.values())


def _within_bytes(requests: list[Request]) -> list[Request]:
    """A very long prompt has a piece for each of thousands of steps."""
    kept, size = [], 0
    for request in requests:
        size += len(lines([request]))
        if size > _SLOWEST_BYTES:
            break
        kept.append(request)
    return kept
