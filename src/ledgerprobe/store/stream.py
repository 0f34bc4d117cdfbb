"""Reads one rank's files, whole or while they grow."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from hashlib import sha256
from os import fstat
from pathlib import Path
from typing import BinaryIO

import msgspec

from ledgerprobe.errors import blaming
from ledgerprobe.store.directory import intervals_path, steps_files, why_stopped
from ledgerprobe.store.json_lines import LONGEST_INTEGER, cleaned
from ledgerprobe.store.lives import End
from ledgerprobe.store.rank_log import Line, RankLog
from ledgerprobe.store.records.model import Worker
from ledgerprobe.store.records.step import Step

_LONG_NUMBER = b"0" * (LONGEST_INTEGER + 1)
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)
_CLOSING_BYTES = 64  # The record that closes a stream is its last, and is short.
_COMMON_TO_RANKS = (b'{"model"', b'{"key"', b'{"site"', b'{"program"', b'{"observation"', b'{"graph"')
_decode = msgspec.json.Decoder(Line).decode


class Stream:
    """One rank's files."""

    def __init__(self, path: Path, parsed: dict[bytes, Line | None]) -> None:
        """`parsed` is common to a run's streams, so that their equal records are one object."""
        self.path = path
        self.names: list[str] = []  # of its other files
        self._parsed = parsed
        self._end: tuple[object, End | None] = (None, None)  # with the sizes of the files that it was read from
        self.log: RankLog | None = None
        self._offsets: dict[Path, int] = {}
        self._steps_file = 0  # the number of the one being read
        self._yielded_ns = -1

    def worker(self) -> Worker | None:
        """None unless it is the first record, and has not been asked for."""
        if self._offsets.get(self.path):
            return None
        with blaming(self.path), self.path.open("rb") as file:
            first = next(self._new_lines(self.path, file), None)
        return first.worker if first else None

    def new_steps(self, log: RankLog) -> Iterator[Step]:
        with blaming(self.path), ExitStack() as stack:
            # Steps refer to records that were written before them, so their files are measured first.
            sources: list[tuple[Path, BinaryIO, int | None]] = []
            for number, path in steps_files(self.path, self.names):
                with suppress(FileNotFoundError):  # rolled up meanwhile
                    if number >= self._steps_file:
                        file = stack.enter_context(path.open("rb"))
                        sources.append((path, file, fstat(file.fileno()).st_size))
                        self._steps_file = number
            for line in self._new_lines(self.path, stack.enter_context(self.path.open("rb"))):
                yield from self._take(log, line)
            log.timed.find_windows(self.names)
            log.timed.read_sums(log.checked_sums)
            for path, source, end in sources:
                for line in self._new_lines(path, source, end):
                    yield from self._take(log, line)
            self._offsets = {path: self._offsets.get(path, 0) for path in (self.path, *(s[0] for s in sources))}
        if (cause := why_stopped(self.path, self.names)) and cause not in log.warnings:
            log.warnings.append(cause)

    def end(self) -> End:
        """It comes from the last lines alone, so a rank that has been replaced need not be read."""
        sizes = {}
        with blaming(self.path):
            for path in (self.path, *(path for _, path in steps_files(self.path, self.names))):
                with suppress(FileNotFoundError):  # It has been rolled up meanwhile.
                    sizes[path] = path.stat().st_size
            known_sizes, end = self._end
            if end is None or known_sizes != sizes:
                end = End(_last_step_end_ns(list(sizes)[1:]), _is_closed(self.path))
                self._end = (sizes, end)
        return end

    def read_intervals(self) -> None:
        """If an interval has been lost, the latest roll-up stands in for all of them."""
        if (log := self.log) and log.history and log.history.intervals:
            path = intervals_path(self.path)
            with blaming(path), suppress(FileNotFoundError, ValueError), path.open("rb") as file:
                records = (line.interval for line in self._new_lines(path, file) if line)
                log.history.divide([log.checked(interval) for interval in records if interval])

    def _take(self, log: RankLog, line: Line | None) -> Iterable[Step]:
        try:
            if line is None:
                raise ValueError("not a record")
            log.take(line)
        except (ValueError, KeyError):
            log.damaged_records += 1
            return ()
        steps = line.steps
        if line.rollup:
            steps = tuple(step for step in line.rollup.samples if step.start_ns > self._yielded_ns)
        self._yielded_ns = steps[-1].start_ns if steps else self._yielded_ns
        return steps

    def _record(self, raw: bytes) -> Line | None:
        if not raw.startswith(_COMMON_TO_RANKS):
            return _parse(raw)
        digest = sha256(raw).digest()
        if digest not in self._parsed:
            self._parsed[digest] = _parse(raw)
        return self._parsed[digest]

    def _new_lines(self, path: Path, file: BinaryIO, end: int | None = None) -> Iterator[Line | None]:
        """None stands for a damaged line. A last line with no end is left for the next call."""
        offset = file.seek(self._offsets.get(path, 0))
        for raw in file:
            line, offset = self._record(raw), offset + len(raw)
            if (line is None and not raw.endswith(b"\n")) or (end is not None and offset > end):
                return
            self._offsets[path] = offset
            if raw.strip():
                yield line


def _is_closed(stream: Path) -> bool:
    with stream.open("rb") as file:
        file.seek(max(fstat(file.fileno()).st_size - _CLOSING_BYTES, 0))
        return any(line and line.closed for line in map(_parse, file))


def _last_step_end_ns(steps_paths: list[Path]) -> int:
    for path in reversed(steps_paths):
        with suppress(FileNotFoundError):
            for line in filter(None, map(_parse, reversed(path.read_bytes().splitlines()))):
                if line.steps:
                    return line.steps[-1].start_ns + line.steps[-1].wall_ns
                if line.rollup:
                    return line.rollup.latest_ns
    return 0


def _parse(raw: bytes) -> Line | None:
    try:
        # Earlier releases stored some URLs whole, and a config's numbers as they were.
        has_long_number = _LONG_NUMBER in raw.translate(_DIGITS_ALIKE)
        return _decode(cleaned(raw.decode().removeprefix("\ufeff"), has_long_number))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
