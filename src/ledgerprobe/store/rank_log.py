"""All that one rank has recorded, checked record by record."""

from collections import deque
from collections.abc import Collection, Iterable, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ledgerprobe.store.history import History
from ledgerprobe.store.records.model import Model, Worker
from ledgerprobe.store.records.overhead import Overhead
from ledgerprobe.store.records.plan import Plan
from ledgerprobe.store.records.program import CallSite, CapturedGraph, Observation, Program, SegmentPath
from ledgerprobe.store.records.startup import LateCompile, Startup
from ledgerprobe.store.records.step import Sample, SegmentRun, Step
from ledgerprobe.store.records.timed_sums import TimedSums
from ledgerprobe.store.records.timing import StepTimes, TimedStep, Window
from ledgerprobe.store.records.totals import Rollup, Totals
from ledgerprobe.store.records.trace import Activities, Activity, Assumptions, DramSample, TracedStep, span_of
from ledgerprobe.store.screening import screened_startup
from ledgerprobe.store.timed_log import TimedLog

_RECENT_STEPS_KEPT = 200


class Line(msgspec.Struct):
    worker: Worker | None = None
    model: Model | None = None
    startup: Startup | None = None
    compile: LateCompile | None = None
    kernel_build: LateCompile | None = None
    graph: CapturedGraph | None = None
    key: SegmentPath | None = None
    site: CallSite | None = None
    program: Program | None = None
    observation: Observation | None = None
    sample: Sample | None = None
    steps: tuple[Step, ...] = ()
    rollup: Rollup | None = None
    interval: Rollup | None = None
    timed_step: TimedStep | None = None
    overhead: Overhead | None = None
    step_times: tuple[StepTimes, ...] = ()
    assumptions: Assumptions | None = None
    plan: Plan | None = None
    activities: Activities | None = None
    traced_step: TracedStep | None = None
    dram: tuple[DramSample, ...] = ()
    scheduler: str | None = None
    warning: str | None = None
    refused: tuple[str, ...] = ()
    closed: bool = False

    def __post_init__(self) -> None:
        if observation := self.observation:
            nodes = {index for indices in observation.launch_nodes for index in indices or ()}
            if not (_index(observation.operands, observation.extents) and _index(nodes, observation.nodes)):
                raise ValueError("an observation names extents or nodes that it lacks")


def _index(indices: Collection[int], items: Sized) -> bool:
    return not indices or 0 <= min(indices) <= max(indices) < len(items)


@dataclass
class RankLog(Totals):
    worker: Worker
    rank: int  # the worker's, unless another engine runs beside it with that number
    directory: Path = field(default_factory=Path)
    serial: int = 0  # no other worker of the run has it, and it never changes
    life: int = 1  # of the run, in which it started
    replaced_in_life: int | None = None
    model: Model = field(default_factory=Model)
    startup: Startup | None = None
    overhead: Overhead | None = None
    late_compiles: list[LateCompile] = field(default_factory=list)
    kernel_builds: list[LateCompile] = field(default_factory=list)
    graphs: list[CapturedGraph] = field(default_factory=list)
    paths: dict[int, SegmentPath] = field(default_factory=dict)
    sites: dict[str, CallSite] = field(default_factory=dict)
    programs: dict[int, Program] = field(default_factory=dict)
    observations: dict[int, Observation] = field(default_factory=dict)
    fitted_observations: list[Observation] = field(default_factory=list)  # all but those of samples
    samples: list[Sample] = field(default_factory=list)  # of the whole run, even in a window
    recent_decodes: dict[int, deque[Step]] = field(default_factory=dict)  # by batch size
    history: History | None = None  # None while a run is followed, which must take little memory
    timed: TimedLog = field(default_factory=TimedLog)
    has_only_timed_steps: bool = False
    step_times: tuple[StepTimes, ...] = ()  # of a sample, in runs whose steps have no time on the device
    assumptions: Assumptions = field(default_factory=Assumptions)
    plan: Plan | None = None
    activities: dict[int, Activity] = field(default_factory=dict)
    traced_steps: list[TracedStep] = field(default_factory=list)
    dram_samples: list[DramSample] = field(default_factory=list)
    scheduler: str | None = None  # the name in the files of its requests
    window_ns: tuple[float, float] | None = None  # to which `between` has narrowed it
    warnings: list[str] = field(default_factory=list)
    refused: tuple[str, ...] = ()  # the calls that the emulated GPU lacked
    damaged_records: int = 0
    closed: bool = False
    _size_lengths: dict[int, int] = field(default_factory=dict)
    _operand_counts: dict[int, int] = field(default_factory=dict)  # by program

    @property
    def has_ended(self) -> bool:
        return self.closed or self.replaced_in_life is not None

    @property
    def span_ns(self) -> tuple[int, int] | None:
        """From the first step's start to the last one's end, counted from the worker's start."""
        if steps := [step for step in self.traced_steps if step.form != "summary"]:
            return span_of(steps)
        return (self.first_ns or 0, self.latest_ns) if self.phases else None

    def take(self, line: Line) -> None:
        """Raises ValueError or KeyError for a record that contradicts the earlier ones."""
        self.model = line.model or self.model
        if line.startup:
            self.startup = screened_startup(line.startup)
            if self.worker.stand_ins:  # A few layers leave far more room than the whole model would.
                self.startup = replace(self.startup, kv_cache_tokens=None)
        self.overhead = line.overhead or self.overhead
        self.step_times = line.step_times or self.step_times
        self.scheduler = line.scheduler or self.scheduler
        self.refused = line.refused or self.refused
        self.closed |= line.closed
        if line.compile:
            self.late_compiles.append(line.compile)
        if line.kernel_build:
            self.kernel_builds.append(line.kernel_build)
        if line.warning:
            self.warnings.append(line.warning)
        if line.graph:
            self.graphs.append(line.graph)
        if line.key:
            self.paths.setdefault(line.key.id, line.key)
        if line.site:
            self.sites.setdefault(line.site.id, line.site)
        if line.program:
            self.programs.setdefault(line.program.id, line.program)
        if line.observation:
            self._take_observation(line.observation)
        if line.sample:
            self._take_sample(line.sample)
        if line.rollup:
            self._take_rollup(line.rollup)
        if line.steps:
            self._take_steps(line.steps)
        if line.timed_step:
            self.check_window(window := line.timed_step.as_window())
            self.timed.of_earlier_release.append(window)
        self.assumptions = line.assumptions or self.assumptions
        self.plan = line.plan or self.plan
        self.dram_samples += line.dram
        if line.activities:
            self.activities.update(enumerate(line.activities.items, line.activities.first_id))
        if line.traced_step:
            self._take_traced_step(line.traced_step)

    def runs_of(self, step: Step) -> list[SegmentRun]:
        """Less those whose path was lost. One whose observation was lost counts as unobserved."""
        if not 0 < step.tokens <= step.padded_tokens or step.requests < 1:
            raise ValueError("impossible step")
        runs = [entry for entry in step.segment_runs() if entry.path in self.paths]
        for entry in runs:
            self._check_size(entry.path, (0, 0) if entry.size is None else entry.size)
        return [SegmentRun(entry.path, entry.size, self.observation_of(entry)) for entry in runs]

    def observation_of(self, entry: SegmentRun) -> int | None:
        observation = self.observations.get(-1 if entry.observation is None else entry.observation)
        return entry.observation if observation and observation.key == entry.path else None

    def keep_timed_steps(self) -> None:
        """As if the rank had run no others."""
        rollups = [span.steps for span in self.timed.spans if span.steps]
        older = [rollup for rollup in rollups if rollup.step_count > 1]
        steps = [rollup.slowest[0] for rollup in rollups if rollup.step_count == 1]
        vars(self).update(vars(Totals()), overhead=None, step_times=(), history=History(older, steps))
        for rollup in older:
            self.add_rollup(rollup)
        self.add_steps(steps)
        self.first_ns, self.has_only_timed_steps = rollups[0].first_ns if rollups else None, True

    def between(self, since_ns: float, until_ns: float) -> "RankLog":
        """As if the rank had run no step outside these times, which count from the worker's start."""

        def is_inside(start_ns: int | None) -> bool:
            return start_ns is not None and since_ns <= start_ns < until_ns

        history = (self.history or History()).between(since_ns, until_ns)
        part = replace(
            self,
            **vars(Totals()),
            history=History(history.intervals),
            recent_decodes={},
            window_ns=(since_ns, until_ns),
            traced_steps=[step for step in self.traced_steps if is_inside(step.start_ns)],
            timed=self.timed.between(since_ns, until_ns),
            late_compiles=[late for late in self.late_compiles if is_inside(late.start_ns)],
            overhead=None,  # this and the next are sums over the whole run
            step_times=(),
        )
        for interval in history.intervals:
            part.add_rollup(interval)
        part._take_steps(tuple(history.steps))
        return part

    def checked(self, rollup: Rollup) -> Rollup:
        """Less the sums whose path was lost. Raises ValueError for one that no steps could have given."""
        tallies = []
        for stored in rollup.tallies:
            if min(stored.sums[:4]) < 1:
                raise ValueError("impossible tally")
            if stored.key is None:
                tallies.append(stored)
            elif stored.key in self.paths:
                self._check_size(stored.key, stored.size)
                is_lost = self.observation_of(SegmentRun(stored.key, None, stored.observation)) != stored.observation
                tallies.append(stored._replace(observation=None) if is_lost else stored)
        if {stored.phase for stored in tallies} != {stored.phase for stored in tallies if stored.key is None}:
            raise ValueError("runs of no step")
        if any(
            count < 1
            for times in (*rollup.step_ns.values(), *rollup.device_step_ns.values())
            for count in times.values()
        ):
            raise ValueError("impossible count of step times")
        for step in (*rollup.samples, *rollup.slowest):
            self.runs_of(step)
        first_ns = rollup.first_ns
        if first_ns is None:  # the first step is always taken as a sample
            first_ns = min((step.start_ns for step in rollup.samples), default=0)
        return replace(rollup, tallies=tuple(tallies), first_ns=first_ns)

    def lacks_observations(self, numbers: Iterable[int]) -> bool:
        """Whether some may have been written since the stream was read."""
        return not self.closed and max(numbers, default=-1) > next(reversed(self.observations), -1)

    def check_window(self, window: Window) -> None:
        """Raises ValueError or KeyError for one that contradicts the other records, as does the next."""
        self.runs_of(window.step)
        for run in window.runs:
            self._check_launches(run.observation, run.readings)

    def checked_sums(self, sums: TimedSums) -> TimedSums | None:
        """None if they cannot be checked yet."""
        if self.lacks_observations([runs.observation for runs in sums.runs] + [each[0] for each in sums.sightings]):
            return None
        steps = sums.steps and self.checked(sums.steps)
        phases = {stored.phase for stored in steps.tallies} if steps else set()
        if not phases >= {*(runs.tally.phase for runs in sums.runs), *(work.phase for work in sums.unclaimed)}:
            raise ValueError("times of no step")
        if steps and steps.step_count == 1 and not steps.slowest:
            raise ValueError("a timed step was lost")
        for runs in sums.runs:
            for column in filter(None, runs[2:]):
                self._check_launches(runs.observation, column)
            observation = self.observations[runs.observation]
            if min(runs.tally.sums[:4]) < 1 or runs.tally.key != observation.key:
                raise ValueError("impossible tally")
            if observation.size:
                self._check_size(observation.key, runs.tally.size)
        for sightings in sums.sightings:
            self._check_launches(sightings.observation, sightings.of_launches)
            if not _index({at for at in sightings.of_launches if at is not None}, sightings.distinct):
                raise ValueError("a launch names a sighting that is lacking")
        return replace(sums, steps=steps)

    def _take_traced_step(self, step: TracedStep) -> None:
        columns = (step.activities, step.times_ns, step.counts, step.dram_bytes, step.waits_ns)
        lengths = {len(column) for column in columns if column}
        if (
            len(lengths) > 1
            or len(step.times_ns) != len(step.activities)
            or not self.activities.keys() >= {*step.activities}
        ):
            raise ValueError("columns do not match the activities")
        self.traced_steps.append(step)

    def _take_observation(self, observation: Observation) -> None:
        launches = self.programs[observation.program].launches
        if observation.program not in self._operand_counts:
            self._operand_counts[observation.program] = sum([len(launch.operands) for launch in launches])
        has_each_operand = self._operand_counts[observation.program] == len(observation.operands)
        if not has_each_operand or len(observation.launch_nodes) not in (0, len(launches)):
            raise ValueError("operands do not match the program")
        self._check_size(observation.key, observation.size)
        if observation.id not in self.observations:
            self.observations[observation.id] = observation
            if observation.size:
                self.fitted_observations.append(observation)

    def _take_sample(self, sample: Sample) -> None:
        is_in_order = not self.samples or sample.start_ns >= self.samples[-1].start_ns
        if not is_in_order or min(sample.tokens, sample.requests, sample.stands_for) < 1:
            raise ValueError("impossible sample")
        if not self.observations.keys() >= set(sample.observations):
            raise ValueError("a sample's observation was lost")
        self.samples.append(sample)

    def _take_steps(self, steps: tuple[Step, ...]) -> None:
        self.add_steps(steps)
        if self.history is not None:
            self.history.steps += steps
        recent = self.recent_decodes
        for step in steps:
            if step.phase == "decode":
                if step.requests not in recent:
                    recent[step.requests] = deque(maxlen=_RECENT_STEPS_KEPT)
                recent[step.requests].append(step)

    def _take_rollup(self, rollup: Rollup) -> None:
        """It replaces what was summed so far, which makes good any steps that were damaged or missed."""
        rollup = self.checked(rollup)
        vars(self).update(vars(Totals()))
        self.add_rollup(rollup)
        if self.history is not None:
            self.history.take_rollup(rollup)

    def _check_launches(self, observation: int, items: Any) -> None:
        if len(items) != len(self.programs[self.observations[observation].program].launches):
            raise ValueError("times do not match the program")

    def _check_size(self, path: int, size: tuple[int, ...]) -> None:
        if self._size_lengths.setdefault(self.paths[path].id, len(size)) != len(size):
            raise ValueError("sizes of one path differ in length")
