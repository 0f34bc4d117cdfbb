"""Reads Nsight Compute's CSV, in its long, wide and transposed layouts."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ledgerprobe.importers.tables import Table, dimensions, split_heading
from ledgerprobe.importers.timeline import Recording
from ledgerprobe.ledger.trace import Activity, Batch, TracedStep

_NAMES = ("kernel name", "demangled name", "function name")
_Fields = dict[str, tuple[str, str]]  # by name: value and unit


class Measurement(NamedTuple):
    activity: Activity
    time_ns: int | None
    dram_bytes: int | None
    device: str | None


def is_ncu_header(header: list[str]) -> bool:
    names = [heading.strip().lower() for heading in header]
    return names[:1] == ["id"] and ("kernel name" in names or (len(names) > 1 and all(map(str.isdigit, names[1:]))))


def read_measurements(table: Table) -> list[Measurement]:
    return [_measurement(table, fields) for fields in _launches(table) if any(name in fields for name in _NAMES)]


def as_recording(table: Table, measurements: list[Measurement]) -> Recording:
    activities, times, dram, devices = zip(*measurements, strict=True) if measurements else ((), (), (), ())
    recording = Recording(table.source.path, device=next(filter(None, devices), None))
    recording.summaries.append((TracedStep("summary", Batch(), (), times, dram_bytes=dram), list(activities)))
    if all(size is None for size in dram):
        recording.warnings.append(NO_DRAM_BYTES)
    if table.cut_off:
        recording.warnings.append("the file is cut off, and this is what came before that")
    return recording


NO_DRAM_BYTES = "it has no DRAM bytes; record with --metrics dram__bytes_read.sum,dram__bytes_write.sum"


def _launches(table: Table) -> Iterator[_Fields]:
    names = [heading.strip().lower() for heading in table.header]
    if "kernel name" not in names:  # transposed: a row for each metric, with its unit in its name
        rows = [(*split_heading(row[0]), row) for row in table.whole_rows(len(names))]
        for column in range(1, len(names)):
            yield {name: (row[column], unit) for name, unit, row in rows}
    elif {"metric name", "metric value"} <= set(names):  # long: a row for each launch and metric
        launches: dict[tuple[str, str], _Fields] = defaultdict(dict)
        for row in table.whole_rows(names.index("metric value") + 1):
            cells = dict(zip(names, row, strict=False))
            fields = launches[cells["id"], cells.get("process id", "")]
            fields.update({name: (value, "") for name, value in cells.items()})
            fields[cells["metric name"].lower()] = (cells["metric value"], cells.get("metric unit", ""))
        yield from launches.values()
    else:  # wide: a row for each launch, under a row of units
        whole = table.whole_rows(len(names))
        has_units = bool(whole) and not whole[0][0].strip()
        headings = list(map(split_heading, table.header))
        units = whole[0] if has_units else [unit for _, unit in headings]
        for row in whole[has_units:]:
            yield {name: (value, unit) for (name, _), value, unit in zip(headings, row, units, strict=False)}


def _measurement(table: Table, fields: _Fields) -> Measurement:
    def text(*names: str) -> str:
        return next((fields[name][0].strip() for name in names if name in fields), "")

    def amount(*names: str) -> int | None:
        return next((table.whole(*fields[name]) for name in names if name in fields), None)

    read, written = amount("dram__bytes_read.sum"), amount("dram__bytes_write.sum")
    grid, block = dimensions(text("grid size")), dimensions(text("block size"))
    return Measurement(
        Activity(text(*_NAMES), "kernel", grid=grid, block=block),
        amount("gpu__time_duration.sum", "duration"),
        amount("dram__bytes.sum") if read is None or written is None else read + written,
        text("device name", "device__attribute_display_name") or None,
    )
