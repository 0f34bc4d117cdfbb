"""Exact sums over all of a rank's steps, which outlive the steps themselves."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import chain, zip_longest
from operator import add, attrgetter
from typing import Any, NamedTuple

from ledgerprobe.store.records.step import Phase, SegmentRun, Step
from ledgerprobe.store.records.timing import StepTimes

SLOWEST_KEPT = 10  # of each phase, by each clock
_TIME_BITS = 7  # a stored step time is within 0.8% of the real one
_wall_ns, _admitted = attrgetter("wall_ns"), attrgetter("admitted")
_device, _device_ns = attrgetter("device"), attrgetter("device.ns")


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
    idle: int = 0  # of the steps, and so of the tokens and the requests
    by_shared_tokens: Counter[int] = field(default_factory=Counter)  # of the steps that know every replica's
    shared_requests: int = 0

    @staticmethod
    def of(steps: Sequence[Step], sizes: Sequence[tuple[int, ...] | None] = ()) -> "Tally":
        """`sizes` has a segment run's size in each step, where that is not its padded tokens and requests."""
        _, walls, _, tokens, padded_tokens, requests, contexts, *_, idle, shared = zip(*steps, strict=True)
        size: tuple[int, ...] = (sum(padded_tokens), sum(requests))
        if sizes.count(None) < len(sizes):
            of_each = [step[4:6] if given is None else given for step, given in zip_longest(steps, sizes)]
            size = tuple(map(sum, zip(*of_each, strict=True)))
        tally = Tally(len(steps), sum(tokens), sum(padded_tokens), sum(requests), sum(walls), size)
        tally.by_tokens.update(padded_tokens)
        tally.idle = sum(idle)
        for shared_tokens, shared_requests in filter(None, shared):
            tally.by_shared_tokens[shared_tokens] += 1
            tally.shared_requests += shared_requests
        by_window = defaultdict(list)
        for context in chain.from_iterable(contexts):
            by_window[context[0]].append(context)
        for window, own in by_window.items():  # Adding to a Counter for each step would take most of the time.
            _, tally.context_tokens[window], tally.context_pairs[window] = map(sum, zip(*own, strict=True))
        return tally

    def sizes(self) -> Hashable:
        """All but the time, which is all that the steps' launches and bytes depend on."""
        counters = (self.context_tokens, self.context_pairs, self.by_tokens, self.by_shared_tokens)
        counted = (frozenset(counter.items()) for counter in counters)
        return self.count, self.tokens, self.padded_tokens, self.requests, self.size, self.shared_requests, *counted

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
        self.idle += other.idle
        self.by_shared_tokens.update(other.by_shared_tokens)
        self.shared_requests += other.shared_requests


class StoredTally(NamedTuple):
    phase: Phase
    key: int | None  # None for whole steps
    observation: int | None
    sums: tuple[int, int, int, int, int]  # count, tokens, padded tokens, requests, wall time
    size: tuple[int, ...]
    counters: tuple[dict[int, int], dict[int, int], dict[int, int]]  # context tokens, pairs, steps by tokens
    replicas: tuple[int, dict[int, int], int] | None = None  # the last three fields of a tally, if any has a value

    def tally(self) -> Tally:
        context_tokens, pairs, by_tokens = map(Counter, self.counters)
        idle, by_shared_tokens, shared_requests = self.replicas or (0, {}, 0)
        counters = (context_tokens, pairs, by_tokens)
        return Tally(*self.sums, self.size, *counters, idle, Counter(by_shared_tokens), shared_requests)


@dataclass(frozen=True)
class Rollup:
    """All steps so far, or those of one interval."""

    tallies: tuple[StoredTally, ...]
    observed_steps: dict[Phase, int]
    latest_ns: int
    samples: tuple[Step, ...] = ()  # some of those steps, whole
    # Runs of release 0.1.0 lack the rest.
    first_ns: int | None = None  # the start of the first step
    step_ns: dict[Phase, dict[int, int]] = field(default_factory=dict)  # how many steps took each time
    slowest: tuple[Step, ...] = ()
    # Runs of format 1 lack these too.
    observed_ns: dict[Phase, int] = field(default_factory=dict)  # the time of the observed steps
    admitted: int = 0
    device_step_ns: dict[Phase, dict[int, int]] = field(default_factory=dict)  # as `step_ns`, on the device
    device_times: tuple[StepTimes, ...] = ()  # of the steps that were not observed
    observed_device_times: tuple[StepTimes, ...] = ()

    @property
    def step_count(self) -> int:
        return sum(stored.sums[0] for stored in self.tallies if stored.key is None)


@dataclass(kw_only=True)
class Totals:
    phases: dict[Phase, Tally] = field(default_factory=lambda: defaultdict(Tally))
    observed_steps: dict[Phase, int] = field(default_factory=lambda: defaultdict(int))
    observed_ns: dict[Phase, int] = field(default_factory=lambda: defaultdict(int))
    admitted: int = 0
    runs: dict[tuple[Phase, int, int | None], Tally] = field(default_factory=lambda: defaultdict(Tally))
    latest_ns: int = 0  # the end of the last step
    first_ns: int | None = None
    step_ns: dict[Phase, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    slowest: dict[Phase, list[Step]] = field(default_factory=dict)
    device_step_ns: dict[Phase, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    device_times: dict[Phase, StepTimes] = field(default_factory=dict)  # of the steps that were not observed
    observed_device_times: dict[Phase, StepTimes] = field(default_factory=dict)

    @property
    def step_count(self) -> int:
        return sum(tally.count for tally in self.phases.values())

    def add_steps(self, steps: Sequence[Step]) -> None:
        """All or none: `runs_of` may refuse one."""
        alike: dict[object, list[Step]] = defaultdict(list)
        for step in steps:
            alike[step[2:6], step.runs, step.watched].append(step)
        by_phase: dict[Phase, list[Step]] = defaultdict(list)
        observed: dict[Phase, list[Step]] = defaultdict(list)
        unobserved: dict[Phase, list[Step]] = defaultdict(list)
        by_path: dict[tuple[Phase, int, int | None], tuple[list[Step], list[Any]]] = defaultdict(lambda: ([], []))
        for group, runs in [(group, self.runs_of(group[0])) for group in alike.values()]:
            by_phase[phase := group[0].phase] += group
            is_observed = group[0].watched or any(run.observation is not None for run in runs)
            (observed if is_observed else unobserved)[phase] += group
            for path, size, observation in runs:
                members, sizes = by_path[phase, path, observation]
                members += group
                sizes += [size] * len(group)
        if steps:
            self.admitted += sum(map(_admitted, steps))
            self._extend(steps[0].start_ns, steps[-1].start_ns + steps[-1].wall_ns)
        for phase, members in observed.items():
            self.observed_steps[phase] += len(members)
            self.observed_ns[phase] += sum(map(_wall_ns, members))
        for sums, own in ((self.device_times, unobserved), (self.observed_device_times, observed)):
            _add_times(sums, [StepTimes.of(phase, members) for phase, members in own.items()])
        for phase, members in by_phase.items():
            if spans := [step.device.ns for step in members if step.device]:
                self.device_step_ns[phase].update(spans)
            self.phases[phase].merge(Tally.of(members))
            self.step_ns[phase].update(map(_wall_ns, members))
            self._keep_slowest(phase, members)
        for identity, (members, sizes) in by_path.items():
            self.runs[identity].merge(Tally.of(members, sizes))

    def add_rollup(self, rollup: Rollup) -> None:
        """Of steps that are later than those so far."""
        self._extend(rollup.first_ns, rollup.latest_ns)
        for stored in rollup.tallies:
            phase, path, observation = stored[:3]
            (self.phases[phase] if path is None else self.runs[phase, path, observation]).merge(stored.tally())
        for phase, count in rollup.observed_steps.items():
            self.observed_steps[phase] += count
        for phase, time_ns in rollup.observed_ns.items():
            self.observed_ns[phase] += time_ns
        self.admitted += rollup.admitted
        for phase, times in rollup.step_ns.items():
            self.step_ns[phase].update(times)
        for phase, times in rollup.device_step_ns.items():
            self.device_step_ns[phase].update(times)
        _add_times(self.device_times, rollup.device_times)
        _add_times(self.observed_device_times, rollup.observed_device_times)
        for step in rollup.slowest:
            self._keep_slowest(step.phase, [step])

    def runs_of(self, step: Step) -> list[SegmentRun]:
        return step.segment_runs()

    def roll_up(self, samples: Iterable[Step] = ()) -> Rollup:
        tallies = [stored_tally(phase, None, None, tally) for phase, tally in self.phases.items()]
        tallies += [stored_tally(*identity, tally) for identity, tally in self.runs.items()]
        return Rollup(
            *(tuple(tallies), dict(self.observed_steps), self.latest_ns, tuple(samples), self.first_ns),
            step_ns={phase: _coarse(times) for phase, times in self.step_ns.items()},
            slowest=tuple(chain.from_iterable(self.slowest.values())),
            observed_ns=dict(self.observed_ns),
            admitted=self.admitted,
            device_step_ns={phase: _coarse(times) for phase, times in self.device_step_ns.items()},
            device_times=tuple(self.device_times.values()),
            observed_device_times=tuple(self.observed_device_times.values()),
        )

    def _extend(self, first_ns: int | None, latest_ns: int) -> None:
        if not self.phases:
            self.first_ns = first_ns
        self.latest_ns = max(self.latest_ns, latest_ns)

    def _keep_slowest(self, phase: Phase, steps: list[Step]) -> None:
        steps = self.slowest.get(phase, []) + steps
        on_host = nlargest(SLOWEST_KEPT, steps, key=_wall_ns)
        on_device = nlargest(SLOWEST_KEPT, filter(_device, steps), key=_device_ns)
        self.slowest[phase] = on_host + [step for step in on_device if step not in on_host]


def _add_times(sums: dict[Phase, StepTimes], more: Iterable[StepTimes]) -> None:
    for times in more:
        if times.steps > 0:
            sums[times.phase] = sums.get(times.phase, StepTimes(times.phase)).plus(times)


def _coarse(times: Counter[int]) -> dict[int, int]:
    """Each time moves to the middle of its bucket."""
    buckets: dict[int, int] = defaultdict(int)
    for time_ns, count in times.items():
        width = 1 << max(time_ns.bit_length() - _TIME_BITS, 0)
        buckets[time_ns - time_ns % width + width // 2] += count
    return buckets


def stored_tally(phase: Phase, key: int | None, observation: int | None, tally: Tally) -> StoredTally:
    sums = (tally.count, tally.tokens, tally.padded_tokens, tally.requests, tally.wall_ns)
    counters = (tally.context_tokens, tally.context_pairs, tally.by_tokens)
    replicas = (tally.idle, tally.by_shared_tokens, tally.shared_requests)
    return StoredTally(phase, key, observation, sums, tally.size, counters, replicas if any(replicas) else None)
