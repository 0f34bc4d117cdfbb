"""Appends one rank's records to its file, from a thread of its own."""

import atexit
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from ledgerprobe.store.directory import join_run, owner_only

FLUSH_SECONDS = 0.25


def stream_path(run: Path, rank: int) -> Path:
    return run / f"rank-{rank}-{os.urandom(4).hex()}.jsonl"


def append_records(stream: Path, records: Iterable[tuple[str, object]]) -> None:
    """For importers, which have no engine to keep waiting."""
    with open(stream, "ab", opener=owner_only) as file:
        file.write(b"\n" * bool(file.tell()))  # in case the last line was torn
        file.writelines(_line({kind: record}) for kind, record in records)


def _line(record: object) -> bytes:
    return json.dumps(record, separators=(",", ":"), default=vars).encode() + b"\n"


class StreamWriter:
    """`add` and `add_step` only append in memory. A failed write goes to `on_error`, once."""

    def __init__(self, run: Path, rank: int, on_error: Callable[[Exception], None]) -> None:
        join_run(run)
        self.path = stream_path(run, rank)
        self._file = open(self.path, "xb", buffering=0, opener=owner_only)  # noqa: SIM115
        self._on_error = on_error
        self._pid = os.getpid()
        self._pending: deque[object] = deque()
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self.add_step: Callable[[tuple[object, ...]], None] = self._pending.append
        threading.Thread(target=self._flush_until_closed, name="ledgerprobe-writer", daemon=True).start()
        atexit.register(self.close)

    def add(self, kind: str, record: object) -> None:
        self._pending.append({kind: record})

    def flush(self) -> None:
        if os.getpid() != self._pid:  # a forked child holds a copy of the parent's records
            self._pending.clear()
            return
        with self._lock:
            if self._file.closed:
                self._pending.clear()
                return
            try:
                unwritten = memoryview(self._take_lines())
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except Exception as error:
                self._file.close()
                self._on_error(error)

    def close(self) -> None:
        if os.getpid() != self._pid or self._closing.is_set():
            return
        self._closing.set()
        atexit.unregister(self.close)
        with self._lock:
            self.flush()
            self.add("closed", True)
            self.flush()
            self._file.close()

    def _flush_until_closed(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self.flush()

    def _take_lines(self) -> bytes:
        records: list[object] = []
        steps: list[object] = []
        for _ in range(len(self._pending)):
            item = self._pending.popleft()
            (steps if isinstance(item, tuple) else records).append(item)
        if steps:  # last, as they refer to the other records
            records.append({"steps": steps})
        return b"".join(map(_line, records))
