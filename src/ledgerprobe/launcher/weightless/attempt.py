"""Marks the directory of an `emulate` until it has finished, so that the next try can use the same one."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import IO

from ledgerprobe.errors import InputError, blaming
from ledgerprobe.launcher.weightless.start import ENGINE_LOG
from ledgerprobe.store.directory import MANIFEST, STREAM_PATTERN, create_run, owner_only

_UNFINISHED = ".unfinished"
_OF_TIMING = ("*window-*.json", "trace-*.json", "*timed-*.jsonl")
_OURS = (
    _UNFINISHED,
    MANIFEST,
    ENGINE_LOG,
    STREAM_PATTERN,
    "steps-*.jsonl",
    "*intervals-*.jsonl",
    "stopped-*",
    *_OF_TIMING,
)


@contextmanager
def attempt_in(directory: Path) -> Iterator[None]:
    """Makes the run. The mark stays if the block fails, and its lock lasts only as long as this process."""
    mark = directory / _UNFINISHED
    if os.path.isfile(mark):
        _clear(directory)
    create_run(directory)
    with open(mark, "x", opener=owner_only) as file:
        _lock(file, directory)
        yield
        mark.unlink()


def _clear(directory: Path) -> None:
    """A directory that holds anything of the user's is left as it is."""
    with blaming(directory), open(directory / _UNFINISHED, "r+") as file:
        _lock(file, directory)
        names = [name for name in os.listdir(directory) if name != "lost+found"]
        for name in names:
            if not any(fnmatch(name, pattern) for pattern in _OURS):
                return
        for name in names:
            (directory / name).unlink()


def _lock(file: IO[str], directory: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{directory}: another emulate is writing there; choose another directory") from None
