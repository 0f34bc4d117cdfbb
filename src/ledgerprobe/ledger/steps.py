"""A rank's steps: their sums by phase, the steps in time, and a step of a chosen size."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ledgerprobe.ledger.figures import Entry, Figures
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.startup import LateCompile
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.timing import StepTimes
from ledgerprobe.store.records.trace import Batch

NEGLIGIBLE_LOSS = 0.01  # With a larger share of its launches missing, a phase's times are unknown.
TimedRow = tuple[int | None, tuple[str, ...], bool]  # layer, terms, and whether it is their sum over all layers


class Shape(NamedTuple):
    """A step of `batch` equal requests that each end `context` tokens long."""

    phase: Phase
    batch: int
    context: int


class StepSize(NamedTuple):
    requests: int
    tokens: int
    context: int | None  # of one request, on average


@dataclass(frozen=True)
class PhaseSums:
    """None is unknown."""

    steps: int | None
    observed_steps: int | None
    tokens: int | None
    padded_tokens: int | None
    requests: int | None
    context_tokens: int | None
    wall_ns: int | None
    busy_ns: int | None = None
    idle_ns: int | None = None
    stall_ns: int | None = None
    observed_ns: int | None = None  # the part of `wall_ns` that is the observed steps'
    device_steps: int | None = None  # whose time on the device is known
    device_time_ns: int | None = None  # of those. A CPU is its own device.


@dataclass(frozen=True)
class PhaseDetails:
    """What is known of a phase besides its sums."""

    step_times: Counter[int] = field(default_factory=Counter)  # how many steps took each time, by the timeline's clock
    slowest_ns: int | None = None  # This is exact, though old steps' times are rounded.
    device_times: StepTimes | None = None  # of the steps that CUDA events timed and nothing slowed
    eager_steps: Counter[str] | None = None  # those that replayed no CUDA graph, by the reason
    missing_share: float = 0  # the share of the launches whose kernels were lost
    queued_idle_ns: int = 0  # the idle time in which the host had already launched the next work


class HeldStep(NamedTuple):
    """A step that a run holds whole, and not only as part of a sum."""

    start_ns: int  # from the worker's start
    wall_ns: int | None
    batch: Batch
    in_graphs: bool | None  # whether its forward pass replayed any
    stored: Any  # for `Timeline.one_step` and `Timeline.kernels_in`
    was_observed: bool = False
    device_ns: int | None = None
    delay_ns: int | None = None  # from its start until the device reached it


class TimeSlice(NamedTuple):
    start_ns: int  # from the worker's start
    end_ns: int
    phases: dict[Phase, PhaseSums]
    slowest_ns: int | None
    figures: Figures  # summed over its steps


class Timeline(Protocol):
    """The steps that a rank ran, in time. There may be many, so each is worked out when it is asked for."""

    under_profiler: bool  # A profiler slows the host.
    compiles: Sequence[LateCompile]  # while it served

    @property
    def clock(self) -> Literal["host", "device"]:
        """On which single steps were timed. It is the device's wherever that is known."""

    def span_ns(self) -> tuple[int, int] | None:
        """From the first step's start to the last one's end, counted from the worker's start."""

    def held_steps(self) -> list[HeldStep]:
        """They are in the order in which they ran."""

    def fragments(self) -> list[HeldStep]:
        """Launches that are in order, but make no whole step."""
        return []

    def recent_decodes(self) -> Mapping[int, list[HeldStep]]:
        """The latest decode steps that nothing slowed, by their number of requests."""
        return {}

    def one_step(self, stored: Any) -> tuple[Batch, list[Entry]]: ...

    def kernels_in(self, stored: Any) -> int | None: ...

    def between(self, since_ns: float, until_ns: float) -> TimeSlice | None:
        """None if no step began in that time."""


class PhaseSteps(Protocol):
    """One phase's steps, in the form in which they are set beside another ledger's."""

    leaves_out: str | None = None  # why it has only the forward pass and the head
    sizes: Literal["any", "recorded", "unknown"] = "any"  # at which it can give a step

    def usual_sizes(self) -> Counter[StepSize]:
        """Those that it ran, or was planned for, with how often."""

    def paths(self, segment: Segment) -> Counter[str]:
        """How often each path through the segment ran."""
        return Counter([""] if segment == "forward" else [])

    def segment_at(self, size: StepSize, segment: Segment, path: str) -> tuple[list[Entry], bool]:
        """One run of the segment, and whether its figures are exact."""

    def row_times(self, size: StepSize) -> dict[TimedRow, list[int]]:
        """The device time in each timed step."""
        return {}

    def step_times(self, requests: int) -> list[int]:
        return []
