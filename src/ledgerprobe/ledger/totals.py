"""Exact sums over all of a rank's steps, which outlive the steps themselves."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from operator import add
from typing import Any, NamedTuple

from ledgerprobe.ledger.step import Phase, SegmentRun, Step


@dataclass
class Tally:
    """Sums over steps, or over the segment runs of one path."""

    count: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    requests: int = 0
    wall_ns: int = 0
    size: tuple[int, ...] = ()
    context_tokens: Counter[int] = field(default_factory=Counter)  # by window
    context_pairs: Counter[int] = field(default_factory=Counter)
    by_tokens: Counter[int] = field(default_factory=Counter)  # expert traffic is not linear in tokens

    @staticmethod
    def of(steps: Sequence[Step], sizes: Iterable[tuple[int, ...] | None] = ()) -> "Tally":
        """`sizes` has a segment run's size in each step, where that is not its padded tokens and requests."""
        _, walls, _, tokens, padded_tokens, requests, contexts, _ = zip(*steps, strict=True)
        own = (step[4:6] if size is None else size for step, size in zip_longest(steps, sizes))
        size = tuple(map(sum, zip(*own, strict=True)))
        tally = Tally(len(steps), sum(tokens), sum(padded_tokens), sum(requests), sum(walls), size)
        tally.by_tokens.update(padded_tokens)
        for window, read, pairs in chain.from_iterable(contexts):
            tally.context_tokens[window] += read
            tally.context_pairs[window] += pairs
        return tally

    def merge(self, other: "Tally") -> None:
        self.size = tuple(map(add, self.size, other.size)) if self.count else other.size
        self.count += other.count
        self.tokens += other.tokens
        self.padded_tokens += other.padded_tokens
        self.requests += other.requests
        self.wall_ns += other.wall_ns
        self.context_tokens.update(other.context_tokens)
        self.context_pairs.update(other.context_pairs)
        self.by_tokens.update(other.by_tokens)


class StoredTally(NamedTuple):
    phase: Phase
    key: int | None  # None for whole steps
    observation: int | None
    sums: tuple[int, int, int, int, int]  # count, tokens, padded tokens, requests, wall time
    size: tuple[int, ...]
    counters: tuple[dict[int, int], dict[int, int], dict[int, int]]  # context tokens, pairs, steps by tokens

    def tally(self) -> Tally:
        context_tokens, pairs, by_tokens = map(Counter, self.counters)
        return Tally(*self.sums, self.size, context_tokens, pairs, by_tokens)


@dataclass(frozen=True)
class Rollup:
    """All steps so far."""

    tallies: tuple[StoredTally, ...]
    observed_steps: dict[Phase, int]
    latest_ns: int
    samples: tuple[Step, ...] = ()  # some of those steps, whole


@dataclass(kw_only=True)
class Totals:
    phases: dict[Phase, Tally] = field(default_factory=lambda: defaultdict(Tally))
    observed_steps: dict[Phase, int] = field(default_factory=lambda: defaultdict(int))
    runs: dict[tuple[Phase, int, int | None], Tally] = field(default_factory=lambda: defaultdict(Tally))
    latest_ns: int = 0  # the end of the last step

    def add_steps(self, steps: Sequence[Step]) -> None:
        """All or none: `runs_of` may refuse one."""
        alike: dict[object, list[Step]] = defaultdict(list)
        for step in steps:
            alike[step[2:6], step.runs].append(step)
        by_phase: dict[Phase, list[Step]] = defaultdict(list)
        by_path: dict[tuple[Phase, int, int | None], tuple[list[Step], list[Any]]] = defaultdict(lambda: ([], []))
        for group, runs in [(group, self.runs_of(group[0])) for group in alike.values()]:
            by_phase[phase := group[0].phase] += group
            self.observed_steps[phase] += len(group) * any(run.observation is not None for run in runs)
            for path, size, observation in runs:
                members, sizes = by_path[phase, path, observation]
                members += group
                sizes += [size] * len(group)
        for phase, members in by_phase.items():
            self.phases[phase].merge(Tally.of(members))
        for identity, (members, sizes) in by_path.items():
            self.runs[identity].merge(Tally.of(members, sizes))
        if steps:
            self.latest_ns = max(self.latest_ns, steps[-1].start_ns + steps[-1].wall_ns)

    def runs_of(self, step: Step) -> list[SegmentRun]:
        return step.segment_runs()

    def roll_up(self, samples: Iterable[Step]) -> Rollup:
        tallies = [_stored(phase, None, None, tally) for phase, tally in self.phases.items()]
        tallies += [_stored(*identity, tally) for identity, tally in self.runs.items()]
        return Rollup(tuple(tallies), dict(self.observed_steps), self.latest_ns, tuple(samples))


def _stored(phase: Phase, key: int | None, observation: int | None, tally: Tally) -> StoredTally:
    sums = (tally.count, tally.tokens, tally.padded_tokens, tally.requests, tally.wall_ns)
    counters = (tally.context_tokens, tally.context_pairs, tally.by_tokens)
    return StoredTally(phase, key, observation, sums, tally.size, counters)
