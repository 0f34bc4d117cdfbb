"""Keeps a rank's steps within a size cap. Each file opens with the totals of all steps before it."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache
from io import FileIO
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from ledgerprobe.ledger.step import NotedRun, Phase, Step, StepNumbers, StepTemplate, join_step
from ledgerprobe.ledger.timing import TIMED_STEPS_KEPT, TimedStep
from ledgerprobe.ledger.totals import Tally, Totals
from ledgerprobe.store.directory import run_file, share, steps_path

StepRow = tuple[StepTemplate, StepNumbers]

STEP_BYTES_PER_FILE = 2_000_000
_FILES_KEPT = 2
_SAMPLES_KEPT = 1000
_FIRST_SAMPLE_INTERVAL_NS = 10 * 10**9
_STEPS_SUMMED_AT_ONCE = 2000  # more would take memory, and keep the engine's thread waiting for longer


def _plain(value: Any) -> object:
    """A record's fields, or the numbers of a tensor or of NumPy."""
    return value.tolist() if hasattr(value, "tolist") else vars(value)


_encode = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False).encode


def lines(records: Iterable[object]) -> bytes:
    return "".join([_encode(record) + "\n" for record in records]).encode()


def write_all(file: FileIO, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[file.write(unwritten) :]


_text_of_run = lru_cache(maxsize=4096)(_encode)


@lru_cache(maxsize=64)
def _text_before_runs(phase: Phase, windows: tuple[int, ...]) -> str:
    """A step's JSON with its numbers left open, which is several times quicker to fill than to encode."""
    contexts = ",".join(f"[{window},%d,%d]" for window in windows)
    return f'[%d,%d,"{phase}",%d,%d,%d,[{contexts}],['


class _RollUp:
    """Adds steps to totals many at a time, so that the loops over their numbers run in C."""

    def __init__(self) -> None:
        self.totals = Totals()
        self._waiting = 0
        # By phase and windows, and then by segment run. None stands for the whole step.
        self._steps: dict[tuple[Phase, tuple[int, ...]], dict[NotedRun | None, list[StepNumbers]]] = {}

    def add(self, template: StepTemplate, steps: list[StepNumbers]) -> None:
        phase, windows, runs = template
        by_run = self._steps.setdefault((phase, windows), defaultdict(list))
        for run in (None, *runs):
            by_run[run] += steps
        self._waiting += len(steps)
        if self._waiting >= _STEPS_SUMMED_AT_ONCE:
            self.add_up()

    def add_up(self) -> None:
        for (phase, windows), by_run in self._steps.items():
            self.totals.phases[phase].merge(_tally(windows, by_run[None], []))
            # Runs of one path differ in size, and are summed together.
            by_path: dict[tuple[int, int | None], tuple[list[StepNumbers], list[tuple[int, ...]]]] = {}
            for run, steps in by_run.items():
                if run is not None:
                    path, size, observation = (run, None, None) if isinstance(run, int) else run
                    all_steps, sizes = by_path.setdefault((path, observation), ([], []))
                    all_steps += steps
                    sizes += map(itemgetter(3, 4), steps) if size is None else [size] * len(steps)
            observed: set[StepNumbers] = set()
            for (path, observation), (steps, sizes) in by_path.items():
                self.totals.runs[phase, path, observation].merge(_tally(windows, steps, sizes))
                observed.update(() if observation is None else steps)
            self.totals.observed_steps[phase] += len(observed)
        self._steps, self._waiting = {}, 0


def _tally(windows: tuple[int, ...], steps: list[StepNumbers], sizes: list[tuple[int, ...]]) -> Tally:
    _, *columns = zip(*steps, strict=True)
    wall_ns, tokens, padded_tokens, requests, *contexts = map(sum, columns)
    size = tuple(map(sum, zip(*sizes, strict=True))) if sizes else (padded_tokens, requests)
    context_tokens, pairs = (Counter(dict(zip(windows, contexts[at::2], strict=True))) for at in (0, 1))
    return Tally(len(steps), tokens, padded_tokens, requests, wall_ns, size, context_tokens, pairs, Counter(columns[2]))


class StepFiles:
    def __init__(self, stream: Path) -> None:
        self._stream = stream
        self._sums = _RollUp()
        self._samples: list[Step] = []
        self._interval_ns = _FIRST_SAMPLE_INTERVAL_NS
        self._sample_due_ns: dict[str, int] = {}
        self._timed: deque[TimedStep] = deque()
        self._number = self._step_bytes = 0
        self._file = FileIO(steps_path(stream, 0), "x", opener=run_file)

    @property
    def is_full(self) -> bool:
        return self._step_bytes >= STEP_BYTES_PER_FILE

    def write(self, rows: list[StepRow], timed: list[TimedStep], others: Iterable[object]) -> None:
        if self.is_full:
            self._start_next_file()
        for trace in filter(None, (step.trace for step in timed)):
            share(self._stream.with_name(trace))
        texts = self._take(rows)
        data = f'{{"steps":[{",".join(texts)}]}}\n'.encode() if texts else b""
        data += lines([*({"timed_step": step} for step in timed), *others])
        write_all(self._file, data)
        self._step_bytes += len(data)
        self._timed += timed
        while len(self._timed) > TIMED_STEPS_KEPT:
            if oldest := self._timed.popleft().trace:
                self._stream.with_name(oldest).unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()

    def _take(self, rows: list[StepRow]) -> list[str]:
        texts = []
        for template, alike in groupby(rows, itemgetter(0)):
            (phase, windows, runs), steps = template, [numbers for _, numbers in alike]
            text = f"{_text_before_runs(phase, windows)}{','.join(map(_text_of_run, runs))}]]"
            texts += [text % numbers for numbers in steps]
            self._sums.add(template, steps)
            if steps[0][0] >= self._sample_due_ns.get(phase, 0):
                self._sample(join_step(template, steps[0]))
        if rows:
            self._sums.totals.latest_ns = sum(rows[-1][1][:2])
        return texts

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
        self._sums.add_up()
        rollup = self._sums.totals.roll_up(sorted(self._samples, key=lambda step: step.start_ns))
        write_all(self._file, lines([{"rollup": rollup}, *({"timed_step": step} for step in self._timed)]))
        # Only now are the older files' steps safe without them.
        steps_path(self._stream, self._number - _FILES_KEPT).unlink(missing_ok=True)
