"""Finds what the device ran for each launch of a window, in the window's trace."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from ledgerprobe.ledger.rules.kernels import function_name
from ledgerprobe.sources.input_file import InputFile
from ledgerprobe.sources.trace.kineto.reader import read_kineto
from ledgerprobe.sources.trace.timeline.copy_kernels import as_copy
from ledgerprobe.sources.trace.timeline.device_time import mark_waits
from ledgerprobe.sources.trace.timeline.events import ApiCall, DeviceEvent, Range
from ledgerprobe.sources.trace.timeline.operators import operators_around
from ledgerprobe.store.records.program import Node, Observation, Program
from ledgerprobe.store.records.timing import MARK

Events = list[DeviceEvent]
_Item = TypeVar("_Item")


class WindowTrace:
    """Raises InputError for a trace that cannot be read."""

    def __init__(self, path: Path, marks: Iterable[int | None]) -> None:
        timelines = [recording.timeline for recording in read_kineto(InputFile(path)) if recording.timeline]
        timeline = max(timelines, key=lambda timeline: len(list(timeline.events)))
        events = [event for event in timeline.events if event.activity.kind != "call"]
        mark_waits(events)
        self.has_work = bool(events)

        names = {f"{MARK}{mark}": mark for mark in marks if mark}
        ranges = [each for each in (*timeline.operators, *timeline.annotations) if each.name in names]
        around = operators_around(timeline.calls, _on_the_launching_thread(ranges, timeline.calls))
        # Work that no call of the window launched is an earlier step's.
        by_call = _grouped(map(as_copy, events), lambda event: event.correlation)
        self._by_mark: dict[int | None, Events] = defaultdict(list)
        self._incomplete: set[int | None] = set()
        self._began_ns = {names[each.name]: each.start_ns for each in ranges}
        self._launched_ns = {call.correlation: call.start_ns for call in timeline.calls}
        for call in sorted(timeline.calls, key=lambda call: call.start_ns):
            mark = names[around[call].names[-1]] if call in around else None
            self._by_mark[mark] += by_call.get(call.correlation, ())
            if call.correlation not in by_call and _gives_work(call):
                self._incomplete.add(mark)
        self.unclaimed = self._by_mark.pop(None, [])  # It grows as graphs are joined.

    def events_of(self, program: Program, observation: Observation, marks: Sequence[int | None]) -> list[Events | None]:
        """For each launch. None is unknown."""
        found: list[Events | None] = [None] * len(marks)
        replays: dict[int | None, dict[int, list[Node] | None]] = defaultdict(dict)
        for index, (launch, mark) in enumerate(zip(program.launches, marks, strict=True)):
            if launch.graph is not None and launch.kind != "graph":
                replays[mark][index] = observation.nodes_of(index)
            elif launch.kind == "transfer":  # It has only the bytes of another launch.
                found[index] = []
            elif mark and mark not in self._incomplete:
                found[index] = self._by_mark[mark] or (self._copy_before(mark) if launch.kind == "copy" else [])
        for mark, nodes in replays.items():
            for index, events in self._join_replay(nodes, self._by_mark[mark]).items():
                found[index] = events
        return found

    def _copy_before(self, mark: int) -> Events:
        """`torch.tensor` uploads its numbers first, and only then calls the operator that stands for that."""
        began_ns, after_ns = self._began_ns.get(mark, 0), self._began_ns.get(mark - 1, 0)
        for at, event in reversed(list(enumerate(self.unclaimed))):
            if event.activity.kind == "memcpy" and after_ns <= self._launched_ns[event.correlation] < began_ns:
                return [self.unclaimed.pop(at)]
        return []

    def _join_replay(self, nodes: dict[int, list[Node] | None], events: Events) -> dict[int, Events]:
        """Nodes that look alike take their events in the order of their ids, as branches may run in either order.

        If one of those events is lost, none of them can be told from the others.
        """
        if None in nodes.values():
            return {}
        found: dict[int, Events] = {index: [] for index in nodes}
        owned = [(index, node) for index, own in nodes.items() for node in own or ()]
        ran = _grouped(_by_node(events), lambda own: _configuration(own[0].activity.kind, *_sizes_of(own[0])))
        for configuration, members in _grouped(owned, lambda own: _configuration(own[1].kind, *own[1][2:])).items():
            for alike, their_events in _by_name(members, ran.pop(configuration, [])):
                is_whole = len(alike) == len(their_events)
                for at, (index, _) in enumerate(alike):
                    if not is_whole:
                        found.pop(index, None)
                    elif index in found:
                        found[index] += their_events[at]
                self.unclaimed += [event for own in their_events[len(alike) :] for event in own]
        self.unclaimed += [event for groups in ran.values() for own in groups for event in own]
        return found


def _on_the_launching_thread(marks: list[Range], calls: list[ApiCall]) -> list[Range]:
    """Kineto gives a new thread's CUDA calls the id of an ended thread, if the new one has taken that one's handle."""
    threads = Counter(call.thread for call in calls if call.launches)
    if not threads or any(mark.thread in threads for mark in marks):
        return marks
    [(busiest, _)] = threads.most_common(1)
    return [mark._replace(thread=busiest) for mark in marks]


def _gives_work(call: ApiCall) -> bool:
    return (call.launches and "HostFunc" not in call.name) or "Memcpy" in call.name or "Memset" in call.name


def _by_node(events: Events) -> list[Events]:
    """One copy may be two kernels. A trace that gives no ids has its events in the order in which they ran."""
    if not all(event.graph_node for event in events):
        return [[event] for event in events]
    in_order = sorted(events, key=lambda event: event.graph_node)
    return [list(own) for _, own in groupby(in_order, lambda event: event.graph_node)]


def _sizes_of(event: DeviceEvent) -> tuple[object, object]:
    return event.activity.grid, event.activity.block


def _configuration(kind: str, grid: object, block: object) -> Hashable:
    return (grid, block) if kind == "kernel" else kind


def _by_name(nodes: list[tuple[int, Node]], ran: list[Events]) -> list[tuple[list[tuple[int, Node]], list[Events]]]:
    """The driver's names are mangled and the trace's are not, so they count only if all can be matched."""
    of_nodes = _grouped(nodes, lambda own: function_name(own[1].name))
    of_events = _grouped(ran, lambda own: function_name(own[0].activity.name))
    if not of_events.keys() <= of_nodes.keys():
        return [(nodes, ran)]
    return [(own, of_events.get(name, [])) for name, own in of_nodes.items()]


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[Hashable, list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
