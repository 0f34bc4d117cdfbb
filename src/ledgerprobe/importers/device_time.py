"""How long the device worked, idled and stalled in each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ledgerprobe.importers.timeline import Call, DeviceEvent

_SHORTEST_STALL_NS = 1_000_000


@dataclass
class StepTime:
    start_ns: int
    wall_ns: int = 0
    busy_ns: int = 0
    stalls: list[tuple[int, int]] = field(default_factory=list)  # start and length


def time_steps(steps: Sequence[Sequence[DeviceEvent]]) -> list[StepTime]:
    """A gap belongs to the step that ran last. One longer than all that step's work is a stall, and is set apart."""
    times = [StepTime(min((event.start_ns for event in events), default=0)) for events in steps]
    spans = sorted((e.start_ns, e.start_ns + e.duration_ns, at) for at, events in enumerate(steps) for e in events)
    gaps: list[tuple[int, int, int]] = []
    reached, last_step = (spans[0][0], spans[0][2]) if spans else (0, 0)
    for start, end, step in spans:
        if start > reached:
            gaps.append((reached, start - reached, last_step))
        if end > reached:  # kernels overlap, even on one stream
            times[step].busy_ns += end - max(start, reached)
            reached, last_step = end, step
    for time in times:
        time.wall_ns = time.busy_ns
    for start, length, step in gaps:
        if length > max(times[step].busy_ns, _SHORTEST_STALL_NS):
            times[step].stalls.append((start, length))
        else:
            times[step].wall_ns += length
    return times


def describe_stalls(times: Sequence[StepTime], calls: Sequence[Call]) -> str | None:
    stalls = [stall for time in times for stall in time.stalls]
    if not stalls:
        return None
    start, length = max(stalls, key=lambda stall: stall[1])
    blocking = (
        c.name for c in calls if min(c.start_ns + c.duration_ns, start + length) - max(c.start_ns, start) > length / 2
    )
    cause = next((f", while the host was in {name}" for name in blocking), "")
    others = f"{len(stalls)} stalls are" if len(stalls) > 1 else "a stall is"
    return f"{others} left out of step time and idle time; the longest took {length / 1e6:.1f} ms{cause}"
