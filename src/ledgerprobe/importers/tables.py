"""Reads CSV as the Nsight tools, and spreadsheets after them, write it."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from unicodedata import normalize

from ledgerprobe.errors import InputError
from ledgerprobe.importers.source import Source

LONGEST_LINE = 1 << 20
_LINES_BEFORE_HEADER = 1000
_SEPARATORS = ",;\t|"
_UNITS: dict[str, int] = {
    "ns": 1, "nsecond": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "usecond": 10**3, "ms": 10**6, "msecond": 10**6,
    "s": 10**9, "sec": 10**9, "second": 10**9, "b": 1, "byte": 1, "bytes": 1,
    **{f"{prefix}{word}": 1000 ** (n + 1) for n, prefix in enumerate("kmgt") for word in ("b", "byte")},
    **{f"{prefix}ib": 1024 ** (n + 1) for n, prefix in enumerate("kmgt")},
}  # fmt: skip
_HEADING = re.compile(r"\s*(.*?)\s*(?:[(\[]([^()\[\]]*)[)\]])?\s*$", re.DOTALL)
_CELL = re.compile(r"\s*(\d[\d.,'\s]{0,40}(?:[eE][-+]?\d\d?)?)\s*([^\d\s]*)\s*$")
_DECIMAL_COMMA = re.compile(r"\d+(\.\d{3})*,(\d{1,2}|\d{4,})\b(?![.,])|0,\d+")


class Table:
    """The rows from the first line that `is_header` accepts, whatever a program printed before it."""

    def __init__(self, source: Source, is_header: Callable[[list[str]], bool]) -> None:
        self.source = source
        self.header: list[str] = []
        self.rows: list[list[str]] = []
        self.cut_off = False
        csv.field_size_limit(LONGEST_LINE)
        lines = self._lines()
        for _, line in zip(range(_LINES_BEFORE_HEADER), lines, strict=False):
            for separator in _SEPARATORS:
                if separator in line and is_header(header := self._split(iter([line]), separator)[0]):
                    self.header, self.rows = header, [row for row in self._split(lines, separator) if row]
                    self.cut_off |= source.cut_off
                    # Only a number with other than three digits after its comma shows which mark is the decimal one.
                    cells = (cell.strip() for row in self.rows[:5000] for cell in row if "," in cell[:20])
                    self._decimal_comma = any(_DECIMAL_COMMA.match(cell) and _CELL.match(cell) for cell in cells)
                    self._decimal_comma |= separator == ";" and not self._has_decimal_points()
                    return

    def _has_decimal_points(self) -> bool:
        return any(re.fullmatch(r"0\.\d+|[\d,]+\.(\d{1,2}|\d{4,})", cell) for row in self.rows[:5000] for cell in row)

    def _split(self, lines: Iterator[str], separator: str) -> list[list[str]]:
        try:
            return list(csv.reader(lines, delimiter=separator, skipinitialspace=True)) or [[]]
        except csv.Error as error:
            raise InputError(f"{self.source.path}: is not readable as CSV: {error}") from error

    def _lines(self) -> Iterator[str]:
        head = self.source.head()
        encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        pending = ""
        for text in codecs.iterdecode(self.source.chunks(), encoding, errors="replace"):
            *lines, pending = re.split(r"\r\n|\r|\n", pending + normalize("NFKC", text.replace("\0", "")))
            if len(pending) > LONGEST_LINE:
                raise InputError(f"{self.source.path}: has a line over the limit of {LONGEST_LINE >> 20} MiB")
            yield from lines
        if pending:
            self.cut_off = pending.count('"') % 2 == 1
            if not self.cut_off:
                yield pending

    def whole_rows(self, width: int) -> list[list[str]]:
        """Rows with at least this many cells. A short last row means that the file was cut off."""
        self.cut_off |= bool(self.rows) and 1 < len(self.rows[-1]) < width
        return [row for row in self.rows if len(row) >= width]

    def quantity(self, cell: str, unit: str = "") -> Decimal | None:
        """In nanoseconds or bytes. A unit in the cell overrides its column's; None is "no data"."""
        match = _CELL.match(cell)
        if match is None:
            return None
        digits = re.sub(r"['\s]", "", match[1])
        if self._decimal_comma and "," in digits:
            digits = digits.replace(".", "").replace(",", ".")
        elif digits.count(".") > 1 or (self._decimal_comma and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", digits)):
            digits = digits.replace(".", "")
        # A file in a legacy encoding loses its micro sign.
        named = (match[2] or unit).strip().lower().replace("\ufffd", "u")
        if named and named not in _UNITS:
            raise InputError(f"{self.source.path}: the unit {match[2] or unit!r} is not known")
        try:
            return Decimal(digits.replace(",", "")) * _UNITS.get(named, 1)
        except InvalidOperation:
            return None

    def whole(self, cell: str, unit: str = "") -> int | None:
        value = self.quantity(cell, unit)
        return None if value is None else round(value)


def split_heading(heading: str) -> tuple[str, str]:
    """ "Total Time (ns)" gives ("totaltime", "ns")."""
    match = _HEADING.match(heading[:200])
    assert match
    return plain(match[1]), match[2] or ""


def is_unit(cell: str) -> bool:
    return cell.strip().lower() in _UNITS


def plain(name: str) -> str:
    """Without the case, spaces and punctuation that people change in a heading."""
    return re.sub(r"[\W_]", "", name.lower())


def dimensions(text: str) -> tuple[int, ...] | None:
    return tuple(map(int, re.findall(r"\d{1,18}", text))) or None
