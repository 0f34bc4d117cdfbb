"""Reads runs, whole or while they grow."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ledgerprobe.errors import InputError
from ledgerprobe.ledger.model import Model, Worker
from ledgerprobe.ledger.overhead import Overhead
from ledgerprobe.ledger.plan import Plan
from ledgerprobe.ledger.program import Key, Observation, Program
from ledgerprobe.ledger.startup import LateCompile, Startup
from ledgerprobe.ledger.step import Pass, Phase, Step, Tally
from ledgerprobe.ledger.trace import Activities, Activity, Assumptions, DramSample, TracedStep
from ledgerprobe.store.directory import STREAM_PATTERN, check_run

_RECENT_STEPS_KEPT = 200


class _Line(msgspec.Struct):
    worker: Worker | None = None
    model: Model | None = None
    startup: Startup | None = None
    compile: LateCompile | None = None
    overhead: Overhead | None = None
    key: Key | None = None
    program: Program | None = None
    observation: Observation | None = None
    steps: tuple[Step, ...] = ()
    assumptions: Assumptions | None = None
    plan: Plan | None = None
    activities: Activities | None = None
    traced_step: TracedStep | None = None
    dram: tuple[DramSample, ...] = ()
    warning: str | None = None
    closed: bool = False


_decode = msgspec.json.Decoder(_Line).decode


@dataclass
class RankLog:
    """All that one rank has recorded, with its steps summed."""

    worker: Worker
    rank: int  # the worker's, unless an earlier engine in the run has that number
    model: Model = field(default_factory=Model)
    startup: Startup | None = None
    overhead: Overhead | None = None
    late_compiles: list[LateCompile] = field(default_factory=list)
    keys: dict[int, Key] = field(default_factory=dict)
    programs: dict[int, Program] = field(default_factory=dict)
    observations: dict[int, Observation] = field(default_factory=dict)
    phases: dict[Phase, Tally] = field(default_factory=lambda: defaultdict(Tally))
    observed_steps: dict[Phase, int] = field(default_factory=lambda: defaultdict(int))
    passes: dict[tuple[Phase, int, int | None], Tally] = field(default_factory=lambda: defaultdict(Tally))
    recent_decodes: dict[int, deque[Step]] = field(default_factory=dict)  # by batch size
    assumptions: Assumptions = field(default_factory=Assumptions)
    plan: Plan | None = None
    activities: dict[int, Activity] = field(default_factory=dict)
    traced_steps: list[TracedStep] = field(default_factory=list)
    dram_samples: list[DramSample] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    damaged_records: int = 0
    closed: bool = False
    _size_lengths: dict[int, int] = field(default_factory=dict)

    def take(self, line: _Line) -> None:
        """Raises ValueError or KeyError for a record that contradicts the earlier ones."""
        self.model = line.model or self.model
        self.startup = line.startup or self.startup
        self.overhead = line.overhead or self.overhead
        self.closed |= line.closed
        if line.compile:
            self.late_compiles.append(line.compile)
        if line.warning:
            self.warnings.append(line.warning)
        if line.key:
            self.keys[line.key.id] = line.key
        if line.program:
            self.programs[line.program.id] = line.program
        if line.observation:
            self._take_observation(line.observation)
        for step in line.steps:
            self._take_step(step)
        self.assumptions = line.assumptions or self.assumptions
        self.plan = line.plan or self.plan
        self.dram_samples += line.dram
        if line.activities:
            self.activities.update(enumerate(line.activities.items, line.activities.first_id))
        if line.traced_step:
            self._take_traced_step(line.traced_step)

    def _take_traced_step(self, step: TracedStep) -> None:
        lengths = {len(column) for column in (step.activities, step.times_ns, step.counts, step.dram_bytes) if column}
        if (
            len(lengths) > 1
            or len(step.times_ns) != len(step.activities)
            or not self.activities.keys() >= {*step.activities}
        ):
            raise ValueError("columns do not match the activities")
        self.traced_steps.append(step)

    def _take_observation(self, observation: Observation) -> None:
        operands = sum(len(launch.operands) for launch in self.programs[observation.program].launches)
        known_extents = range(len(observation.extents))
        if operands != len(observation.operands) or not all(index in known_extents for index in observation.operands):
            raise ValueError("operands do not match the program")
        self._check_size(observation.key, observation.size)
        self.observations[observation.id] = observation

    def _take_step(self, step: Step) -> None:
        if not 0 < step.tokens <= step.padded_tokens or step.requests < 1:
            raise ValueError("impossible step")
        passes = [entry for entry in step.full_passes() if entry.key in self.keys]
        for entry in passes:
            self._check_size(entry.key, (0, 0) if entry.size is None else entry.size)
        self.phases[step.phase].add(step)
        self.observed_steps[step.phase] += step.observed
        for entry in passes:
            self.passes[step.phase, entry.key, self.observation_of(entry)].add(step, entry.size)
        if step.phase == "decode":
            self.recent_decodes.setdefault(step.requests, deque(maxlen=_RECENT_STEPS_KEPT)).append(step)

    def _check_size(self, key: int, size: tuple[int, ...]) -> None:
        if self._size_lengths.setdefault(self.keys[key].id, len(size)) != len(size):
            raise ValueError("sizes of one key differ in length")

    def observation_of(self, entry: Pass) -> int | None:
        """A pass whose observation was lost is treated as an unobserved one."""
        return entry.observation if entry.observation in self.observations else None


class _Stream:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.log: RankLog | None = None

    def new_lines(self) -> Iterator[_Line | None]:
        """None stands for a damaged line. A last line with no end is left for the next call."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                for raw in file:
                    line = _parse(raw)
                    if line is None and not raw.endswith(b"\n"):
                        return
                    self.offset += len(raw)
                    if raw.strip():
                        yield line
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from error


def _parse(raw: bytes) -> _Line | None:
    try:
        return _decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


class Run:
    """One run, in one directory or in one for each node."""

    def __init__(self, directories: Iterable[Path]) -> None:
        self.directories = list({directory.resolve(): directory for directory in directories}.values())
        for directory in self.directories:
            check_run(directory)
        self._streams: dict[Path, _Stream] = {}

    @property
    def ranks(self) -> list[RankLog]:
        return sorted((stream.log for stream in self._streams.values() if stream.log), key=lambda log: log.rank)

    @property
    def unreadable_files(self) -> list[Path]:
        return [stream.path for stream in self._streams.values() if stream.log is None]

    def new_steps(self) -> Iterator[tuple[RankLog, Step]]:
        """Read what has been written since the last call."""
        self._open_new_streams()
        for stream in self._streams.values():
            if log := stream.log:
                for line in stream.new_lines():
                    try:
                        if line is None:
                            raise ValueError("not a record")
                        log.take(line)
                    except (ValueError, KeyError):
                        log.damaged_records += 1
                    else:
                        yield from ((log, step) for step in line.steps)

    def _open_new_streams(self) -> None:
        found: list[tuple[Worker, _Stream]] = []
        for directory in self.directories:
            for path in sorted(directory.glob(STREAM_PATTERN)):
                stream = self._streams.setdefault(path, _Stream(path))
                if stream.offset == 0 and (first := next(stream.new_lines(), None)) and first.worker:
                    found.append((first.worker, stream))
        taken = {log.rank for log in self.ranks}
        for worker, stream in sorted(found, key=lambda pair: pair[0].started_ns):
            rank = worker.rank
            while rank in taken:
                rank += max(worker.world_size, 1)
            taken.add(rank)
            stream.log = RankLog(worker, rank)


def read_run(directories: Iterable[Path]) -> Run:
    run = Run(directories)
    deque(run.new_steps(), maxlen=0)
    return run
