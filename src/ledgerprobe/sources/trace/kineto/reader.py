"""Reads a PyTorch profiler trace."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from ledgerprobe.errors import InputError
from ledgerprobe.sources.input_file import InputFile, rank_in_name, with_numbers_in_order
from ledgerprobe.sources.trace.kineto.trace_json import Event, TraceJson
from ledgerprobe.sources.trace.timeline.correlating import correlated
from ledgerprobe.sources.trace.timeline.events import (
    LOST_KERNEL,
    ApiCall,
    DeviceEvent,
    Range,
    Recording,
    Timeline,
    copies_left_out,
    is_possible,
    moved_bytes,
    skipped_events,
)
from ledgerprobe.store.records.trace import Activity, Argument

_DEVICE_KINDS: dict[str, Any] = {"kernel": "kernel", "Kernel": "kernel", "gpu_memcpy": "memcpy", "gpu_memset": "memset"}
_CALLS = ("cuda_runtime", "cuda_driver", "Runtime")
_WANTED = {*_DEVICE_KINDS, *_CALLS, "cpu_op", "user_annotation"}
_DTYPES = {
    "float": ("float32", 4), "double": ("float64", 8), "c10::BFloat16": ("bfloat16", 2), "c10::Half": ("float16", 2),
    "long int": ("int64", 8), "long": ("int64", 8), "int": ("int32", 4), "short int": ("int16", 2), "bool": ("bool", 1),
    "unsigned char": ("uint8", 1), "signed char": ("int8", 1), "unsigned int": ("uint32", 4),
}  # fmt: skip
_RANK_LABEL = re.compile(r"\[[^]]*\]")  # a merge puts it before each process, as in "[TP01-DP01] 4711"
_CLOCK_SKEW_NS = 500_000_000  # far more than the device's clock and the host's differ by
_EMULATED_CONTEXT = 0x454D554C  # The emulated GPU gives every record this number, which no real context has.


class _Arguments(msgspec.Struct, gc=False):
    correlation: int | None = None
    device: int | None = None
    context: int | str | None = None
    stream: int | str | None = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    bytes: int | None = None
    kernel: str | None = None
    graph_node: int | None = msgspec.field(default=None, name="graph node id")


class _OperatorShapes(msgspec.Struct, gc=False):
    dims: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input type")
    strides: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"null"), name="Input Strides")


_decode_arguments = msgspec.json.Decoder(_Arguments, strict=False).decode  # ROCm quotes some numbers
_decode_shapes = msgspec.json.Decoder(_OperatorShapes).decode


@dataclass
class _Source:
    """The events of one of the traces that were merged into a file. Most files are one trace."""

    hosts: dict[object, Timeline] = field(default_factory=lambda: defaultdict(Timeline))  # by process
    devices: dict[int, list[DeviceEvent]] = field(default_factory=lambda: defaultdict(list))
    emulated: bool = False

    @property
    def calls(self) -> list[ApiCall]:
        return [call for host in self.hosts.values() for call in host.calls]

    def working_devices(self) -> list[int]:
        return [at for at in sorted(self.devices) if any(event.activity.kind == "kernel" for event in self.devices[at])]


def read_kineto(source: InputFile) -> list[Recording]:
    """One recording for each device that ran a kernel, or one with none."""
    trace = TraceJson(source)
    sources = _read_sources(trace)
    for each in sources:
        _check_is_one_trace(each, source.path)
        _skip_those_before_their_launch(each, trace)
    working = [(each, device) for each in sources for device in each.working_devices()]

    warnings = [skipped_events(trace.broken_events)] if trace.broken_events else []
    if trace.cut_off or source.cut_off:
        warnings.append("the file is cut off or damaged, and this is what came before that")
    on_all_devices = sum(len(events) for each in sources for events in each.devices.values())
    if copies := on_all_devices - sum(len(each.devices[device]) for each, device in working):
        warnings.append(copies_left_out(copies))
    rank, world_size = (_field(trace.header.get("distributedInfo"), name, int) for name in ("rank", "world_size"))
    rank = rank_in_name(source.path) if rank is None else rank
    properties = trace.header.get("deviceProperties")
    recordings = []
    for number, (each, device) in enumerate(working or [(sources[0], 0)]):
        process, timeline = _timeline_of(each, device, trace)
        recordings.append(
            Recording(
                source.path,
                timeline,
                # A kernel's device number is not an index into the properties, and a host's GPUs are alike.
                device=_field(properties[0], "name", str) if properties and isinstance(properties, list) else None,
                rank=number if len(working) > 1 else rank,
                world_size=world_size,
                started_ns=_field(trace.header, "baseTimeNanoseconds", int) or 0,
                process=None if process is None else (trace.header.get("host_name"), process, device),
                warnings=list(warnings),
                emulated=each.emulated,
            )
        )
    return recordings


def _read_sources(trace: TraceJson) -> list[_Source]:
    sources: dict[str, _Source] = defaultdict(_Source)
    activities: dict[Activity, Activity] = {}
    for events in trace.events():
        for event in events:
            try:
                if event.cat in _WANTED and event.ph == "X":
                    _take(event, sources[_rank_label(event.pid)], activities)
            except (TypeError, ValueError, OverflowError):
                trace.note_broken(msgspec.json.encode(event).decode(errors="replace"))
    return [sources[label] for label in sorted(sources, key=with_numbers_in_order)] or [_Source()]


@lru_cache(maxsize=256)
def _rank_label(process: object) -> str:
    label = _RANK_LABEL.match(process) if isinstance(process, str) else None
    return label[0] if label else ""


def _check_is_one_trace(source: _Source, path: Path) -> None:
    """Each process numbers its own calls, so only a merge gives two of them the same number."""
    seen: set[int] = set()
    for host in source.hosts.values():
        own = {call.correlation for call in host.calls if call.correlation and call.launches}
        if not seen.isdisjoint(own):
            raise InputError(
                f"{path}: merges the traces of several processes, and does not say whose each kernel is; "
                "give the ranks' own files"
            )
        seen |= own


def _timeline_of(source: _Source, device: int, trace: TraceJson) -> tuple[object, Timeline]:
    """With the process that launched its kernels. Another process's marks are those of another rank's steps."""
    own = {event.correlation for event in source.devices[device]}
    others = [source.devices[at] for at in source.working_devices() if at != device]
    elsewhere = {event.correlation for events in others for event in events if event.correlation}
    calling = [process for process, host in source.hosts.items() if host.calls]
    launching = [process for process in calling if any(c.correlation in own for c in source.hosts[process].calls)]
    launching = launching or calling
    hosts = [host for process, host in source.hosts.items() if process in launching or not host.calls]

    calls = [call for host in hosts for call in host.calls if call.correlation not in elsewhere]
    lost = [DeviceEvent(0, 0, each, LOST_KERNEL) for each in trace.lost_kernels if each not in elsewhere]
    timeline = Timeline(*correlated([*source.devices[device], *lost], calls), skipped_events=trace.broken_events)
    for host in hosts:
        timeline.operators += host.operators
        timeline.annotations += host.annotations
    return launching[0] if launching else None, timeline


def _skip_those_before_their_launch(source: _Source, trace: TraceJson) -> None:
    earliest = {call.correlation: call.start_ns - _CLOCK_SKEW_NS for call in reversed(source.calls) if call.correlation}
    for device, events in source.devices.items():
        source.devices[device] = []
        for event in events:
            if event.start_ns >= earliest.get(event.correlation or 0, event.start_ns):
                source.devices[device].append(event)
            else:
                trace.broken_events += 1
                if event.activity.kind == "kernel":
                    trace.lost_kernels.append(event.correlation or 0)


def _field(mapping: Any, name: str, kind: type) -> Any:
    value = mapping.get(name) if isinstance(mapping, dict) else None
    return value if isinstance(value, kind) else None


def _take(event: Event, source: _Source, activities: dict[Activity, Activity]) -> None:
    start, duration, name = round(float(event.ts) * 1000), round(float(event.dur) * 1000), sys.intern(event.name)
    if not is_possible(start, duration):
        raise ValueError("impossible times")
    thread, host = hash((event.pid, event.tid)), source.hosts[event.pid]
    if event.cat == "cpu_op":
        if not name.startswith("Torch-Compiled Region"):
            shapes = _decode_shapes(event.args)
            recorded = (bytes(shapes.dims), bytes(shapes.types), bytes(shapes.strides))
            host.operators.append(Range(start, duration, thread, name, _arguments(*recorded) if recorded[0] else None))
    elif event.cat == "user_annotation":
        host.annotations.append(Range(start, duration, thread, name))
    elif event.cat in _CALLS:
        details = _decode_arguments(event.args)
        host.calls.append(ApiCall(start, duration, details.correlation, thread, name, details.kernel))
    else:
        details, kind = _decode_arguments(event.args), _DEVICE_KINDS[event.cat]
        source.emulated |= details.context == _EMULATED_CONTEXT
        size = None if kind == "kernel" else moved_bytes(name, details.bytes)
        activity = Activity(name, kind, grid=details.grid, block=details.block, moved_bytes=size)
        activity, stream = activities.setdefault(activity, activity), (details.stream, thread)
        timed = DeviceEvent(start, duration, details.correlation, activity, hash(stream), details.graph_node or 0)
        source.devices[details.device or 0].append(timed)


@lru_cache(maxsize=4096)
def _arguments(dims: bytes, types: bytes, strides: bytes) -> tuple[Argument, ...] | None:
    """None if the size of any tensor cannot be told."""
    try:
        shapes = msgspec.json.decode(dims)
        steps = msgspec.json.decode(strides) or [None] * len(shapes)
        listed = zip(msgspec.json.decode(types), shapes, steps, strict=True)
        return tuple(argument for entry in listed for argument in _tensors(*entry))
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def _tensors(type_name: str, shape: Any, strides: Any) -> Iterator[Argument]:
    if type_name == "TensorList":  # its dtype is not recorded
        yield from (Argument("unknown", 0, tuple(map(int, item)), math.prod(item)) for item in shape)
    elif type_name and not type_name.startswith(("Scalar", "GenericList")):
        dtype, size = ("float8", 1) if type_name.startswith("c10::Float") else _DTYPES[type_name]
        lengths = tuple(map(int, shape))
        if min(lengths, default=0) < 0:
            raise ValueError("negative length")
        moving = (length for length, step in zip(lengths, strides or lengths, strict=True) if step or not length)
        yield Argument(dtype, size, lengths, math.prod(moving))
