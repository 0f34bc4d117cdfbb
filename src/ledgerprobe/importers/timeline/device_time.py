"""How long the device worked, idled and stalled in each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from ledgerprobe.attribution.rules.kernels import function_name
from ledgerprobe.importers.timeline.events import ApiCall, DeviceEvent

_SHORTEST_STALL_NS = 1_000_000
_LONGEST_OVERLAP_NS = 100_000  # neighbours on one stream do overlap, by microseconds


@dataclass
class StepTime:
    start_ns: int
    wall_ns: int = 0
    busy_ns: int = 0
    stalls: list[tuple[int, int]] = field(default_factory=list)  # start and length


def cut_overlong(events: list[DeviceEvent]) -> list[DeviceEvent]:
    """A stream runs in order, so what long outlasts the next on its stream is ended there. Returns those, uncut."""
    overlong = []
    latest: dict[object, tuple[int, int]] = {}  # each stream's last event, and its end
    for at, (start_ns, duration_ns, _, activity, stream) in enumerate(events):
        if stream is not None and activity.kind != "call":
            end_ns = start_ns + duration_ns
            before, before_end_ns = latest.get(stream, (at, end_ns))
            latest[stream] = at, end_ns
            if before_end_ns > end_ns + _LONGEST_OVERLAP_NS:
                overlong.append(events[before])
                events[before] = events[before]._replace(duration_ns=start_ns - events[before].start_ns)
    return overlong


def describe_overlong(events: Sequence[DeviceEvent]) -> str | None:
    if not events:
        return None
    longest = max(events, key=lambda event: event.duration_ns)
    some = f"{len(events)} kernels outlast later ones on their" if events[1:] else "a kernel outlasts later ones on its"
    return (
        f"{some} stream, which is impossible, so only the time until the next began is counted; the longest claimed "
        f"{longest.duration_ns / 1e6:,.1f} ms: {function_name(longest.activity.name)[:80]}"
    )


def time_steps(steps: Sequence[Sequence[DeviceEvent]]) -> list[StepTime]:
    """A gap belongs to the step that ran last. One longer than all that step's work is a stall, and is set apart."""
    by_step = [
        [(start, start + duration, at) for start, duration, _, activity, _ in events if activity.kind != "call"]
        for at, events in enumerate(steps)
    ]
    times = [StepTime(min(own)[0] if own else 0) for own in by_step]
    spans = sorted(chain.from_iterable(by_step))
    gaps: list[tuple[int, int, int]] = []
    reached, last_step = (spans[0][0], spans[0][2]) if spans else (0, 0)
    for start, end, step in spans:
        if start > reached:
            gaps.append((reached, start - reached, last_step))
            reached = start
        if end > reached:  # kernels overlap, even on one stream
            times[step].busy_ns += end - reached
            reached, last_step = end, step
    for time in times:
        time.wall_ns = time.busy_ns
    for start, length, step in gaps:
        if length > max(times[step].busy_ns, _SHORTEST_STALL_NS):
            times[step].stalls.append((start, length))
        else:
            times[step].wall_ns += length
    return times


def describe_stalls(stalls: Sequence[tuple[int, int]], calls: Sequence[ApiCall]) -> str | None:
    if not stalls:
        return None
    start, length = max(stalls, key=lambda stall: stall[1])
    blocking = (
        c.name for c in calls if min(c.start_ns + c.duration_ns, start + length) - max(c.start_ns, start) > length / 2
    )
    cause = next((f", while the host was in {name}" for name in blocking), "")
    others = f"{len(stalls)} stalls are" if len(stalls) > 1 else "a stall is"
    return f"{others} left out of step time and idle time; the longest took {length / 1e6:.1f} ms{cause}"
