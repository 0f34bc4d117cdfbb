"""Appends one rank's records to its files, from a thread of its own."""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from io import FileIO
from pathlib import Path

from ledgerprobe.store.directory import join_run, run_file, stop_marker
from ledgerprobe.store.flushing import FlushThread, drain
from ledgerprobe.store.json_lines import lines, write_all
from ledgerprobe.store.records.model import Worker
from ledgerprobe.store.records.step import Step
from ledgerprobe.store.records.timing import WINDOWS_KEPT, Window
from ledgerprobe.store.start_marks import mark_start
from ledgerprobe.store.step_files import StepFiles
from ledgerprobe.store.window_files import write_windows

_GAUGE_SECONDS = 5.0
_STEPS_QUEUED = 50_000  # bounds memory while a disk hangs


def stream_path(run: Path, rank: int) -> Path:
    return run / f"rank-{rank}-{os.urandom(4).hex()}.jsonl"


def append_records(stream: Path, records: Iterable[tuple[str, object]]) -> None:
    """For importers, which have no engine to keep waiting."""
    with open(stream, "ab", opener=run_file) as file:
        if file.tell():
            file.write(b"\n")  # The last line may have been torn.
        file.writelines(lines([{kind: record}]) for kind, record in records)


class StreamWriter:
    """`add` and `add_step` only append in memory. A failed write goes to `on_error`, once.

    `gauges` gives records that replace their earlier selves, and is asked every few seconds. `finish` is given
    each flush's steps, and whether it is the last, and returns those to write.
    """

    def __init__(
        self,
        run: Path,
        rank: int,
        on_error: Callable[[Exception], None],
        gauges: Callable[[], dict[str, object]] = dict,
    ) -> None:
        self._start_mark = mark_start(run)
        join_run(run)
        self.path = stream_path(run.absolute(), rank)
        self.record_bytes = 0  # of all but steps, which are capped
        self.spent_ns = 0
        self.serving_ns = 0  # from the first step to the last of each flush
        self.dropped_steps = 0
        self.windows_kept: int | None = WINDOWS_KEPT
        self.finish: Callable[[list[Step], bool], list[Step]] = lambda steps, _: steps
        self._steps: deque[Step] = deque(maxlen=_STEPS_QUEUED)
        self._file = FileIO(self.path, "x", opener=run_file)
        self._step_files = StepFiles(self.path)
        self._on_error = on_error
        self._gauges = gauges
        self._gauges_due = 0.0
        self._records: deque[object] = deque()
        self._windows: deque[Window] = deque()
        self.add_window = self._windows.append
        self._lock = threading.RLock()
        self.thread = FlushThread("ledgerprobe-writer", self.flush, self.close)
        self.thread.start()

    def add(self, kind: str, record: object) -> None:
        if isinstance(record, Worker):
            record = replace(record, start_mark=self._start_mark)
        self._records.append({kind: record})

    def add_step(self, step: Step) -> None:
        if len(self._steps) == _STEPS_QUEUED:
            self.dropped_steps += 1
        self._steps.append(step)

    def flush(self) -> None:
        if self.thread.is_in_a_fork:
            return
        with self._lock:
            started_ns = time.thread_time_ns()
            # Steps are taken first and written last, as they refer to the other records.
            windows, steps, records = drain(self._windows), drain(self._steps), drain(self._records)
            if self._file.closed:
                return
            try:
                self._write(records, self.finish(steps, self.thread.is_stopped), windows)
            except Exception as error:
                self._stop(error)
            self.spent_ns += time.thread_time_ns() - started_ns

    def close(self) -> None:
        if not self.thread.stop():
            return
        with self._lock:
            self.flush()
            self.add("closed", True)
            self.flush()
            self._close_files()

    def _write(self, records: list[object], steps: list[Step], windows: list[Window]) -> None:
        if records:
            write_all(self._file, data := lines(records))
            self.record_bytes += len(data)
        write_windows(self.path, windows, self.windows_kept)
        closing = self.thread.is_stopped
        if steps:
            self.serving_ns += steps[-1].start_ns + steps[-1].wall_ns - steps[0].start_ns
        if not (steps or (closing and self.serving_ns)):
            return
        gauges: dict[str, object] = {}
        if closing or self._step_files.is_full or time.monotonic() >= self._gauges_due:
            gauges, self._gauges_due = self._gauges(), time.monotonic() + _GAUGE_SECONDS
            if not os.fstat(self._file.fileno()).st_nlink:  # writes would succeed, and fill the disk unseen
                raise FileNotFoundError(errno.ENOENT, "the run was deleted", str(self.path.parent))
        self._step_files.write(steps, [{kind: record} for kind, record in gauges.items()])

    def _stop(self, error: Exception) -> None:
        self._on_error(error)
        try:
            write_all(self._file, b"\n" + lines(drain(self._records)))
        except Exception:
            with suppress(OSError):  # an empty file needs no block, so a full disk still takes one
                stop_marker(self.path, getattr(error, "errno", None)).touch(0o600)
        self._close_files()

    def _close_files(self) -> None:
        for file in (self._file, self._step_files):
            with suppress(OSError):
                file.close()
