"""Reads the CSV reports of `nsys stats`."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ledgerprobe.errors import InputError
from ledgerprobe.importers.steps import graph_kernels_missing
from ledgerprobe.importers.tables import Table, dimensions, split_heading
from ledgerprobe.importers.timeline import Call, DeviceEvent, Recording, Timeline, moved_bytes
from ledgerprobe.ledger.trace import Activity, Batch, TracedStep

# Of one recording's reports, the most detailed is used.
_REPORTS = {
    "gpu_trace": {"start", "duration", "name"},
    "kern_sum": {"totaltime", "instances", "name"},
    "kern_exec_sum": {"count", "kavg", "kernelname"},
    "api_sum": {"totaltime", "numcalls", "name"},
    "nvtx_sum": {"totaltime", "instances", "range"},
}
_REPORT_IN_NAME = re.compile(r"[._-]?(cuda|nvtx)_\w+|\.csv|\.gz")


def report_kind(header: list[str]) -> str | None:
    names = {split_heading(heading)[0] for heading in header}
    return next((kind for kind, needed in _REPORTS.items() if needed <= names), None)


def missing_column(header: list[str]) -> str | None:
    """For a header that is a report's but for one column."""
    names = {split_heading(heading)[0] for heading in header}
    return next((min(needed - names) for needed in _REPORTS.values() if len(needed - names) == 1), None)


@dataclass
class _Row:
    table: Table
    columns: dict[str, tuple[int, str]]
    cells: list[str]

    def text(self, name: str) -> str:
        return self.cells[self.columns[name][0]].strip() if name in self.columns else ""

    def number(self, name: str) -> int | None:
        return self.table.whole(self.text(name), self.columns[name][1]) if name in self.columns else None


def _rows(table: Table) -> list[_Row]:
    columns = {name: (index, unit) for index, (name, unit) in enumerate(map(split_heading, table.header))}
    rows = [_Row(table, columns, cells) for cells in table.whole_rows(len(table.header))]
    if rows and not any(row.text("name") or row.text("kernelname") for row in rows):
        raise InputError(f"{table.source.path}: its column of names is empty")
    return rows


def read_nsys_reports(tables: list[Table], skip: Callable[[InputError], None]) -> list[Recording]:
    """Reports whose file names differ only in the report's name are of one recording."""
    groups: dict[Path, dict[str | None, Table]] = defaultdict(dict)
    for table in tables:
        path = table.source.path
        groups[path.parent / _REPORT_IN_NAME.sub("", path.name)].setdefault(report_kind(table.header), table)
    recordings: list[Recording] = []
    for reports in groups.values():
        kind = next(kind for kind in _REPORTS if kind in reports)
        table = reports[kind]
        if kind in ("api_sum", "nvtx_sum"):
            cause = "holds no kernels; import it with its cuda_gpu_kern_sum or cuda_gpu_trace report"
            skip(InputError(f"{table.source.path}: {cause}"))
            continue
        own = _from_trace(table) if kind == "gpu_trace" else [_from_sums(table, exact=kind == "kern_sum")]
        if "api_sum" in reports and own:
            _add_launch_calls(own[0], reports["api_sum"])
        for recording in own:
            if table.cut_off:
                recording.warnings.append("the file is cut off, and this is what came before that")
            if "api_sum" not in reports and not (recording.timeline and _has_replays(recording.timeline)):
                recording.warnings.append("graph kernels may be missing; add the cuda_api_sum report to tell")
        recordings += own
    return recordings


def _kind(name: str) -> Any:
    return next((kind for kind in ("memcpy", "memset") if name.lower().startswith(f"[cuda {kind}")), "kernel")


def _from_trace(table: Table) -> list[Recording]:
    devices: dict[str, list[DeviceEvent]] = defaultdict(list)
    for row in _rows(table):
        name, start, duration = row.text("name"), row.number("start"), row.number("duration")
        if start is None or duration is None:
            continue
        grid, block = (dimensions(" ".join(row.text(kind + axis) for axis in "xyz")) for kind in ("grd", "blk"))
        # Sizes are rounded to a kilobyte, so a small copy reads as none.
        activity = Activity(
            name, _kind(name), grid=grid, block=block, moved_bytes=moved_bytes(name, row.number("bytes"))
        )
        devices[row.text("device")].append(DeviceEvent(start, duration, row.number("corrid"), activity))
    return [
        Recording(table.source.path, Timeline(events), device=device.rpartition(" (")[0] or device or None, rank=rank)
        for rank, (device, events) in enumerate(sorted(devices.items()) or [("", [])])
    ]


def _from_sums(table: Table, exact: bool) -> Recording:
    activities, counts, times = [], [], []
    for row in _rows(table):
        name, count = row.text("name" if exact else "kernelname"), row.number("instances" if exact else "count")
        if count:
            mean = None if exact else table.quantity(row.text("kavg"), row.columns["kavg"][1])
            activities.append(Activity(name, _kind(name)))
            counts.append(count)
            times.append(row.number("totaltime") if exact else None if mean is None else round(mean * count))
    step = TracedStep("summary", Batch(), (), tuple(times), tuple(counts))
    return Recording(table.source.path, summaries=[(step, activities)])


def _has_replays(timeline: Timeline) -> bool:
    correlations = [event.correlation for event in timeline.events if event.correlation is not None]
    return len(set(correlations)) < len(correlations)


def _add_launch_calls(recording: Recording, table: Table) -> None:
    calls = {row.text("name"): row.number("numcalls") or 0 for row in _rows(table)}
    calls = {name: count for name, count in calls.items() if Call(0, 0, None, None, name).launches and count}
    replays = sum(count for name, count in calls.items() if "GraphLaunch" in name)
    if recording.timeline:
        missing = not _has_replays(recording.timeline)
    else:
        # Replayed kernels would make more kernels than launch calls.
        missing = sum(recording.summaries[0][0].counts or ()) <= sum(calls.values()) - replays
    if replays and missing:
        recording.warnings.append(graph_kernels_missing(replays))
    step = TracedStep("summary", Batch(), (), (0,) * len(calls), tuple(calls.values()))
    recording.summaries.append((step, [Activity(name, "call", host_launches=1) for name in calls]))
    recording.counts_all_launch_calls = True
