"""Leaves each window of `--kernel-timing` in a file of its own, for a process outside the engine to sum and remove."""

from collections.abc import Iterable
from pathlib import Path

from ledgerprobe.store.directory import run_file, share, trace_path, window_path
from ledgerprobe.store.json_lines import lines
from ledgerprobe.store.records.timing import Window


def write_windows(stream: Path, windows: Iterable[Window], most_kept: int | None) -> None:
    """Where nothing sums them, only the latest `most_kept` stay."""
    for window in windows:
        path = window_path(stream, window.number)
        if window.trace:
            share(stream.with_name(window.trace))
        with open(draft := path.with_name(f".{path.name}"), "wb", opener=run_file) as file:
            file.write(lines([window]))
        draft.replace(path)
        if most_kept:
            remove_window(stream, window.number - most_kept)


def remove_window(stream: Path, number: int) -> None:
    window_path(stream, number).unlink(missing_ok=True)
    trace_path(stream, number).unlink(missing_ok=True)
