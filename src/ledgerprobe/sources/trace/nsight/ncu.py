"""Reads Nsight Compute's CSV, in its long, wide and transposed layouts."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.errors import InputError
from ledgerprobe.sources.trace.nsight.tables import Table, dimensions, is_unit, plain, split_heading
from ledgerprobe.sources.trace.timeline.events import Recording
from ledgerprobe.store.records.trace import Activity, Batch, TracedStep

_NAMES = ("kernelname", "demangledname", "functionname")
_LONG_COLUMNS = ("id", "kernelname", "metricname", "metricvalue")
_Fields = dict[str, tuple[str, str]]  # by name: value and unit


class Measurement(NamedTuple):
    activity: Activity
    time_ns: int | None
    dram_bytes: int | None
    device: str | None


class Counters(NamedTuple):
    path: Path
    measurements: list[Measurement]
    warnings: list[str]


def is_ncu_header(header: list[str]) -> bool:
    names = list(filter(None, map(plain, header)))
    is_transposed = names[:1] == ["id"] and len(names) > 1 and all(map(str.isdigit, names[1:]))
    return is_transposed or {"id", "kernelname"} <= set(names)


def read_counters(table: Table, path: Path) -> Counters:
    measurements = [_measurement(table, f) for f in _launches(table) if any(name in f for name in _NAMES)]
    if not measurements:
        raise InputError(f"{path}: holds no GPU kernels")
    warnings = table.warnings()
    if lacking := sum(measurement.dram_bytes is None for measurement in measurements):
        some = f"{lacking:,} of its {len(measurements):,} launches have no DRAM bytes"
        warnings.insert(0, NO_DRAM_BYTES if lacking == len(measurements) else some)
    return Counters(path, measurements, [f"{path.name}: {warning}" for warning in warnings])


def as_recording(files: list[Counters]) -> Recording:
    recording = Recording(files[0].path)
    for _, measurements, warnings in files:
        activities, times, dram, devices = zip(*measurements, strict=True)
        recording.summaries.append((TracedStep("summary", Batch(), (), times, dram_bytes=dram), list(activities)))
        recording.device = recording.device or next(filter(None, devices), None)
        recording.warnings += warnings
    return recording


NO_DRAM_BYTES = "it has no DRAM bytes; record with --metrics dram__bytes_read.sum,dram__bytes_write.sum"


def _launches(table: Table) -> Iterator[_Fields]:
    names = list(map(plain, table.header))
    while not names[-1]:
        names.pop()

    def whole_rows(width: int) -> list[list[str]]:
        return [row for _, row in table.whole_rows(width)]

    def is_launch(row: list[str]) -> bool:
        """Not a row of units, totals or dashes."""
        return row[names.index("id")].strip()[:1].isdigit()

    if "kernelname" not in names:  # transposed: a row for each metric, with its unit in its name
        rows = [(*split_heading(row[0]), row) for row in whole_rows(len(names))]
        for column in range(1, len(names)):
            yield {name: (row[column], unit) for name, unit, row in rows}
    elif {"metricname", "metricvalue"} <= set(names):  # long: a row for each launch and metric
        launches: dict[tuple[str, str], _Fields] = defaultdict(dict)
        for row in filter(is_launch, whole_rows(max(map(names.index, _LONG_COLUMNS)) + 1)):
            cells = dict(zip(names, row, strict=False))
            fields = launches[cells["id"], cells.get("processid", "")]
            fields.update({name: (value, "") for name, value in cells.items()})
            fields[plain(cells["metricname"])] = (cells["metricvalue"], cells.get("metricunit", ""))
        yield from launches.values()
    else:  # wide: a row for each launch, under a row of units
        whole = whole_rows(len(names))
        headings = list(map(split_heading, table.header))
        above = takewhile(lambda row: not is_launch(row), whole)
        of_units = (row for row in above if any(map(is_unit, row)))
        units = next(of_units, [unit for _, unit in headings])
        for row in filter(is_launch, whole):
            yield {name: (value, unit) for (name, _), value, unit in zip(headings, row, units, strict=False)}


def _measurement(table: Table, fields: _Fields) -> Measurement:
    def text(*names: str) -> str:
        return next((fields[name][0].strip() for name in map(plain, names) if name in fields), "")

    def amount(*names: str) -> int | None:
        value = next((table.whole(*fields[name]) for name in map(plain, names) if name in fields), None)
        return None if value is None or value < 0 else value

    # Some Blackwell GPUs have only the second name of each.
    read = amount("dram__bytes_read.sum", "dram__bytes_op_read.sum")
    written = amount("dram__bytes_write.sum", "dram__bytes_op_write.sum")
    grid, block = dimensions(text("grid size")), dimensions(text("block size"))
    return Measurement(
        Activity(text(*_NAMES), "kernel", grid=grid, block=block),
        amount("gpu__time_duration.sum", "duration"),
        amount("dram__bytes.sum") if read is None or written is None else read + written,
        text("device name", "device__attribute_display_name") or None,
    )
