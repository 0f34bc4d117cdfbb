"""Reads runs, whole or while they grow."""

from collections import deque
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from os import listdir
from pathlib import Path

from ledgerprobe.errors import InputError, blaming
from ledgerprobe.store.directory import STREAM_PATTERN, check_run, names_by_stream, why_unrecorded
from ledgerprobe.store.history import History
from ledgerprobe.store.lives import Lives, in_order_of_start
from ledgerprobe.store.rank_log import Line, RankLog
from ledgerprobe.store.records.model import Worker
from ledgerprobe.store.records.step import Step
from ledgerprobe.store.stream import Stream
from ledgerprobe.store.timed_log import TimedLog

__all__ = ["RankLog", "Run", "read_run"]


class Run:
    """One run, in one directory or in one for each node."""

    def __init__(
        self, directories: Iterable[Path], keeps_history: bool = False, life: int | None = None, every_life: bool = True
    ) -> None:
        """Its `ranks` are those of that `life`, or of the latest. Unless `every_life` is set, no others are read."""
        self.directories = list({directory.resolve(): directory for directory in directories}.values())
        for directory in self.directories:
            check_run(directory)
        self.lives = 1  # one more for each time that the engine started again
        self._streams: dict[Path, Stream] = {}
        self._parsed: dict[bytes, Line | None] = {}
        self._chosen_life, self._reads_every_life, self._keeps_history = life, every_life, keeps_history

    @property
    def logs(self) -> list[RankLog]:
        """Those of every rank that is read."""
        return [stream.log for stream in self._streams.values() if stream.log and self._is_read(stream.log)]

    @property
    def life(self) -> int:
        return self._chosen_life or self.lives

    @property
    def ranks(self) -> list[RankLog]:
        return sorted(filter(self._is_alive, self.logs), key=lambda log: log.rank)

    def keep_between(self, since_ns: float, until_ns: float) -> None:
        """Forget the steps outside these times, which count from the epoch."""
        for stream in self._streams.values():
            if (log := stream.log) and self._is_read(log):
                stream.log = log.between(since_ns - log.worker.started_ns, until_ns - log.worker.started_ns)

    @property
    def unreadable_files(self) -> list[Path]:
        return [stream.path for stream in self._streams.values() if stream.log is None]

    @property
    def why_no_steps(self) -> str | None:
        """What the probe said, if it met an engine and could record none of its steps."""
        if any(log.step_count for log in self.logs):
            return None
        return next(filter(None, map(why_unrecorded, self.directories)), None)

    def new_steps(self) -> Iterator[tuple[RankLog, Step]]:
        """Read what has been written since the last call. Of steps that were rolled up, only samples come."""
        self._list_files()
        streams = self._place_in_lives()
        closed_meanwhile: list[tuple[Stream, RankLog]] = []
        for stream, log in streams:
            if self._is_read(log) and not log.closed:
                yield from ((log, step) for step in stream.new_steps(log))
                if log.closed:
                    closed_meanwhile.append((stream, log))
        if closed_meanwhile:  # Their last steps may have been written while we read.
            self._list_files()
            for stream, log in closed_meanwhile:
                yield from ((log, step) for step in stream.new_steps(log))

    def read_intervals(self) -> None:
        for stream in self._streams.values():
            stream.read_intervals()

    def _is_alive(self, log: RankLog) -> bool:
        return log.life <= self.life < (log.replaced_in_life or self.life + 1)

    def _is_read(self, log: RankLog) -> bool:
        return self._reads_every_life or self._is_alive(log)

    def _list_files(self) -> None:
        for directory in self.directories:
            with blaming(directory):
                names = sorted(listdir(directory))
            others = names_by_stream(names)
            for name in names:
                if fnmatch(name, STREAM_PATTERN):
                    path = directory / name
                    if path not in self._streams:
                        self._streams[path] = Stream(path, self._parsed)
                    self._streams[path].names = others.get(name, [])

    def _place_in_lives(self) -> list[tuple[Stream, RankLog]]:
        """This is done anew each time, as an engine that seemed to have ended may have run a step since."""
        self._open_new_streams()
        logs = {path: stream.log for path, stream in self._streams.items() if stream.log}
        in_order = in_order_of_start({path: log.worker for path, log in logs.items()})
        by_serial = {log.serial: self._streams[path] for path, log in logs.items()}
        lives = Lives(lambda log: by_serial[log.serial].end())
        for path in in_order:
            lives.add(logs[path])
        self.lives = lives.latest
        return [(self._streams[path], logs[path]) for path in in_order]

    def _open_new_streams(self) -> None:
        found: dict[Path, Worker] = {}
        for path, stream in self._streams.items():
            if worker := stream.worker():
                found[path] = worker
        taken = {stream.log.serial for stream in self._streams.values() if stream.log}
        for path in in_order_of_start(found):
            worker, stream = found[path], self._streams[path]
            serial = worker.rank
            while serial in taken:
                serial += max(worker.world_size, 1)
            taken.add(serial)
            stream.log = RankLog(worker, worker.rank, stream.path.parent, serial)
            stream.log.history = History() if self._keeps_history else None
            stream.log.timed = TimedLog(path, self._keeps_history)


def read_run(directories: Iterable[Path], life: int | None = None, every_life: bool = False) -> Run:
    run = Run(directories, keeps_history=True, life=life, every_life=every_life)
    deque(run.new_steps(), maxlen=0)
    if life is not None and not 1 <= life <= run.lives:
        raise InputError(f"{run.directories[0]}: has no life {life}; its last is {run.lives}")
    run.read_intervals()
    return run
