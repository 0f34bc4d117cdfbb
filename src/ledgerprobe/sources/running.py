"""A rank's ledger by term and by layer, kept up to date while its run grows."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ledgerprobe.ledger.checks import doubted
from ledgerprobe.ledger.figures import Doubt, Figures, summed
from ledgerprobe.ledger.ledger import RankFacts
from ledgerprobe.ledger.steps import PhaseSums
from ledgerprobe.sources.ledgers import source_of
from ledgerprobe.sources.running_counters import RunningCounters
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import Phase

_IDLE_PARTS_REVISED = 8  # in one update; the rest wait their turn
_Layers = tuple[int | None, ...]


@dataclass
class Sums:
    by_terms: dict[tuple[Phase, tuple[str, ...]], Figures] = field(default_factory=lambda: defaultdict(Figures))
    # Layers repeat, so figures that hold for each of several layers are kept once.
    _in_each_of: dict[tuple[Phase, _Layers], Figures] = field(default_factory=lambda: defaultdict(Figures))

    def add_launches(self, phase: Phase, terms: tuple[str, ...], layers: _Layers, each: Figures) -> None:
        self.by_terms[phase, terms].add(each.times(len(layers)) if len(layers) > 1 else each)
        self._in_each_of[phase, layers].add(each)

    def add(self, other: "Sums") -> None:
        for terms, figures in other.by_terms.items():
            self.by_terms[terms].add(figures)
        for layers, figures in other._in_each_of.items():
            self._in_each_of[layers].add(figures)

    def swap(self, old: "Sums", new: "Sums") -> bool:
        """Put one part in another's place. That fails unless they differ only in their values."""
        if old._form() != new._form():
            return False
        for (whole, figures), (before, _) in zip(self._beside(new), old._beside(new), strict=True):
            for column, value in figures.values.items():
                whole.values[column] += value - before.values[column]
                if whole.basis.get(column) == "estimated":
                    change = figures.exact_part(column) - before.exact_part(column)
                    whole.exact_parts[column] = whole.exact_part(column) + change
        return True

    def accrue_estimated_time(self, earlier: "Sums", new_share: float, exact: bool) -> None:
        """A timed step revises the estimate for all the past. Only new steps take it up, or rates would leap."""
        for before, figures in earlier._beside(self):
            if figures.basis.get("device_ns") == "estimated" and ("device_ns" in before.values or not exact):
                for column in figures.values.keys() & {"device_ns", "copy_ns", "waiting_ns"}:
                    figures.values[column] = before.values.get(column, 0) + round(figures.values[column] * new_share)

    def accrue_sampled(self, earlier: "Sums", new_share: float) -> None:
        """So does each new sample, for all the steps that were not observed."""
        for before, figures in earlier._beside(self):
            for column in figures.deviations.keys() & before.values.keys():
                figures.values[column] = before.values[column] + round(figures.values[column] * new_share)

    def with_doubt(self, phase: Phase, doubt: Doubt) -> "Sums":
        sums = Sums(self.by_terms.copy(), self._in_each_of.copy())
        tables: list[dict[Any, Figures]] = [sums.by_terms, sums._in_each_of]
        for table in tables:
            table |= {row: doubted(figures, doubt) for row, figures in table.items() if row[0] == phase}
        return sums

    def _beside(self, other: "Sums") -> Iterator[tuple[Figures, Figures]]:
        """Each of the other's figures, after ours for the same launches."""
        yield from ((self.by_terms.get(key) or Figures(), theirs) for key, theirs in other.by_terms.items())
        yield from ((self._in_each_of.get(key) or Figures(), theirs) for key, theirs in other._in_each_of.items())

    def _form(self) -> object:
        rows = (*self.by_terms.items(), *self._in_each_of.items())
        return [(key, figures.values.keys(), figures.basis, figures.partial, figures.doubts) for key, figures in rows]

    def by_layer(self, together: int = 1) -> dict[tuple[Phase, int | None], Figures]:
        """`together` neighbouring layers are summed under the first one's number."""
        parts = list(self._in_each_of.values())
        made_of: dict[tuple[Phase, int | None], list[int]] = defaultdict(list)
        for at, (phase, layers) in enumerate(self._in_each_of):
            for layer in layers:
                made_of[phase, layer and layer - layer % together].append(at)
        sums = {members: summed(parts[at] for at in members) for members in set(map(tuple, made_of.values()))}
        return {row: sums[tuple(members)] for row, members in made_of.items()}

    def by_phase(self) -> dict[Phase, Figures]:
        sums: dict[Phase, Figures] = defaultdict(Figures)
        for (phase, _), figures in self.by_terms.items():
            sums[phase].add(figures)
        return sums

    @property
    def is_sampled(self) -> bool:
        return any(figures.deviations for figures in self.by_terms.values())

    @property
    def layers(self) -> int:
        return max((layer + 1 for _, layers in self._in_each_of for layer in layers if layer is not None), default=0)


class _Part(NamedTuple):
    steps: int
    evidence: object  # what had been observed and timed when it was worked out
    sums: Sums


class RunningLedger:
    """An update works out only the parts that ran since the last one, so its cost does not grow with the run."""

    def __init__(self, log: RankLog) -> None:
        self.log = log
        self.counters = RunningCounters(log)
        self._source, self._known = source_of(log), self._what_is_known()
        self._facts: RankFacts | None = None
        self._whole = Sums()
        self._parts: dict[Hashable, _Part] = {}

    @property
    def rank(self) -> RankFacts:
        """Its fingerprint is that of the programs seen so far."""
        self._follow()
        self._facts = self._facts or self._source.facts()
        return self._facts

    @property
    def phases(self) -> dict[Phase, PhaseSums]:
        self._follow()
        return self._source.phases()

    @property
    def is_closed(self) -> bool:
        return self.log.closed

    @property
    def has_ended(self) -> bool:
        """It has closed its run, or another start has taken its place."""
        return self.log.has_ended

    @property
    def warnings(self) -> list[str]:
        """Those that the probe wrote."""
        return self.log.warnings

    def update(self, exact: bool = False) -> Sums:
        """The result holds until the next update.

        A later observation can revise parts that no longer run. Only `exact` revisits them all at once.
        """
        self._follow()
        parts, current = self._parts, self._source.parts()
        is_in_step = parts.keys() <= current.keys()
        for gone in parts.keys() - current.keys():
            del parts[gone]
        revisions = 0
        for identity, (count, evidence) in current.items():
            before = parts.get(identity)
            if before and before.steps == count and not (exact and before.sums.is_sampled):
                if before.evidence == evidence or (revisions >= _IDLE_PARTS_REVISED and not exact):
                    continue
                revisions += 1
            sums = Sums()
            for launch in self._source.launches_in(identity):
                sums.add_launches(*launch)
            parts[identity] = _Part(count, evidence, sums)
            if before:
                new_share = max(1 - before.steps / count, 0)
                sums.accrue_estimated_time(before.sums, new_share, exact)
                if not exact:
                    sums.accrue_sampled(before.sums, new_share)
                is_in_step = is_in_step and self._whole.swap(before.sums, sums)
            else:
                self._whole.add(sums)
        if not is_in_step:
            self._whole = Sums()
            for part in parts.values():
                self._whole.add(part.sums)
        whole, by_phase = self._whole, self._whole.by_phase()
        for phase, phase_sums in self._source.phases().items():
            if doubt := self._source.doubt_of(phase_sums, by_phase[phase]):
                whole = whole.with_doubt(phase, doubt)
        return whole

    def checked_in(self, sums: PhaseSums) -> list[str]:
        return self._source.checked_in(sums)

    def _follow(self) -> None:
        if self._known != self._what_is_known():
            self._source, self._known, self._facts = source_of(self.log, self._source), self._what_is_known(), None

    def _what_is_known(self) -> object:
        log = self.log
        records = (len(log.programs), len(log.traced_steps), id(log.model), id(log.startup), log.plan is None)
        return *records, log.closed, log.rank, log.life
