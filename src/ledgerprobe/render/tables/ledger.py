"""The ledger's table, and the cell of each of its figures."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ledgerprobe.analysis.report.kernel_names import kernel_names
from ledgerprobe.analysis.results.figures import Row
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures, summed
from ledgerprobe.render.tables.blocks import Cell, Table
from ledgerprobe.render.tables.shares import Shares
from ledgerprobe.render.text import UNKNOWN, count, duration, ranges, ratio, scaled

LEGEND = "~ estimated or sampled  * from the config  + partial  - unknown"
MARKS = {"estimated": "~", "sampled": "~", "config": "*"}
LABELS = {"layer": ["layer", "term"], "term": ["term"], "kernel": ["launch", "term"]}


class Naming(NamedTuple):
    heading: str
    short: str  # It heads the column where there is little room.
    noun: str  # It stands in sentences.


# The ledger's table has its columns in this order. A column's name ends in its unit.
COLUMNS = {
    "kernels": Naming("engine's\nlaunches", "launches", "launches"),
    "host_launches": Naming("from the\nhost", "from the host", "host launches"),
    "copies": Naming("copies", "copies", "copies"),
    "weight_bytes": Naming("engine's\nweights", "weights", "weight bytes"),
    "activation_bytes": Naming("engine's\nactivations", "activations", "activation bytes"),
    "kv_bytes": Naming("engine's\nKV", "KV", "KV bytes"),
    "dram_bytes": Naming("measured\nDRAM", "DRAM", "DRAM bytes"),
    "flops": Naming("model's\nFLOPs", "FLOPs", "FLOPs"),
    "device_ns": Naming("device\ntime", "time", "device time"),
    "waiting_ns": Naming("waiting\nbesides", "waiting", "waiting time"),
    "copy_ns": Naming("in\ncopies", "in copies", "time in copies"),
}
_SHOWN_EVEN_IF_ZERO = ("kernels", *BYTE_COLUMNS, "dram_bytes")


def amount(column: str, value: float | None) -> str:
    if column.endswith("_ns"):
        return "0" if value == 0 else duration(value)
    if column.endswith("bytes"):
        return scaled(value, "B")
    return scaled(value) if column == "flops" else count(value)


def figure_cell(figures: Figures, column: str, per: float = 1) -> Cell:
    value = figures.get(column)
    if value is None:
        return Cell(UNKNOWN)
    basis = figures.basis.get("device_ns" if column.endswith("_ns") else column, "")  # The times share one.
    mark = MARKS.get(basis, "") if value else ""
    partial = "+" if column in figures.partial else ""
    return Cell(mark + amount(column, value / per) + partial, value)


def marked_bytes(figures: Figures, per: float = 1) -> str:
    """Returns the sum of the three columns of bytes, with the mark of the weakest."""
    is_whole = figures.is_whole(*BYTE_COLUMNS)
    if not figures.bytes:
        return "0" if is_whole else UNKNOWN
    marks = {MARKS.get(figures.basis.get(column, ""), "") for column in BYTE_COLUMNS if figures.get(column)}
    mark = "~" if "~" in marks else "*" if "*" in marks else ""
    return mark + scaled(figures.bytes / per, "B") + ("" if is_whole else "+")


def add_row(table: Table, row: Row, previous: Row | None, by: str, cells: Sequence[str | Cell]) -> None:
    """Adds a row by term or by layer. Only the first row of some layers names them."""
    is_first = previous is None or previous.layers != row.layers
    labels = ["+".join(row.terms)]
    if by == "layer":
        labels.insert(0, ranges(row.layers) if is_first else "")
    table.add(*labels, *cells, starts_group=is_first)


def add_totals(table: Table, by: str, totals: Mapping[str, Sequence[str | Cell]]) -> None:
    empty = [""] * (len(LABELS[by]) - 1)
    for index, (label, cells) in enumerate(totals.items()):
        table.add(*empty, label, *cells, is_strong=True, starts_group=index == 0)


def ledger_table(
    rows: Sequence[Row], by: str, units: Mapping[str, int], name_width: int, symbols: Mapping[str, Sequence[str]]
) -> Table:
    """`units` has the label and divisor of each line of totals. The rows are in the first of them."""
    whole = summed(row.figures for row in rows)
    columns = _columns_of(whole)
    shares = Shares(((row.terms, row.figures) for row in rows), of_time=whole.get("device_ns") is not None)
    compares_dram = "dram_bytes" in columns and whole.bytes is not None
    has_rates = any(row.figures.bytes_per_second for row in rows)
    headings = [COLUMNS[column].heading for column in columns]
    if compares_dram:
        headings.append("DRAM over\noperands")
    if has_rates:
        headings.append("bytes\na second")
    table = Table.of(LABELS[by], [*headings, f"share of\n{shares.measure}"])

    names = kernel_names((row.name or "" for row in rows), name_width, symbols)
    per = next(iter(units.values()))
    for previous, row in zip([None, *rows], rows, strict=False):
        figures = row.figures
        cells = [figure_cell(figures, column, len(row.layers) * per) for column in columns]
        if compares_dram:
            over = ratio(figures.get("dram_bytes"), figures.bytes)
            cells.append(Cell(UNKNOWN if over is None else f"{over:.2f}", over))
        if has_rates:
            flag = "!" if row.above_peak else ""
            bases = (figures.basis.get(column, "") for column in ("device_ns", *BYTE_COLUMNS) if figures.get(column))
            flag += "~" if figures.bytes_per_second and "~" in map(MARKS.get, bases) else ""
            cells.append(Cell(flag + scaled(figures.bytes_per_second, "B"), figures.bytes_per_second))
        cells.append(Cell(shares.cell(figures), shares.of(figures)))
        if row.name is None:
            add_row(table, row, previous, by, cells)
        else:
            table.add(Cell(names[row.name], full=row.name), "+".join(row.terms), *cells)
    totals = {label: [figure_cell(whole, column, size) for column in columns] for label, size in units.items()}
    add_totals(table, by, totals)
    return table


def _columns_of(whole: Figures) -> list[str]:
    columns = []
    for column in COLUMNS:
        value = whole.get(column)
        if column == "host_launches" and value == whole.get("kernels"):
            continue
        if value or (value == 0 and column in _SHOWN_EVEN_IF_ZERO):
            columns.append(column)
    return columns
