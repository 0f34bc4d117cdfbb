"""What windows of `--kernel-timing` come to, once each launch has been given its kernels. These add up."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import NamedTuple

from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.totals import Rollup, StoredTally, Tally, Totals, stored_tally

_UNCLAIMED_NAMES = 64  # in each phase
_OTHER_UNCLAIMED = "other kernels"
_SUMMED_AT_ONCE = 1000


class LaunchTime(NamedTuple):
    kernel_ns: float
    copy_ns: float = 0
    waiting_ns: float = 0  # after an early launch, which `kernel_ns` leaves out


class TimedRuns(NamedTuple):
    """The timed runs of one path that launched alike. A column has a sum for each launch, or is empty if all are 0."""

    tally: StoredTally  # Its observation is None unless it is the runs' own.
    observation: int  # theirs, or one of the same launches at another size
    kernel_ns: tuple[int, ...]
    copy_ns: tuple[int, ...]
    waiting_ns: tuple[int, ...]
    missed: tuple[int, ...]  # the runs in which the launch's time is unknown, as CUPTI lost a record

    @property
    def identity(self) -> tuple[Phase, int | None, int]:
        return self.tally.phase, self.tally.observation, self.observation

    @property
    def runs(self) -> int:
        return self.tally.sums[0]

    def time_of(self, launch: int) -> tuple[LaunchTime, int]:
        """With the number of runs that it sums."""
        kernel_ns, copy_ns, waiting_ns, missed = (column[launch] if column else 0 for column in self[2:])
        return LaunchTime(kernel_ns, copy_ns, waiting_ns), self.runs - missed


def _sum_of_runs(alike: Sequence[TimedRuns]) -> TimedRuns:
    tally = Tally()
    for runs in alike:
        tally.merge(runs.tally.tally())
    columns = (tuple(map(sum, zip(*filter(None, rows), strict=True))) for rows in list(zip(*alike, strict=True))[2:])
    return TimedRuns(stored_tally(*alike[0].tally[:3], tally), alike[0].observation, *columns)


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


class TimedTotals:
    """Spans are added up only when a sum is asked for, as many at once cost far less than one by one."""

    def __init__(self, spans: Iterable[TimedSums] = ()) -> None:
        self._unsummed = list(spans)
        self._steps = Totals()
        self._runs: dict[Hashable, TimedRuns] = {}
        self._unclaimed: dict[tuple[Phase, str], Unclaimed] = {}

    def add(self, span: TimedSums) -> None:
        self._unsummed.append(span)
        if len(self._unsummed) >= _SUMMED_AT_ONCE:
            self._sum()

    @property
    def steps(self) -> Totals:
        return self._sum()._steps

    @property
    def runs(self) -> Collection[TimedRuns]:
        return self._sum()._runs.values()

    @property
    def unclaimed(self) -> Collection[Unclaimed]:
        return self._sum()._unclaimed.values()

    def _sum(self) -> "TimedTotals":
        spans, self._unsummed = self._unsummed, []
        rollups = [span.steps for span in spans if span.steps]
        for rollup in rollups:
            if rollup.step_count > 1:
                self._steps.add_rollup(rollup)
        self._steps.add_steps([rollup.slowest[0] for rollup in rollups if rollup.step_count == 1])
        alike = defaultdict(list)
        for span in spans:
            for runs in span.runs:
                alike[runs.identity].append(runs)
            self._add_unclaimed(span.unclaimed)
        for identity, own in alike.items():
            self._runs[identity] = _sum_of_runs([self._runs[identity], *own] if identity in self._runs else own)
        return self

    def _add_unclaimed(self, more: Iterable[Unclaimed]) -> None:
        known = self._unclaimed
        for work in more:
            if work[:2] not in known and sum(phase == work.phase for phase, _ in known) >= _UNCLAIMED_NAMES:
                work = work._replace(name=_OTHER_UNCLAIMED)
            known[work[:2]] = known.get(work[:2], Unclaimed(*work[:2])).plus(work)


def joined(spans: Sequence[TimedSums]) -> TimedSums:
    totals = TimedTotals(spans)
    return TimedSums(
        spans[0].first_ns,
        spans[-1].latest_ns,
        sum(span.windows for span in spans),
        spans[-1].last_number,
        replace(totals.steps.roll_up(), first_ns=spans[0].first_ns) if totals.steps.phases else None,
        tuple(totals.runs),
        tuple(totals.unclaimed),
        tuple({each.observation: each for span in spans for each in span.sightings}.values()),
        one_of_each_topic(warning for span in spans for warning in span.warnings),
    )


def one_of_each_topic(warnings: Iterable[str]) -> tuple[str, ...]:
    return tuple({warning.partition(":")[0]: warning for warning in warnings}.values())
