"""Exact sums over all of a rank's steps, which outlive the steps themselves."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from ledgerprobe.ledger.step import Context, Phase, SegmentRun, Step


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

    def add(self, step: Step, size: tuple[int, ...] | None = None, count: int = 1) -> None:
        """With a count, `step` stands for that many of one size, and holds the sums of their times and contexts."""
        size = (step.padded_tokens, step.requests) if size is None else size
        self._add_size([count * part for part in size])
        self.count += count
        self.tokens += count * step.tokens
        self.padded_tokens += count * step.padded_tokens
        self.requests += count * step.requests
        self.wall_ns += step.wall_ns
        self.by_tokens[step.padded_tokens] += count
        for window, tokens, pairs in step.contexts:
            self.context_tokens[window] += tokens
            self.context_pairs[window] += pairs

    def merge(self, other: "Tally") -> None:
        self._add_size(other.size)
        self.count += other.count
        self.tokens += other.tokens
        self.padded_tokens += other.padded_tokens
        self.requests += other.requests
        self.wall_ns += other.wall_ns
        self.context_tokens.update(other.context_tokens)
        self.context_pairs.update(other.context_pairs)
        self.by_tokens.update(other.by_tokens)

    def _add_size(self, size: Sequence[int]) -> None:
        self.size = tuple(map(add, self.size, size)) if self.count else tuple(size)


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
        sums = [(count, step, self.runs_of(step)) for count, step in _sum_alike(steps)]
        for count, step, runs in sums:
            self.phases[step.phase].add(step, None, count)
            self.observed_steps[step.phase] += count * step.observed
            for path, size, observation in runs:
                self.runs[step.phase, path, observation].add(step, size, count)
        if steps:
            self.latest_ns = max(self.latest_ns, steps[-1].start_ns + steps[-1].wall_ns)

    def runs_of(self, step: Step) -> list[SegmentRun]:
        return step.segment_runs()

    def roll_up(self, samples: Iterable[Step]) -> Rollup:
        tallies = [_stored(phase, None, None, tally) for phase, tally in self.phases.items()]
        tallies += [_stored(*identity, tally) for identity, tally in self.runs.items()]
        return Rollup(tuple(tallies), dict(self.observed_steps), self.latest_ns, tuple(samples))


def _sum_alike(steps: Sequence[Step]) -> Iterable[tuple[int, Step]]:
    """Steps that differ only in time and context become one that holds their sums."""
    groups: dict[object, list[Step]] = defaultdict(list)
    for step in steps:
        groups[step[2], step[3], step[4], step[5], step[7]].append(step)
    for alike in groups.values():
        _, walls, _, _, _, _, contexts, _ = zip(*alike, strict=True)
        by_window = (tuple(zip(*column, strict=True)) for column in zip(*contexts, strict=True))
        summed = tuple(Context(windows[0], sum(tokens), sum(pairs)) for windows, tokens, pairs in by_window)
        start, _, phase, tokens, padded, requests, _, runs = alike[0]
        yield len(alike), Step(start, sum(walls), phase, tokens, padded, requests, summed, runs)


def _stored(phase: Phase, key: int | None, observation: int | None, tally: Tally) -> StoredTally:
    sums = (tally.count, tally.tokens, tally.padded_tokens, tally.requests, tally.wall_ns)
    counters = (tally.context_tokens, tally.context_pairs, tally.by_tokens)
    return StoredTally(phase, key, observation, sums, tally.size, counters)
