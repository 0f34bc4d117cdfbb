"""What windows of `--kernel-timing` come to, once each launch has been given its kernels. These add up."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.totals import Rollup, StoredTally, Totals, stored_tally

_UNCLAIMED_NAMES = 64  # in each phase
OTHER_UNCLAIMED = "other kernels"


class LaunchTime(NamedTuple):
    kernel_ns: float
    copy_ns: float = 0
    waiting_ns: float = 0  # after an early launch, which `kernel_ns` leaves out


class TimedRuns(NamedTuple):
    """The timed runs of one path that launched alike. Each figure is a sum, by the launch's place in the program."""

    tally: StoredTally  # Its observation is None unless it is the runs' own.
    observation: int  # theirs, or one of the same launches at another size
    kernel_ns: tuple[int, ...]
    copy_ns: dict[int, int]
    waiting_ns: dict[int, int]
    missed: dict[int, int]  # the runs in which the launch's time is unknown, as CUPTI lost a record

    @property
    def identity(self) -> tuple[Phase, int | None, int]:
        return self.tally.phase, self.tally.observation, self.observation

    @property
    def runs(self) -> int:
        return self.tally.sums[0]

    def time_of(self, launch: int) -> tuple[LaunchTime, int]:
        """With the number of runs that it sums."""
        time = LaunchTime(self.kernel_ns[launch], self.copy_ns.get(launch, 0), self.waiting_ns.get(launch, 0))
        return time, self.runs - self.missed.get(launch, 0)

    def plus(self, other: "TimedRuns") -> "TimedRuns":
        tally = self.tally.tally()
        tally.merge(other.tally.tally())
        sparse = (dict(Counter(own) + Counter(theirs)) for own, theirs in zip(self[3:], other[3:], strict=True))
        kernel_ns = tuple(map(add, self.kernel_ns, other.kernel_ns))
        return TimedRuns(stored_tally(*self.tally[:3], tally), self.observation, kernel_ns, *sparse)


class Unclaimed(NamedTuple):
    """Work of one name that the device ran in timed steps, and that no launch of the ledger made."""

    phase: Phase
    name: str
    kernels: int = 0
    copies: int = 0
    kernel_ns: int = 0
    copy_ns: int = 0

    def plus(self, other: "Unclaimed") -> "Unclaimed":
        return Unclaimed(self.phase, self.name, *map(add, self[2:], other[2:]))


class Sighting(NamedTuple):
    """What the device ran for one launch outside a graph."""

    kernels: tuple[str, ...]
    copies: int


class Sightings(NamedTuple):
    observation: int
    distinct: tuple[Sighting, ...]
    of_launches: tuple[int | None, ...]  # an index into those; None in a graph, or where a record was lost


@dataclass(frozen=True)
class TimedSums:
    """Of one window, or of neighbouring ones."""

    first_ns: int
    latest_ns: int
    windows: int
    last_number: int
    steps: Rollup | None = None  # of the windows that held a whole step and nothing else; the next two are of those
    runs: tuple[TimedRuns, ...] = ()
    unclaimed: tuple[Unclaimed, ...] = ()
    sightings: tuple[Sightings, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass
class TimedTotals:
    steps: Totals = field(default_factory=Totals)
    runs: dict[tuple[Phase, int | None, int], TimedRuns] = field(default_factory=dict)
    unclaimed: dict[tuple[Phase, str], Unclaimed] = field(default_factory=dict)

    @staticmethod
    def of(spans: Iterable[TimedSums]) -> "TimedTotals":
        totals = TimedTotals()
        for span in spans:
            totals.add(span)
        return totals

    def add(self, span: TimedSums) -> None:
        if span.steps:
            self.steps.add_rollup(span.steps)
        for runs in span.runs:
            before = self.runs.get(runs.identity)
            self.runs[runs.identity] = before.plus(runs) if before else runs
        for work in span.unclaimed:
            if work[:2] not in self.unclaimed and sum(at == work.phase for at, _ in self.unclaimed) >= _UNCLAIMED_NAMES:
                work = work._replace(name=OTHER_UNCLAIMED)
            self.unclaimed[work[:2]] = self.unclaimed.get(work[:2], Unclaimed(*work[:2])).plus(work)


def joined(spans: Sequence[TimedSums]) -> TimedSums:
    totals = TimedTotals.of(spans)
    return TimedSums(
        spans[0].first_ns,
        spans[-1].latest_ns,
        sum(span.windows for span in spans),
        spans[-1].last_number,
        totals.steps.roll_up() if totals.steps.phases else None,
        tuple(totals.runs.values()),
        tuple(totals.unclaimed.values()),
        tuple({each.observation: each for span in spans for each in span.sightings}.values()),
        one_of_each_topic(warning for span in spans for warning in span.warnings),
    )


def one_of_each_topic(warnings: Iterable[str]) -> tuple[str, ...]:
    return tuple({warning.partition(":")[0]: warning for warning in warnings}.values())
