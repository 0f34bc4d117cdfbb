"""Turns back into copies those nodes of a CUDA graph that the driver ran, and the profiler reported, as kernels."""

import re

from ledgerprobe.sources.trace.timeline.events import DeviceEvent
from ledgerprobe.store.records.trace import Activity

_BODY, _REST = "memcpy128", "memcpy32_post"  # The first moves whole 128-byte pieces, and the second what is left.
_KERNEL = re.compile(r"(memcpy|memset)\d+(?:_\w+)?")
# A kernel's record does not say how much it moved.
_COPIES = {"memcpy": Activity("Memcpy (as a kernel)", "memcpy"), "memset": Activity("Memset (as a kernel)", "memset")}


def as_copy(event: DeviceEvent) -> DeviceEvent:
    """Any other event is returned as it is."""
    match = event.activity.kind == "kernel" and _KERNEL.fullmatch(event.activity.name)
    return event._replace(activity=_COPIES[match[1]]) if match else event


def with_copy_kernels_as_copies(events: list[DeviceEvent]) -> list[DeviceEvent]:
    """One node may be both kernels. Where nodes are not numbered, two that follow each other are taken as one."""
    result: list[DeviceEvent] = []
    bodies: dict[object, int] = {}  # by stream: where its last event is, if that is a copy's first kernel
    for event in events:
        name, body = event.activity.name, bodies.pop(event.stream, None)
        if name == _REST and body is not None and _is_one_node(result[body], event):
            result[body] = result[body]._replace(duration_ns=result[body].duration_ns + event.duration_ns)
            continue
        if name == _BODY:
            bodies[event.stream] = len(result)
        result.append(as_copy(event) if name.startswith("mem") else event)
    return result


def _is_one_node(first: DeviceEvent, second: DeviceEvent) -> bool:
    return (first.correlation, first.graph_node) == (second.correlation, second.graph_node)
