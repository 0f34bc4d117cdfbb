"""The layout of a run directory, and its manifest."""

import errno
import json
import os
import re
import stat
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ledgerprobe import __version__
from ledgerprobe.errors import InputError
from ledgerprobe.store.urls import scrub

FORMAT = 2
_READABLE_FORMATS = (1, 2)  # format 1 has no samples, and lists every segment in its steps
MANIFEST = "run.json"
STREAM_PATTERN = "rank-*.jsonl"
GROUP_ACCESS = "LEDGERPROBE_GROUP_ACCESS"
_MANIFEST_DRAFT = ".manifest-"
_SIBLING = re.compile(r"(?:steps|stopped|window)(-.*)-[^-]*")
_REQUESTS = re.compile(r"requests-(\w+)-(\d{1,19})-(\d{1,19})\.jsonl", re.ASCII)
_UNRECORDED = "unrecorded.txt"
_NOT_WRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO)


class NotWritable(InputError):
    """The disk is at fault, and not the path that was given."""


def cannot_make_run(path: Path, error: OSError, remedy: str = "") -> InputError:
    kind = NotWritable if error.errno in _NOT_WRITABLE else InputError
    return kind(f"{path}: cannot make a run here: {error.strerror}{remedy}")


def create_run(path: Path) -> None:
    """Make a new run. Refuses a directory that holds a record, or anything of the user's."""
    create_empty_directory(path, join_run)


def create_empty_directory(path: Path, prepare: Callable[[Path], None] = lambda _: None) -> None:
    try:
        make_directory(path)
        if not _is_unused(path):
            raise InputError(f"{path}: is not empty, and a run is never overwritten; choose another directory")
        (path / _UNRECORDED).unlink(missing_ok=True)
        prepare(path)
    except OSError as error:
        raise cannot_make_run(path, error) from error


def join_run(path: Path) -> None:
    """Make a run, or share the one that another rank has made."""
    if (path / MANIFEST).exists() or not _claim(path):
        check_run(path)


def check_run(path: Path) -> None:
    """Raise unless this version can read the run."""
    manifest = path / MANIFEST
    try:
        if not path.exists():
            raise InputError(f"{path}: no such run")
        version = json.loads(manifest.read_bytes())["format"]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path}: not a run directory (it has no {MANIFEST})") from None
    except PermissionError as error:
        remedy = f"to let another user read a run, record it with {GROUP_ACCESS}=1 and give both one group"
        raise InputError(f"{path}: {error.strerror}; {remedy}") from error
    except OSError as error:
        raise InputError(f"{manifest}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{manifest}: damaged, or not a ledgerprobe manifest") from None
    if version not in _READABLE_FORMATS:
        raise InputError(f"{path}: has run format {version!r} and this ledgerprobe reads up to {FORMAT}; upgrade it")


def steps_path(stream: Path, number: int) -> Path:
    return stream.with_name(f"{_sibling(stream, 'steps')}{number}.jsonl")


def steps_files(stream: Path, names: Iterable[str]) -> list[tuple[int, Path]]:
    """Those among a directory's `names` that are this rank's, in order and with their numbers."""
    prefix = _sibling(stream, "steps")
    numbers = ((name[len(prefix) :].removesuffix(".jsonl"), name) for name in names if name.startswith(prefix))
    return sorted((int(number), stream.with_name(name)) for number, name in numbers if number.isdecimal())


def names_by_stream(names: Iterable[str]) -> dict[str, list[str]]:
    """Gives each rank's stream the names of its other files. A run that restarted often has thousands."""
    found = defaultdict(list)
    for name in names:
        if match := _SIBLING.fullmatch(name):
            found[f"rank{match[1]}.jsonl"].append(name)
    return found


def requests_path(run: Path, scheduler: str, origin_ns: int, number: int) -> Path:
    return run / f"requests-{scheduler}-{origin_ns}-{number}.jsonl"


def requests_stop_marker(run: Path, scheduler: str, origin_ns: int) -> Path:
    return run / f"requests-{scheduler}-{origin_ns}.stopped"


def requests_files(run: Path, scheduler: str, names: Iterable[str]) -> list[tuple[int, int, Path]]:
    """Those among a directory's `names` that are this scheduler's, in order and with their origins and numbers."""
    found = []
    for name in names:
        match = _REQUESTS.fullmatch(name)
        if match and match[1] == scheduler:
            found.append((int(match[2]), int(match[3]), run / name))
    return sorted(found)


def intervals_path(stream: Path) -> Path:
    return stream.with_name(f"{_sibling(stream, 'intervals').rstrip('-')}.jsonl")


def trace_path(stream: Path, number: int) -> Path:
    return stream.with_name(f"{_sibling(stream, 'trace')}{number}.json")


def window_path(stream: Path, number: int) -> Path:
    return stream.with_name(f"{_sibling(stream, 'window')}{number}.json")


def window_numbers(stream: Path, names: Iterable[str]) -> list[int]:
    """Of this rank's windows among a directory's `names`, in order."""
    prefix = _sibling(stream, "window")
    numbers = (name[len(prefix) :].removesuffix(".json") for name in names if name.startswith(prefix))
    return sorted(int(number) for number in numbers if number.isdecimal())


def timed_sums_path(stream: Path) -> Path:
    return stream.with_name(f"{_sibling(stream, 'timed').rstrip('-')}.jsonl")


def stop_marker(stream: Path, error_number: int | None) -> Path:
    return stream.with_name(_sibling(stream, "stopped") + errno.errorcode.get(error_number or 0, "EIO"))


def why_stopped(stream: Path, names: Iterable[str]) -> str | None:
    prefix = _sibling(stream, "stopped")
    codes = (getattr(errno, name[len(prefix) :], None) for name in names if name.startswith(prefix))
    causes = (os.strerror(code) for code in codes if isinstance(code, int))
    return next((f"the probe could write no more, so later steps are missing ({cause})" for cause in causes), None)


def note_unrecorded(path: Path, cause: str) -> None:
    """The first cause stays, as later ones may only follow from it."""
    join_run(path)
    with open(path / _UNRECORDED, "x", encoding="utf-8", errors="replace", opener=run_file) as file:
        print(scrub(cause), file=file)


def why_unrecorded(path: Path) -> str | None:
    """Why an engine that was seen has no ledger."""
    with suppress(OSError), open(path / _UNRECORDED, encoding="utf-8", errors="replace") as file:
        return file.readline(1000).strip()
    return None


def _sibling(stream: Path, kind: str) -> str:
    """For rank-0-1a2b.jsonl, the start of names such as steps-0-1a2b-7.jsonl."""
    return f"{kind}{stream.stem.removeprefix('rank')}-"


def _is_unused(path: Path) -> bool:
    """A new volume has its lost+found, and a command that started no engine leaves a manifest alone."""
    names = {
        name
        for name in os.listdir(path)
        if name not in ("lost+found", _UNRECORDED) and not name.startswith(_MANIFEST_DRAFT)
    }
    if names == {MANIFEST}:
        with suppress(InputError):
            check_run(path)
            return True
    return not names


def _claim(path: Path) -> bool:
    make_directory(path)
    content = json.dumps({"format": FORMAT, "written_by": f"ledgerprobe {__version__}", "created_ns": time.time_ns()})
    # A link appears whole or not at all, so ranks that start together never read half a manifest.
    with tempfile.NamedTemporaryFile("w", dir=path, prefix=_MANIFEST_DRAFT) as draft:
        share(draft.name)
        print(content, file=draft, flush=True)
        try:
            os.link(draft.name, path / MANIFEST)
        except FileExistsError:
            return False
        except OSError:  # some network and object-store mounts have no links
            with open(path / MANIFEST, "w", opener=run_file) as manifest:
                print(content, file=manifest)
    return True


def make_directory(path: Path, exist_ok: bool = True) -> None:
    """One that exists keeps its permissions."""
    try:
        path.mkdir(mode=0o700, parents=True)
    except FileExistsError:
        if not (exist_ok and path.is_dir()):
            raise
    else:
        share(path, stat.S_IRWXG)  # `export` keeps its progress there


def share(path: Path | str, access: int = stat.S_IRGRP) -> None:
    """Open it to its group, if the user asked for that."""
    if os.environ.get(GROUP_ACCESS, "").lower() in ("1", "true"):
        os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) | access)


def run_file(path: str, flags: int) -> int:
    descriptor = owner_only(path, flags)
    share(path)
    return descriptor


def owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
