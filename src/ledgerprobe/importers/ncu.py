"""Reads Nsight Compute's CSV, in its long, wide and transposed layouts."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ledgerprobe.importers.tables import Table, dimensions, is_unit, plain, split_heading
from ledgerprobe.importers.timeline import Recording
from ledgerprobe.ledger.trace import Activity, Batch, TracedStep

_NAMES = ("kernelname", "demangledname", "functionname")
_LONG_COLUMNS = ("id", "kernelname", "metricname", "metricvalue")
_Fields = dict[str, tuple[str, str]]  # by name: value and unit


class Measurement(NamedTuple):
    activity: Activity
    time_ns: int | None
    dram_bytes: int | None
    device: str | None


def is_ncu_header(header: list[str]) -> bool:
    names = list(filter(None, map(plain, header)))
    is_transposed = names[:1] == ["id"] and len(names) > 1 and all(map(str.isdigit, names[1:]))
    return is_transposed or {"id", "kernelname"} <= set(names)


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
    names = list(map(plain, table.header))
    while not names[-1]:
        names.pop()

    def is_launch(row: list[str]) -> bool:
        """Not a row of units, totals or dashes."""
        return row[names.index("id")].strip()[:1].isdigit()

    if "kernelname" not in names:  # transposed: a row for each metric, with its unit in its name
        rows = [(*split_heading(row[0]), row) for row in table.whole_rows(len(names))]
        for column in range(1, len(names)):
            yield {name: (row[column], unit) for name, unit, row in rows}
    elif {"metricname", "metricvalue"} <= set(names):  # long: a row for each launch and metric
        launches: dict[tuple[str, str], _Fields] = defaultdict(dict)
        for row in filter(is_launch, table.whole_rows(max(map(names.index, _LONG_COLUMNS)) + 1)):
            cells = dict(zip(names, row, strict=False))
            fields = launches[cells["id"], cells.get("processid", "")]
            fields.update({name: (value, "") for name, value in cells.items()})
            fields[plain(cells["metricname"])] = (cells["metricvalue"], cells.get("metricunit", ""))
        yield from launches.values()
    else:  # wide: a row for each launch, under a row of units
        whole = table.whole_rows(len(names))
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
        return next((table.whole(*fields[name]) for name in map(plain, names) if name in fields), None)

    read, written = amount("dram__bytes_read.sum"), amount("dram__bytes_write.sum")
    grid, block = dimensions(text("grid size")), dimensions(text("block size"))
    return Measurement(
        Activity(text(*_NAMES), "kernel", grid=grid, block=block),
        amount("gpu__time_duration.sum", "duration"),
        amount("dram__bytes.sum") if read is None or written is None else read + written,
        text("device name", "device__attribute_display_name") or None,
    )
