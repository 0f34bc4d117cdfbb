"""What a reader hands on: one device's activities, and the host's calls and ranges."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.store.records.trace import Activity, Argument, TracedStep


class DeviceEvent(NamedTuple):
    start_ns: int
    duration_ns: int
    correlation: int | None
    activity: Activity
    stream: object = None
    graph_node: int = 0  # 0 where it is of no graph, or the recording does not say
    waiting_ns: int = 0  # of its duration


# Stands where a kernel's record was skipped, so that its step is known to lack one.
LOST_KERNEL = Activity("skipped record", "call")


class ApiCall(NamedTuple):
    """A call to the CUDA or HIP API."""

    start_ns: int
    duration_ns: int
    correlation: int | None
    thread: object
    name: str
    kernel: str | None = None  # AMD's launch calls name theirs

    @property
    def launches(self) -> bool:
        return "Launch" in self.name


class Range(NamedTuple):
    """An operator or an annotation on the host."""

    start_ns: int
    duration_ns: int
    thread: object
    name: str
    arguments: tuple[Argument, ...] | None = None


@dataclass
class Timeline:
    events: Iterable[DeviceEvent] = ()  # by their start. It can be read more than once, and need not be in memory.
    calls: list[ApiCall] = field(default_factory=list)
    operators: list[Range] = field(default_factory=list)
    annotations: list[Range] = field(default_factory=list)
    skipped_events: int = 0


@dataclass
class Recording:
    """One rank of one recording. It has a timeline, summaries, or both."""

    source: Path
    timeline: Timeline | None = None
    summaries: list[tuple[TracedStep, list[Activity]]] = field(default_factory=list)
    counts_all_launch_calls: bool = False  # in a summary of their own
    device: str | None = None
    rank: int | None = None
    world_size: int | None = None
    started_ns: int = 0
    process: object = None  # the host's, which tells whether two files are of one worker
    warnings: list[str] = field(default_factory=list)
    emulated: bool = False  # It was made on the emulated GPU, so its device's times give an order and no more.

    @property
    def has_kernels(self) -> bool:
        timed = (event.activity for event in self.timeline.events) if self.timeline else ()
        summed = (activity for _, activities in self.summaries for activity in activities)
        return any(activity.kind == "kernel" for activity in chain(timed, summed))


def is_possible(start_ns: int, duration_ns: int) -> bool:
    """A profiler that lost an event's times writes zeros, or garbage."""
    return 0 <= duration_ns < 2**62 and abs(start_ns) < 2**62 and bool(start_ns or duration_ns)


def by_start(events: Iterable[DeviceEvent]) -> list[DeviceEvent]:
    return sorted(events, key=lambda event: event.start_ns)


def skipped_events(count: int) -> str:
    return f"{count:,} broken or impossible {'event was' if count == 1 else 'events were'} skipped"


def copies_left_out(count: int) -> str:
    return f"{count:,} copies and memsets are left out, as their device ran no kernel"


def moved_bytes(name: str, size: int | None) -> int | None:
    """A copy within the device reads and writes it; any other copy, and a memset, touches it once."""
    return size and size * (2 if "DtoD" in name or "Device-to-Device" in name else 1)
