"""What a reader hands on: one device's activities, and the host's calls and ranges."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.ledger.trace import Activity, Argument, TracedStep


class DeviceEvent(NamedTuple):
    start_ns: int
    duration_ns: int
    correlation: int | None
    activity: Activity


class Call(NamedTuple):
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
    events: list[DeviceEvent] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    operators: list[Range] = field(default_factory=list)
    annotations: list[Range] = field(default_factory=list)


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
    warnings: list[str] = field(default_factory=list)

    @property
    def has_kernels(self) -> bool:
        timed = (event.activity for event in self.timeline.events) if self.timeline else ()
        summed = (activity for _, activities in self.summaries for activity in activities)
        return any(activity.kind == "kernel" for activity in chain(timed, summed))


def moved_bytes(name: str, size: int | None) -> int | None:
    """A copy within the device reads and writes it; any other copy, and a memset, touches it once."""
    return size and size * (2 if "DtoD" in name or "Device-to-Device" in name else 1)
