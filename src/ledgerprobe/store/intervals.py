"""Keeps the totals of a rank's past intervals within a size cap, by joining neighbours as they grow old."""

import json
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from ledgerprobe.store.directory import intervals_path, run_file
from ledgerprobe.store.json_lines import lines, write_all
from ledgerprobe.store.records.step import DeviceSpan, Step
from ledgerprobe.store.records.timing import StepTimes
from ledgerprobe.store.records.totals import Rollup, StoredTally, Totals

MOST_INTERVALS = 128
MOST_BYTES = 4_000_000


class _Encoded(NamedTuple):
    """As text, an interval takes a fraction of the memory that its objects would."""

    first_ns: int
    latest_ns: int
    line: bytes


class IntervalsFile:
    def __init__(self, stream: Path) -> None:
        self._path = intervals_path(stream)
        self._kept: list[_Encoded] = []

    def add(self, interval: Rollup) -> None:
        kept = self._kept
        kept.append(_encoded(interval))
        while len(kept) > MOST_INTERVALS or (len(kept) > 1 and sum(len(each.line) for each in kept) > MOST_BYTES):
            at = min(range(len(kept) - 1), key=self._length_for_age)
            joined = Totals()
            for each in kept[at : at + 2]:
                joined.add_rollup(_decoded(each.line))
            kept[at : at + 2] = [_encoded(joined.roll_up())]

    def save(self) -> None:
        """A reader finds the old file or the new one, never a part."""
        draft = self._path.with_name(f".{self._path.name}")
        with FileIO(draft, "w", opener=run_file) as file:
            for each in self._kept:
                write_all(file, each.line)
        draft.replace(self._path)

    def _length_for_age(self, at: int) -> float:
        """Of an interval and the next, if they were joined."""
        first_ns, latest_ns = self._kept[at].first_ns, self._kept[at + 1].latest_ns
        return (latest_ns - first_ns) / max(self._kept[-1].latest_ns - first_ns, 1)


def _encoded(interval: Rollup) -> _Encoded:
    return _Encoded(interval.first_ns or 0, interval.latest_ns, lines([{"interval": interval}]))


def _decoded(line: bytes) -> Rollup:
    fields = json.loads(line, object_hook=_with_number_keys)["interval"]
    tallies = tuple(StoredTally(*row)._replace(size=tuple(row[4])) for row in fields["tallies"])
    slowest = tuple(_step(Step(*row)) for row in fields["slowest"])
    times = {name: tuple(StepTimes(*row) for row in fields[name]) for name in ("device_times", "observed_device_times")}
    return Rollup(**fields | times | {"tallies": tallies, "slowest": slowest})


def _with_number_keys(table: dict[str, Any]) -> dict[Any, Any]:
    return {int(key) if key.isdecimal() else key: value for key, value in table.items()}


def _step(plain: Step) -> Step:
    return plain._replace(device=plain.device and DeviceSpan(*plain.device))
