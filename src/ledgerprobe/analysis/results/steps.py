"""A run in time: its phases' sums, and its steps one by one."""

from typing import Annotated, Literal

from msgspec import Struct

from ledgerprobe.analysis.results import about
from ledgerprobe.analysis.results.ranks import Worker
from ledgerprobe.ledger.figures import Entry, Figures
from ledgerprobe.store.records.step import Phase

Per = Literal["run", "step", "token"]
Clock = Literal["host", "device"]  # This says where a step's time was measured.


class TimeAxis(Struct):
    """The run's start, from the epoch. Its length and the window's edges count from there."""

    started_ns: int | None
    length_ns: int
    since_ns: int | None
    until_ns: int | None


class Percentiles(Struct):
    """Of single steps' times."""

    p50: int
    p90: int
    p99: int
    max: int
    steps: Annotated[int, about("How many they are of.")]
    clock: Annotated[Clock, about("The device's, unless the run has no such time for each step.")]


class StepSums(Struct, kw_only=True):
    steps: int | None
    observed_steps: int | None
    tokens: int | None
    padded_tokens: int | None
    requests: int | None
    context_tokens: int | None
    wall_ns: Annotated[int | None, about("Measured: on the host in a live run, on the device in a recording.")]
    busy_ns: Annotated[int | None, about("Measured on the device.")]
    idle_ns: int | None
    stall_ns: int | None
    observed_ns: Annotated[
        int | None,
        about("The part of `wall_ns` that is the observed steps', which are slower. Those steps are the sample."),
    ]
    device_steps: Annotated[int | None, about("The steps whose time on the device is known.")]
    device_time_ns: Annotated[int | None, about("Measured, over those steps. A CPU is its own device.")]

    @property
    def mean_device_ns(self) -> float | None:
        return self.device_time_ns / self.device_steps if self.device_time_ns and self.device_steps else None

    def divisor(self, per: Per) -> int | None:
        """Returns None where a recording does not say how many steps or tokens there were."""
        return {"step": self.steps, "token": self.tokens, "run": 1}[per] or None


class PhaseSums(StepSums):
    rank: int
    phase: Phase


class TimedPhase(PhaseSums, kw_only=True):
    step_ns: Percentiles | None


class SlowCause(Struct):
    kind: Literal["compile", "prompt", "eager", "large_batch", "long_context", "observed"]
    detail: str


class Step(Struct):
    rank: int
    start_ns: Annotated[int, about("From the run's start.")]
    wall_ns: Annotated[int | None, about("On the host in a live run, on the device in a recording.")]
    phase: Phase
    tokens: int | None
    requests: int | None
    context_tokens: Annotated[int | None, about("Summed over its requests.")]
    kernels: int | None
    in_graphs: bool | None
    observed: Annotated[
        bool,
        about(
            "The probe slowed it. In a live step that it did not observe, `kernels` outside the model's passes are "
            "those of the last step that it did."
        ),
    ]
    causes: Annotated[list[SlowCause], about("What a slow step had that the usual one has not.")]
    device_ns: Annotated[int | None, about("From the device's reaching the step until it finished it.")]
    delay_ns: Annotated[int | None, about("From `start_ns` until the device reached it, in a live run.")]

    def extent(self, clock: Clock) -> tuple[int, int | None]:
        """Its start and length by that clock."""
        if clock == "host":
            return self.start_ns, self.wall_ns
        return self.start_ns + (self.delay_ns or 0), self.device_ns


class RankStepsResult(Struct):
    worker: Worker
    clock: Clock
    phases: list[TimedPhase]
    slowest: list[Step]
    median_ns: int | None
    slow_ratio: float  # A step is slow from this many times the median.


class StepsResult(Struct):
    ranks: list[RankStepsResult]
    time: TimeAxis | None
    warnings: list[str]


class TimeSlice(Struct):
    """Times count from the run's start. The figures are summed over the steps, and the requests are the mean step's."""

    start_ns: int
    end_ns: int
    steps: int
    mean_ns: float | None
    slowest_ns: int | None
    requests: float | None
    figures: Figures


class TracedStep(Struct):
    step: Step
    is_fragment: bool  # A recording's launches can be in order and yet make no whole step.
    launches: list[Entry] | None  # Only the steps that are shown in detail have them.


class RankTraceResult(Struct):
    worker: Worker
    clock: Clock
    steps: list[TracedStep]
    summed_steps: int  # The run keeps these only as totals.
    dropped_steps: int  # These are the oldest, for which the trace has no room.


class TraceResult(Struct):
    ranks: list[RankTraceResult]
    layer: int | None
    time: TimeAxis | None
    warnings: list[str]
