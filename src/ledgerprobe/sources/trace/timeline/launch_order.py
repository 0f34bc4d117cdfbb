"""Puts a device's activities in the order in which the host launched them."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from math import inf
from typing import NamedTuple

from ledgerprobe.engines import input_prep_ranges
from ledgerprobe.sources.trace.timeline.events import ApiCall, DeviceEvent, Timeline, by_start
from ledgerprobe.sources.trace.timeline.operators import OperatorContext, in_context, operators_around
from ledgerprobe.sources.trace.timeline.step_marks import model_ranges
from ledgerprobe.store.records.timing import LAYER_RANGE
from ledgerprobe.store.records.trace import Activity


class Launched(NamedTuple):
    order_ns: int  # when the host asked for it; the device runs behind
    call: ApiCall | None
    event: DeviceEvent | None
    activity: Activity


def in_launch_order(
    events: list[DeviceEvent], timeline: Timeline, step_starts: list[int]
) -> tuple[list[Launched], list[Launched]]:
    """This keeps a replay's kernels together, whatever other streams ran between them. The second list has no place."""
    if not timeline.calls:
        return _in_device_order(events), []
    groups: dict[int | None, list[DeviceEvent]] = defaultdict(list)
    for event in events:
        groups[event.correlation].append(event)
    calls = sorted((c for c in timeline.calls if c.launches or c.correlation in groups), key=lambda call: call.start_ns)
    ranges = [a for a in timeline.annotations if a.name.startswith(LAYER_RANGE) or a.name in input_prep_ranges()]
    ranges += model_ranges(timeline.annotations)
    contexts = operators_around((call for call in calls if "Graph" not in call.name), timeline.operators + ranges)
    launched: list[Launched] = []
    known: dict[Activity, Activity] = {}
    previous: OperatorContext | None = None
    for call in calls:
        context, in_graph = contexts.get(call), "GraphLaunch" in call.name
        own = groups.pop(call.correlation, []) if call.correlation is not None else []
        for index, event in enumerate(own):
            activity = _launched_as(event.activity, in_graph, int(call.launches and not index))
            activity, previous = in_context(activity, context, previous), context
            launched.append(Launched(call.start_ns, call, event, known.setdefault(activity, activity)))
        if not own and call.launches:
            launched.append(Launched(call.start_ns, call, None, Activity(call.name, "call", False, 1)))
    if groups:
        placed = list(_between_neighbours(groups, launched, step_starts, timeline.skipped_events))
        launched = sorted(launched + placed, key=lambda item: item.order_ns)
    left = by_start(event for group in groups.values() for event in group)
    return launched, [Launched(event.start_ns, None, event, _launched_as(event.activity, False, 0)) for event in left]


@lru_cache(maxsize=4096)
def _launched_as(activity: Activity, in_graph: bool | None, host_launches: int | None) -> Activity:
    return activity._replace(in_graph=in_graph, host_launches=host_launches)


def _between_neighbours(
    groups: dict[int | None, list[DeviceEvent]], launched: list[Launched], step_starts: list[int], skipped: int
) -> Iterator[Launched]:
    """Takes the work whose call was lost. Calls are numbered in turn, which shows where it lay."""
    numbered = sorted((i.call.correlation, i.order_ns) for i in launched if i.call and i.call.correlation is not None)
    # Work from before the recording began has no call either, and belongs to no step.
    were_all_skipped = len(groups) <= skipped
    first_ns = min((item.event.start_ns for item in launched if item.event and item.event.duration_ns), default=inf)
    for correlation, own in list(groups.items()):
        after, order_ns = bisect(numbered, (correlation or 0, 0)), own[0].start_ns
        if correlation is None or not (were_all_skipped or (0 < after < len(numbered) and order_ns >= first_ns)):
            continue
        if after < len(numbered):
            before_ns, after_ns = numbered[after - 1][1] if after else -inf, numbered[after][1]
            begun = step_starts[bisect(step_starts, before_ns) : bisect(step_starts, after_ns)]
            order_ns = min(order_ns, begun[0] if len(begun) > 1 else after_ns - 1)  # a step with no other call
        yield from (Launched(order_ns, None, e, _launched_as(e.activity, len(own) > 1, 0)) for e in own)
        del groups[correlation]


def _in_device_order(events: list[DeviceEvent]) -> list[Launched]:
    """With no calls recorded, kernels that share a correlation are still known to be one replay."""
    sharing = Counter(event.correlation for event in events)
    activities = {id(event.activity): event.activity for event in events}  # hashing each one would take longer
    alone, shared, unknown = (
        {key: _launched_as(activity, in_graph, None) for key, activity in activities.items()}
        for in_graph in (False, True, None)
    )
    launched = []
    for event in events:
        start_ns, correlation, activity = event.start_ns, event.correlation, event.activity
        kinds = unknown if correlation is None else shared if sharing[correlation] > 1 else alone
        launched.append(Launched._make((start_ns, None, event, kinds[id(activity)])))
    return launched
