"""Device time in a live run: of steps from CUDA events, and of launches under `--kernel-timing`."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.store.records.step import Phase, Step

WINDOWS_KEPT = 16  # of those that nothing has summed
MARK = "ledgerprobe launch "  # and a number: the profiler range around a launch or a replay
LAYER_RANGE = "ledgerprobe layer "  # and its number: the NVTX range around a layer


class StepTimes(NamedTuple):
    """Sums over the steps of a phase that CUDA events timed."""

    phase: Phase
    steps: int = 0
    host_ns: int = 0
    device_ns: int = 0  # from the device's reaching the step until it finished it
    hidden_ns: int = 0  # host time that passed while the device was still on earlier work
    gaps: int = 0  # steps that followed another with work waiting
    idle_ns: int = 0  # before those

    @staticmethod
    def of(phase: Phase, steps: Sequence[Step]) -> "StepTimes":
        timed = [(step.wall_ns, *step.device) for step in steps if step.device]
        hosts, spans, gaps, _ = zip(*timed, strict=True) if timed else [()] * 4
        hidden_ns = sum([min(host_ns, delay_ns or 0) for host_ns, _, _, delay_ns in timed])
        known = [gap for gap in gaps if gap is not None]
        return StepTimes(phase, len(timed), sum(hosts), sum(spans), hidden_ns, len(known), sum(known))

    def plus(self, other: "StepTimes") -> "StepTimes":
        return StepTimes(self.phase, *map(add, self[1:], other[1:]))


class TimedRun(NamedTuple):
    """One segment of a timed step."""

    observation: int  # its own, or one of the same launches at another size
    is_exact: bool  # it is its own
    size: tuple[int, ...]
    readings: list[int | None]  # for each launch: the number of its range in the trace, or on a CPU its time


@dataclass(frozen=True)
class Window:
    """A step whose launches were timed."""

    number: int
    step: Step
    runs: list[TimedRun]
    trace: str | None = None  # a file in the run; a CPU has none
    is_whole: bool = True  # it holds all of the step's work, and no compiler's
    has_times: bool = True  # the emulated GPU has none

    def trace_in(self, run: Path) -> Path:
        return run / Path(self.trace or "").name


class _CpuTime(NamedTuple):
    ns: int
    copy_ns: int = 0
    kernels: None = None
    copies: int = 0
    waiting_ns: int = 0


@dataclass(frozen=True)
class TimedStep:
    """A window as earlier releases stored it, among the steps. The lists are by observation."""

    step: Step
    times: dict[int, list[_CpuTime | None]]
    trace: str | None = None
    marks: dict[int, list[int | None]] | None = None

    def as_window(self) -> Window:
        sizes = {run.observation: run.size for run in self.step.segment_runs()}
        on_cpu = {at: [time.ns if time else None for time in times] for at, times in self.times.items()}
        runs = [TimedRun(at, True, sizes.get(at) or (), own) for at, own in (self.marks or on_cpu).items()]
        return Window(0, self.step, runs, self.trace)
