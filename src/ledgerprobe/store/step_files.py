"""Keeps a rank's steps within a size cap. Each file opens with the totals of all steps before it."""

import json
from collections import deque
from collections.abc import Iterable
from functools import cached_property, lru_cache
from io import FileIO
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

from ledgerprobe.ledger.step import Outline, Step
from ledgerprobe.ledger.timing import TIMED_STEPS_KEPT, TimedStep
from ledgerprobe.store.directory import owner_only, steps_path

if TYPE_CHECKING:
    from ledgerprobe.ledger.totals import Totals

Row = tuple[Outline, tuple[int, ...]]

STEP_BYTES_PER_FILE = 2_000_000
_FILES_KEPT = 2
_SAMPLES_KEPT = 1000
_FIRST_SAMPLE_INTERVAL_NS = 10 * 10**9

_encode = json.JSONEncoder(separators=(",", ":"), default=vars, check_circular=False).encode


def lines(records: Iterable[object]) -> bytes:
    return "".join([_encode(record) + "\n" for record in records]).encode()


def write_all(file: FileIO, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[file.write(unwritten) :]


@lru_cache(maxsize=1024)
def _template(outline: Outline) -> str:
    """A step's JSON with its numbers left open, which is several times quicker to fill than to encode."""
    contexts = ",".join(f"[{window},%d,%d]" for window in outline.windows)
    return f"[%d,%d,{_encode(outline[:4])[1:-1]},[{contexts}],{_encode(outline.passes)}]"


class StepFiles:
    def __init__(self, stream: Path) -> None:
        self._stream = stream
        self._unsummed: dict[Outline, tuple[int, list[int]]] = {}  # this file's steps
        self._samples: list[Step] = []
        self._interval_ns = _FIRST_SAMPLE_INTERVAL_NS
        self._sample_due_ns: dict[str, int] = {}
        self._timed: deque[TimedStep] = deque()
        self._number = self._step_bytes = self._latest_ns = 0
        self._file = FileIO(steps_path(stream, 0), "x", opener=owner_only)

    @property
    def is_full(self) -> bool:
        return self._step_bytes >= STEP_BYTES_PER_FILE

    def write(self, rows: list[Row], timed: list[TimedStep], others: Iterable[object]) -> None:
        if self.is_full:
            self._start_next_file()
        texts: list[str] = []
        for outline, group in groupby(rows, itemgetter(0)):
            alike = list(map(itemgetter(1), group))
            texts += map(_template(outline).__mod__, alike)
            self._count(outline, alike)
        data = f'{{"steps":[{",".join(texts)}]}}\n'.encode() if texts else b""
        data += lines([*({"timed_step": step} for step in timed), *others])
        write_all(self._file, data)
        self._step_bytes += len(data)
        self._timed += timed
        while len(self._timed) > TIMED_STEPS_KEPT:
            if trace := self._timed.popleft().trace:
                self._stream.with_name(trace).unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()

    @cached_property
    def _totals(self) -> "Totals":
        from ledgerprobe.ledger.totals import Totals  # a tenth of the probe's imports, which can wait for a roll-up

        return Totals()

    def _count(self, outline: Outline, alike: list[tuple[int, ...]]) -> None:
        count, sums = self._unsummed.get(outline) or (0, [0] * len(alike[0]))
        self._unsummed[outline] = (count + len(alike), list(map(sum, zip(sums, *alike, strict=True))))
        self._latest_ns = alike[-1][0] + alike[-1][1]
        if alike[0][0] >= self._sample_due_ns.get(outline.phase, 0):
            self._sample(outline.step(alike[0]))

    def _sample(self, step: Step) -> None:
        self._sample_due_ns[step.phase] = step.start_ns + self._interval_ns
        self._samples.append(step)
        if len(self._samples) > _SAMPLES_KEPT:
            by_phase = sorted(self._samples, key=lambda step: (step.phase, step.start_ns))
            self._samples, self._interval_ns = by_phase[::2], 2 * self._interval_ns

    def _start_next_file(self) -> None:
        following = FileIO(steps_path(self._stream, self._number + 1), "x", opener=owner_only)
        self._file.close()
        self._file, self._number, self._step_bytes = following, self._number + 1, 0
        while self._unsummed:
            outline, (count, sums) = self._unsummed.popitem()
            self._totals.add_alike(count, summed := outline.step(sums), summed.full_passes())
        self._totals.latest_ns = self._latest_ns
        rollup = self._totals.roll_up(sorted(self._samples, key=lambda step: step.start_ns))
        write_all(self._file, lines([{"rollup": rollup}, *({"timed_step": step} for step in self._timed)]))
        # Only now are the older files' steps safe without them.
        steps_path(self._stream, self._number - _FILES_KEPT).unlink(missing_ok=True)
