"""The layout of a run directory, and its manifest."""

import errno
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ledgerprobe import __version__
from ledgerprobe.errors import InputError

FORMAT = 1
MANIFEST = "run.json"
STREAM_PATTERN = "rank-*.jsonl"


def create_run(path: Path) -> None:
    """Make a new run. Refuses a directory that holds anything."""
    create_empty_directory(path, _claim)


def create_empty_directory(path: Path, claim: Callable[[Path], bool] = lambda _: True) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(path.iterdir()) or not claim(path):
            raise InputError(f"{path}: is not empty, and a run is never overwritten; choose another directory")
    except OSError as error:
        raise InputError(f"{path}: cannot make a run here: {error.strerror}") from error


def join_run(path: Path) -> None:
    """Make a run, or share the one that another rank has made."""
    if (path / MANIFEST).exists() or not _claim(path):
        check_run(path)


def check_run(path: Path) -> None:
    """Raise unless this version can read the run."""
    manifest = path / MANIFEST
    if not path.exists():
        raise InputError(f"{path}: no such run")
    try:
        version = json.loads(manifest.read_bytes())["format"]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path}: not a run directory (it has no {MANIFEST})") from None
    except OSError as error:
        raise InputError(f"{manifest}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{manifest}: damaged, or not a ledgerprobe manifest") from None
    if version != FORMAT:
        raise InputError(f"{path}: has run format {version!r} and this ledgerprobe reads {FORMAT}; upgrade it")


def steps_path(stream: Path, number: int) -> Path:
    return stream.with_name(f"{_sibling(stream, 'steps')}{number}.jsonl")


def steps_files(stream: Path, names: Iterable[str]) -> list[tuple[int, Path]]:
    """Those among a directory's `names` that are this rank's, in order and with their numbers."""
    prefix = _sibling(stream, "steps")
    numbers = ((name[len(prefix) :].removesuffix(".jsonl"), name) for name in names if name.startswith(prefix))
    return sorted((int(number), stream.with_name(name)) for number, name in numbers if number.isdecimal())


def trace_path(stream: Path, number: int) -> Path:
    return stream.with_name(f"{_sibling(stream, 'trace')}{number}.json")


def stop_marker(stream: Path, error_number: int | None) -> Path:
    return stream.with_name(_sibling(stream, "stopped") + errno.errorcode.get(error_number or 0, "EIO"))


def why_stopped(stream: Path, names: Iterable[str]) -> str | None:
    prefix = _sibling(stream, "stopped")
    codes = (getattr(errno, name[len(prefix) :], None) for name in names if name.startswith(prefix))
    causes = (os.strerror(code) for code in codes if isinstance(code, int))
    return next((f"the probe could write no more, so later steps are missing ({cause})" for cause in causes), None)


def _sibling(stream: Path, kind: str) -> str:
    """For rank-0-1a2b.jsonl, the start of names such as steps-0-1a2b-7.jsonl."""
    return f"{kind}{stream.stem.removeprefix('rank')}-"


def _claim(path: Path) -> bool:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    content = json.dumps({"format": FORMAT, "written_by": f"ledgerprobe {__version__}", "created_ns": time.time_ns()})
    # A link appears whole or not at all, so ranks that start together never read half a manifest.
    with tempfile.NamedTemporaryFile("w", dir=path, prefix=".manifest-") as draft:
        print(content, file=draft, flush=True)
        try:
            os.link(draft.name, path / MANIFEST)
        except FileExistsError:
            return False
        except OSError:  # some network and object-store mounts have no links
            with open(path / MANIFEST, "w", opener=owner_only) as manifest:
                print(content, file=manifest)
    return True


def owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
