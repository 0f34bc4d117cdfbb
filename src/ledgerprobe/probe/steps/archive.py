"""Writes each program and observation once."""

from collections import Counter
from typing import Literal

from ledgerprobe.probe.observe.assembly import Assembly
from ledgerprobe.probe.observe.call_log import CallLog
from ledgerprobe.store.records.program import Node, Observation, Program
from ledgerprobe.store.records.step import Sample
from ledgerprobe.store.records.timing import TimedRun
from ledgerprobe.store.writer import StreamWriter

MOST_BYTES = 64_000_000
# A spare observation tells nothing new of sizes, so only so many of one program are kept.
Spare = Literal["re-check", "timed pass", "timed sample"]
_MOST_SPARES: dict[Spare, int] = {"re-check": 4, "timed pass": 8, "timed sample": 32}


class Archive:
    """It remembers hashes and not the programs, which for a large model take megabytes each."""

    def __init__(self, writer: StreamWriter) -> None:
        self._writer = writer
        self._programs: dict[int, int] = {}
        self._observations: dict[int, int] = {}
        self._stored: Counter[tuple[object, Spare]] = Counter()  # by path and program
        self._latest: dict[tuple[int, int | None], int] = {}

    @property
    def is_full(self) -> bool:
        return self._writer.record_bytes >= MOST_BYTES

    def store_sample(self, sample: Sample) -> None:
        self._writer.add("sample", sample)

    def timed_run(
        self, assembly: Assembly, recording: CallLog, path: int, size: tuple[int, ...], kept: int | None
    ) -> TimedRun | None:
        """One whose observation was not `kept` refers to an earlier one with the same launches, if there is any."""
        like = self._latest.get((path, self._programs.get(hash(tuple(assembly.launches))))) if kept is None else kept
        readings = [recording.readings[call] for call in assembly.calls]
        return None if like is None else TimedRun(like, kept is not None, size, readings)

    def store(
        self,
        assembly: Assembly,
        path: int,
        size: tuple[int, ...],
        step_size: tuple[int, int],
        during_startup: bool,
        spare: Spare | None,
    ) -> int | None:
        """Returns the observation's id, if it is kept."""
        launches, extents, operands = tuple(assembly.launches), tuple(assembly.extents), tuple(assembly.operands)
        code = hash(launches)
        identity = hash((path, code, size, step_size, extents, operands, during_startup))
        if identity in self._observations:
            return self._observations[identity]
        pair = (path, self._programs.get(code))
        if spare and self.is_full:
            return None
        if spare and pair in self._latest:
            if self._stored[pair, spare] >= _MOST_SPARES[spare]:
                return None
            self._stored[pair, spare] += 1
        if code not in self._programs:
            self._programs[code] = len(self._programs)
            self._writer.add("program", Program(self._programs[code], launches))

        nodes: dict[Node, int] = {}
        launch_nodes = [
            None if own is None else tuple(nodes.setdefault(node, len(nodes)) for node in own)
            for own in map(assembly.nodes.get, range(len(launches) if assembly.nodes else 0))
        ]
        number = self._observations[identity] = self._latest[path, self._programs[code]] = len(self._observations)
        observation = Observation(
            *(number, path, self._programs[code], size, *step_size, extents, operands, during_startup),
            nodes=tuple(nodes),
            launch_nodes=tuple(launch_nodes),
        )
        self._writer.add("observation", observation)
        return number
