"""Compares the device's time for decode steps of one batch size, with its noise."""

import math
import statistics
from typing import Literal, NamedTuple

from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import HeldStep

FEWEST_STEPS = 5
_CONTEXT_RATIO = 1.25
_SAME_BATCH_WITHIN = 0.05
_CONTEXT_SLACK = 64  # tokens a request; below this, context hardly moves a step's time


class Timing(NamedTuple):
    median_ns: int
    noise_ns: int | None  # half the interquartile range; unknown from too few steps
    steps: int


class TimeChange(NamedTuple):
    batch: int
    before: Timing
    after: Timing
    basis: Literal["measured", "sampled"] = "measured"

    @property
    def percent(self) -> float:
        return 100 * (self.after.median_ns / self.before.median_ns - 1)

    @property
    def noise_percent(self) -> float | None:
        if self.before.noise_ns is None or self.after.noise_ns is None:
            return None
        # Not divided by the root of the count: a machine drifts, so its steps are not independent samples.
        return 100 * math.hypot(self.before.noise_ns, self.after.noise_ns) / self.before.median_ns


def compare_step_time(before: Ledger, after: Ledger, batch: int | None = None) -> TimeChange | None:
    """At the batch size with the most steps at contexts that both runs reached. Observed steps are left out."""
    if not (before.timeline and after.timeline):
        return None
    old, new, changes = before.timeline.recent_decodes(), after.timeline.recent_decodes(), []
    for size in sorted(old.keys() & new.keys()):
        sides = [[step for step in side if step.device_ns is not None] for side in (old[size], new[size])]
        if batch in (None, size) and all(sides):
            low = max(min(map(_context, side)) for side in sides) / _CONTEXT_RATIO - _CONTEXT_SLACK
            high = min(max(map(_context, side)) for side in sides) * _CONTEXT_RATIO + _CONTEXT_SLACK
            times = [[step.device_ns or 0 for step in side if low <= _context(step) <= high] for side in sides]
            if min(map(len, times)) >= FEWEST_STEPS:
                changes.append(TimeChange(size, timing_of(times[0]), timing_of(times[1])))
    if changes:
        return max(changes, key=lambda change: min(change.before.steps, change.after.steps))
    return _compare_means(before, after, batch) if "host" in (before.timeline.clock, after.timeline.clock) else None


def _compare_means(before: Ledger, after: Ledger, batch: int | None) -> TimeChange | None:
    """Earlier releases kept only the mean of a sample of all decode steps, so the two mean steps must be alike."""
    timings, batches, contexts = [], [], []
    for ledger in (before, after):
        sums, details = ledger.phases.get("decode"), ledger.details.get("decode")
        times = details and details.device_times
        if not (sums and sums.steps and sums.requests and times and times.steps >= FEWEST_STEPS):
            return None
        timings.append(Timing(max(round(times.device_ns / times.steps), 1), None, times.steps))
        batches.append(sums.requests / sums.steps)
        contexts.append((sums.context_tokens or 0) / sums.requests)
    is_alike = all(math.isclose(each, batch or batches[0], rel_tol=_SAME_BATCH_WITHIN) for each in batches)
    if not is_alike or max(contexts) > min(contexts) * _CONTEXT_RATIO + _CONTEXT_SLACK:
        return None
    return TimeChange(round(batches[0]), timings[0], timings[1], "sampled")


def _context(step: HeldStep) -> float:
    return (step.batch.context_tokens or 0) / (step.batch.requests or 1)


def timing_of(times: list[int]) -> Timing:
    if len(times) < FEWEST_STEPS:
        return Timing(max(round(statistics.median(times)), 1), None, len(times))
    lower, median, upper = statistics.quantiles(times, n=4)
    return Timing(max(round(median), 1), round((upper - lower) / 2), len(times))
