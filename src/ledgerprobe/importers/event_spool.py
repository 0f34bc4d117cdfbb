"""Keeps a long timeline on disk, and gives it back in order."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ledgerprobe.errors import InputError
from ledgerprobe.importers.timeline import DeviceEvent
from ledgerprobe.ledger.trace import Activity

# The device, the start and duration, the correlation, an index into the activities, and the stream.
SpooledEvent = tuple[int, int, int, int | None, int, int | None]


class EventSpool:
    def __init__(self, events: Iterable[SpooledEvent], activities: list[Activity]) -> None:
        """`activities` may grow while `events` is read."""
        self._activities = activities
        self._database = sqlite3.connect("")  # a temporary file, which SQLite deletes
        weakref.finalize(self, self._database.close)
        try:
            self._database.execute("CREATE TABLE events (device, start, duration, correlation, activity, stream)")
            self._database.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", events)
            self._database.execute("CREATE INDEX by_start ON events (device, start)")
        except sqlite3.OperationalError as error:
            raise InputError(f"a temporary file cannot be written: {error}; TMPDIR says where it goes") from error

    def count(self, device: int) -> int:
        return int(self._database.execute("SELECT count(*) FROM events WHERE device = ?", [device]).fetchone()[0])

    def has_replays(self, device: int) -> bool:
        query = "SELECT count(DISTINCT correlation) < count(correlation) FROM events WHERE device = ?"
        return bool(self._database.execute(query, [device]).fetchone()[0])

    def events(self, device: int) -> Iterator[DeviceEvent]:
        rows = self._database.execute("SELECT * FROM events WHERE device = ? ORDER BY start, rowid", [device])
        for _, start, duration, correlation, activity, stream in rows:
            yield DeviceEvent(start, duration, correlation, self._activities[activity], stream)


@dataclass(frozen=True)
class SpooledDevice:
    spool: EventSpool
    device: int

    def __iter__(self) -> Iterator[DeviceEvent]:
        return self.spool.events(self.device)
