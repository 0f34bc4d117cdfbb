"""Sums a growing run's windows into its files and removes them, so that a run of any length keeps them all."""

import fcntl
import os
import threading
from collections import deque
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from ledgerprobe.errors import InputError
from ledgerprobe.sources.timing.windows import new_sums
from ledgerprobe.store.directory import STREAM_PATTERN, names_by_stream, timed_sums_path, window_numbers
from ledgerprobe.store.rank_log import Line, RankLog
from ledgerprobe.store.records.timed_sums import TimedSums, joined
from ledgerprobe.store.stream import Stream
from ledgerprobe.store.sums_file import SumsFile
from ledgerprobe.store.timed_log import TimedLog
from ledgerprobe.store.window_files import remove_window

MOST_BYTES = 8_000_000  # of one rank's sums
_POLL_SECONDS = 1.0
_EXIT_SECONDS = 1.0


class WindowSumming:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._streams: dict[str, Stream] = {}
        self._parsed: dict[bytes, Line | None] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> "WindowSumming":
        self._thread.start()
        return self

    def close(self) -> None:
        """What it has no time for stays in its files, where any reader finds it."""
        self._stopping.set()
        self._thread.join(_EXIT_SECONDS)

    def sum_all(self) -> None:
        """A run that cannot be written to keeps its latest windows as they are."""
        with suppress(OSError, InputError):
            for stream, names in names_by_stream(os.listdir(self._directory)).items():
                if fnmatch(stream, STREAM_PATTERN) and window_numbers(self._directory / stream, names):
                    self._sum_rank(self._directory / stream, names)

    def _follow(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            self.sum_all()
        self.sum_all()

    def _sum_rank(self, path: Path, names: list[str]) -> None:
        with path.open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # A launcher and an exporter may both follow the run.
                return
            except OSError:  # Some network mounts have no locks, and a reader leaves out what was summed twice.
                pass
            if log := self._read(path, names):
                for summed in [number for number in log.timed.waiting if number <= log.timed.last_number]:
                    remove_window(path, summed)
                for sums in new_sums(log):
                    SumsFile(timed_sums_path(path), TimedSums).append([sums], joined, MOST_BYTES)
                    log.timed.add(sums)
                    remove_window(path, sums.last_number)
                if log.closed:
                    del self._streams[path.name]

    def _read(self, path: Path, names: list[str]) -> RankLog | None:
        """All but the steps, which are most of a run and are not needed."""
        stream = self._streams.setdefault(path.name, Stream(path, self._parsed))
        if stream.log is None and (worker := stream.worker()):
            stream.log = RankLog(worker, worker.rank, path.parent, timed=TimedLog(path, keeps_history=False))
        stream.names = [name for name in names if not name.startswith("steps-")]
        if stream.log:
            deque(stream.new_steps(stream.log), maxlen=0)
        return stream.log
