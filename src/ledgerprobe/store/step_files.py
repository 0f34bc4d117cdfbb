"""Keeps a rank's steps within a size cap. Each file opens with the totals of all steps before it."""

from collections.abc import Iterable
from io import FileIO
from pathlib import Path

from ledgerprobe.store.directory import run_file, steps_path
from ledgerprobe.store.intervals import IntervalsFile
from ledgerprobe.store.json_lines import lines, write_all
from ledgerprobe.store.records.step import Step
from ledgerprobe.store.records.totals import Totals

STEP_BYTES_PER_FILE = 2_000_000
SHORTEST_INTERVAL_NS = 30 * 10**9
_FILES_KEPT = 2
_SAMPLES_KEPT = 1000
_STEPS_SUMMED_AT_ONCE = 500  # a step costs half as much to sum among 500 as among 50
_FIRST_SAMPLE_INTERVAL_NS = 10 * 10**9


class StepFiles:
    def __init__(self, stream: Path) -> None:
        self._stream = stream
        self._totals = Totals()  # of the intervals that have ended
        self._intervals = IntervalsFile(stream)
        self._open_interval = Totals()
        self._unsummed: list[Step] = []
        self._samples: list[Step] = []
        self._interval_ns = _FIRST_SAMPLE_INTERVAL_NS
        self._sample_due_ns: dict[str, int] = {}
        self._number = self._step_bytes = 0
        self._file = FileIO(steps_path(stream, 0), "x", opener=run_file)

    @property
    def is_full(self) -> bool:
        return self._step_bytes >= STEP_BYTES_PER_FILE

    def write(self, steps: list[Step], others: Iterable[object]) -> None:
        if self.is_full:
            self._start_next_file()
        self._unsummed += steps
        if len(self._unsummed) >= _STEPS_SUMMED_AT_ONCE:
            self._sum(SHORTEST_INTERVAL_NS)
        for step in steps:
            if step.start_ns >= self._sample_due_ns.get(step.phase, 0):
                self._sample(step)
        batch = [{"steps": steps}] if steps else []
        data = lines([*batch, *others])
        write_all(self._file, data)
        self._step_bytes += len(data)

    def close(self) -> None:
        self._file.close()

    def _sum(self, interval_ends_after_ns: int) -> None:
        interval = self._open_interval
        interval.add_steps(self._unsummed)
        self._unsummed = []
        if interval.first_ns is not None and interval.latest_ns - interval.first_ns >= interval_ends_after_ns:
            self._open_interval, ended = Totals(), interval.roll_up()
            self._totals.add_rollup(ended)
            self._intervals.add(ended)

    def _sample(self, step: Step) -> None:
        self._sample_due_ns[step.phase] = step.start_ns + self._interval_ns
        self._samples.append(step)
        if len(self._samples) > _SAMPLES_KEPT:
            by_phase = sorted(self._samples, key=lambda step: (step.phase, step.start_ns))
            self._samples, self._interval_ns = by_phase[::2], 2 * self._interval_ns

    def _start_next_file(self) -> None:
        following = FileIO(steps_path(self._stream, self._number + 1), "x", opener=run_file)
        self._file.close()
        self._file, self._number, self._step_bytes = following, self._number + 1, 0
        self._sum(0)
        rollup = self._totals.roll_up(sorted(self._samples, key=lambda step: step.start_ns))
        write_all(self._file, lines([{"rollup": rollup}]))
        self._intervals.save()
        # Only now are the older files' steps safe without them.
        steps_path(self._stream, self._number - _FILES_KEPT).unlink(missing_ok=True)
