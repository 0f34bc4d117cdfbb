"""Tells each file's format by its content, and reads it."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ledgerprobe.errors import InputError
from ledgerprobe.importers import ncu, nsys_csv
from ledgerprobe.importers.host_operators import with_operators_as_kernels
from ledgerprobe.importers.kineto import read_kineto
from ledgerprobe.importers.nsys_sqlite import SQLITE, read_nsys_report, read_nsys_sqlite
from ledgerprobe.importers.source import Source
from ledgerprobe.importers.tables import Table
from ledgerprobe.importers.timeline import Recording

_NSYS_REPORT = b"NVIDIA Tegra Profiler Report"
_KNOWN = "a PyTorch profiler trace, a Nsight Systems export or CSV report, a Nsight Compute CSV, or a TensorRT plan"


@dataclass
class Inputs:
    """Recordings go to `take` as they are read, so that only one is in memory."""

    take: Callable[[Recording], None]
    counts_operators: bool = False
    counters: list[tuple[Table, list[ncu.Measurement]]] = field(default_factory=list)
    skipped: list[InputError] = field(default_factory=list)

    def read(self, paths: Iterable[Path], needs_kernels: bool = True, taken: Container[Path] = ()) -> None:
        """A file that was named must be usable. One that was found in a directory is skipped if it is not."""
        reports: list[Table] = []
        named = list(paths)
        for path in (file for file in files_in(named) if file not in taken):
            try:
                self._hand_on(self._read_file(Source(path), reports), needs_kernels)
            except InputError as error:
                if path in named:
                    raise
                self.skipped.append(error)
        self._hand_on(nsys_csv.read_nsys_reports(reports, self.skipped.append), needs_kernels)

    def _hand_on(self, recordings: list[Recording], needs_kernels: bool) -> None:
        for recording in map(with_operators_as_kernels, recordings) if self.counts_operators else recordings:
            if needs_kernels and not recording.has_kernels:
                raise InputError(f"{recording.source}: holds no GPU kernels{_why_none(recording)}")
            self.take(recording)

    def _read_file(self, source: Source, reports: list[Table]) -> list[Recording]:
        head = source.head()
        if not head:
            raise InputError(f"{source.path}: is empty{', or cut off at its start' * source.cut_off}")
        if head.startswith(SQLITE):
            return read_nsys_sqlite(source)
        if head.startswith(_NSYS_REPORT) or (source.path.suffix == ".nsys-rep" and b"\0" in head):
            return read_nsys_report(source.path)
        text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
        if text.startswith(b"{") or (text.startswith(b"[") and text[1:].lstrip()[:1] in (b"{", b"[", b"]")):
            return read_kineto(source)
        table = Table(source, lambda header: ncu.is_ncu_header(header) or nsys_csv.report_kind(header) is not None)
        if not table.header:
            nearly = Table(source, lambda header: nsys_csv.missing_column(header) is not None).header
            if column := nsys_csv.missing_column(nearly):
                raise InputError(f"{source.path}: is like an nsys report, but lacks the column {column!r}")
            raise InputError(f"{source.path}: is not {_KNOWN}")
        if not ncu.is_ncu_header(table.header):
            reports.append(table)
        elif measurements := ncu.read_measurements(table):
            self.counters.append((table, measurements))
        else:
            raise InputError(f"{source.path}: holds no GPU kernels")
        return []


def files_in(paths: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(file for path in paths for file in _files_in(path)))


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    try:
        return sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _why_none(recording: Recording) -> str:
    if any("cut off" in warning for warning in recording.warnings):
        return " before the point where it is cut off or damaged"
    if recording.timeline and any(call.launches for call in recording.timeline.calls):
        return ", only launch calls; was it recorded with hardware counters, or during a graph capture?"
    return "; was it recorded without GPU activity, or in a frontend process?"
