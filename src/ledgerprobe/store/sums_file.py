"""A file of sums over spans of time, which stays within a size cap by joining neighbours as they grow old."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import msgspec

from ledgerprobe.store.directory import run_file
from ledgerprobe.store.json_lines import lines

_FINEST = 2**-12  # of its age, the length to which a span is first let grow


class Spanned(Protocol):
    @property
    def first_ns(self) -> int: ...

    @property
    def latest_ns(self) -> int: ...


_Sums = TypeVar("_Sums", bound=Spanned)


class SumsFile(Generic[_Sums]):
    """It has one writer at a time, which adds spans in order, and any number of readers."""

    def __init__(self, path: Path, kind: type[_Sums]) -> None:
        self.path = path
        self.damaged = 0  # lines
        self._decode = msgspec.json.Decoder(kind).decode
        self._position = (0, 0, 0)  # the file's inode, its first line's hash, and how far it has been read

    def read_on(self) -> tuple[list[_Sums], bool]:
        """What has been added since the last call, and whether it replaces all that came before."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            # An inode's number is soon used again, so the first line must be the same too.
            identity = (os.fstat(file.fileno()).st_ino, hash(file.readline()))
            if is_new := identity != self._position[:2]:
                self._position, self.damaged = (*identity, 0), 0
            file.seek(self._position[2])
            whole = [line for line in file if line.endswith(b"\n")]
            self._position = (*identity, self._position[2] + sum(map(len, whole)))
            return list(self._decoded(whole)), is_new
        return [], False

    def append(self, spans: Iterable[_Sums], join: Callable[[Sequence[_Sums]], _Sums], most_bytes: int) -> None:
        with open(self.path, "a+b", opener=run_file) as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")  # The last line was torn.
            file.write(lines(spans))
            if file.tell() <= most_bytes:
                return
            file.seek(0)
            kept, coarseness = list(self._decoded(file)), _FINEST
        while len(data := lines(kept)) > most_bytes // 2 and len(kept) > 1:
            kept = [join(group) if group[1:] else group[0] for group in _groups(kept, coarseness)]
            coarseness *= 2
        draft = self.path.with_name(f".{self.path.name}")
        with open(draft, "wb", opener=run_file) as thinned:
            thinned.write(data)
        draft.replace(self.path)  # A reader finds the old file or the new one, never a part.

    def _decoded(self, raw: Iterable[bytes]) -> Iterator[_Sums]:
        for line in filter(bytes.strip, raw):
            try:
                yield self._decode(line)
            except (msgspec.DecodeError, ValueError, RecursionError):
                self.damaged += 1


def inside(spans: Iterable[_Sums], since_ns: float, until_ns: float) -> list[_Sums]:
    """A span goes by its middle, so that windows which meet add up."""
    return [span for span in spans if since_ns <= (span.first_ns + span.latest_ns) // 2 < until_ns]


def _groups(spans: Sequence[_Sums], coarseness: float) -> list[list[_Sums]]:
    """Each lasts no longer than that share of its age."""
    groups, now_ns = [[spans[0]]], max(span.latest_ns for span in spans)
    for span in spans[1:]:
        first_ns = groups[-1][0].first_ns
        if span.latest_ns - first_ns <= coarseness * max(now_ns - first_ns, 1):
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups
