"""How unevenly work and time fall on the ranks of an engine."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from ledgerprobe.analysis.report.layout import engines, place_of
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures, group
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import PhaseSums
from ledgerprobe.store.records.step import PHASES, Phase

Across = Literal["shards", "stages", "replicas", "ranks"]
_ACROSS: tuple[Across, ...] = ("shards", "stages", "replicas", "ranks")


class _RankReading(NamedTuple):
    value: int
    basis: str


@dataclass(frozen=True)
class Skew:
    """One figure of one phase, on ranks that share a job."""

    phase: Phase
    across: Across
    figure: str
    per: Literal["step", "run"]
    basis: str
    values: dict[int, float]  # by rank

    @property
    def lowest(self) -> int:
        return min(self.values, key=self.values.__getitem__)

    @property
    def highest(self) -> int:
        return max(self.values, key=self.values.__getitem__)

    @property
    def percent(self) -> float:
        """The highest above the mean, which is what an even split would give every rank."""
        if self.values[self.highest] == self.values[self.lowest]:
            return 0.0
        return 100 * (self.values[self.highest] / (fmean(self.values.values()) or 1) - 1)


def find_skews(
    ledgers: Sequence[Ledger],
    phases: Mapping[tuple[int, Phase], PhaseSums],
    entries: Mapping[int, Sequence[Entry]],
    whole_steps: bool = True,
) -> list[Skew]:
    """`whole_steps` is false when the entries are a part of each step, which the step's own time does not describe."""
    groups = sorted(_groups(ledgers), key=lambda found: _ACROSS.index(found[0]))
    if not groups:
        return []
    distinct = {id(own): own for own in entries.values()}
    parts = {at: group(own, lambda entry: (entry.phase, "collective" in entry.terms)) for at, own in distinct.items()}
    readings = {}
    for (rank, phase), sums in phases.items():
        own = parts[id(entries[rank])]
        readings[rank, phase] = dict(_readings(sums, own.get((phase, False)), own.get((phase, True)), whole_steps))
    skews: list[Skew] = []
    for phase in PHASES:
        for across, ranks in groups:
            if across == "replicas":
                skews += _traffic(phase, ranks, phases)
            active = [rank for rank in ranks if (rank, phase) in phases]
            if len(active) > 1:
                steps = {rank: phases[rank, phase].steps for rank in active}
                skews += _compare(phase, across, {rank: readings[rank, phase] for rank in active}, steps)
    return [skew for skew in skews if any(skew.values.values())]


def _groups(ledgers: Sequence[Ledger]) -> Iterator[tuple[Across, list[int]]]:
    """The shards of each stage, the stages of each replica, and the replicas. Each goes by its first rank."""
    for engine in engines(ledgers):
        found: dict[tuple[Across, object], dict[int, int]] = defaultdict(dict)
        places = {each.rank: place for each in engine if (place := place_of(each))}
        if len(places) < len(engine):
            found["ranks", None] = {each.rank: each.rank for each in engine}
        else:
            for rank, (replica, stage, shard) in places.items():
                found["shards", (replica, stage)].setdefault(shard, rank)
                found["stages", replica].setdefault(stage, rank)
                found["replicas", None].setdefault(replica, rank)
        yield from ((across, list(members.values())) for (across, _), members in found.items() if len(members) > 1)


def _traffic(phase: Phase, ranks: list[int], phases: Mapping[tuple[int, Phase], PhaseSums]) -> Iterator[Skew]:
    """Replicas serve requests of their own. One with no step in a phase was given none."""
    for figure in ("steps", "tokens"):
        values = {rank: getattr(phases[rank, phase], figure) if (rank, phase) in phases else 0 for rank in ranks}
        if None not in values.values():
            yield Skew(phase, "replicas", figure, "run", "measured", values)


def _compare(
    phase: Phase, across: Across, readings: dict[int, dict[str, _RankReading]], steps: dict[int, int | None]
) -> Iterator[Skew]:
    """Per step where steps are known, so that a rank whose last ones were lost still compares."""
    per_step = all(steps.values())
    for figure in next(iter(readings.values())):
        if all(figure in own for own in readings.values()):
            values = {rank: own[figure].value / ((per_step and steps[rank]) or 1) for rank, own in readings.items()}
            basis = _weakest([own[figure].basis for own in readings.values()])
            yield Skew(phase, across, figure, "step" if per_step else "run", basis, values)


def _readings(
    sums: PhaseSums, work: Figures | None, collectives: Figures | None, whole_steps: bool
) -> Iterator[tuple[str, _RankReading]]:
    everything = Figures()
    for part in filter(None, (work, collectives)):
        everything.add(part)
    sources = (
        ("kernels", everything, ("kernels",)),
        ("bytes", everything, BYTE_COLUMNS),
        ("collective_bytes", collectives, BYTE_COLUMNS),
        ("flops", everything, ("flops",)),
        # Ranks in lockstep take equally long, as the quick ones wait inside collectives. These two tell them apart.
        ("work_ns", work, ("device_ns",)),
        ("collective_ns", collectives, ("device_ns",)),
    )
    for name, figures, columns in sources:
        if figures and all(column in figures.values and column not in figures.partial for column in columns):
            bases = [
                figures.basis.get(column, "measured" if column == "device_ns" else "operands") for column in columns
            ]
            yield name, _RankReading(sum(figures.values[column] for column in columns), _weakest(bases))
    if whole_steps and sums.wall_ns is not None:
        yield "wall_ns", _RankReading(sums.wall_ns, "measured")
    if whole_steps and sums.device_time_ns is not None and sums.device_time_ns != sums.wall_ns and sums.device_steps:
        whole_ns = sums.device_time_ns * (sums.steps or 0) // sums.device_steps
        yield "device_time_ns", _RankReading(whole_ns, "measured" if sums.device_steps == sums.steps else "sampled")


def _weakest(bases: list[str]) -> str:
    return next((weak for weak in ("estimated", "sampled", "config") if weak in bases), bases[0])
