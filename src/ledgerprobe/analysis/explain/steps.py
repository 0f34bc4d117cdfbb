"""Chooses the steps whose launches are shown. They are steps that ran, so every shape is one that the engine had."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.trace import Batch

_MOST_TRIED = 100  # kinds of step, in the search for a launch that the usual one lacks
_LATEST_OF_A_SIZE = 500


class ShownStep(NamedTuple):
    phase: Phase
    entries: Sequence[Entry]
    held: HeldStep | None = None  # None if the entries are of no one step that ran
    batch: Batch | None = None


def phases_by_use(rank: Ledger) -> list[Phase]:
    """The one with the most steps comes first."""

    def usualness(phase: Phase) -> tuple[bool, int, bool]:
        return phase != "unknown", rank.phases[phase].steps or 0, phase == "decode"

    return sorted(rank.phases, key=usualness, reverse=True)


def shown_step(rank: Ledger, held: HeldStep) -> ShownStep:
    assert rank.timeline
    batch, entries = rank.timeline.one_step(held.stored)
    return ShownStep(held.batch.phase, entries, held, batch)


def without_a_step(rank: Ledger, phase: Phase) -> ShownStep:
    """The phase's sums, or their mean where it is known how many steps they are of."""
    steps, entries = rank.phases[phase].steps or 1, []
    for entry in rank.entries:
        if entry.phase == phase:
            entries.append(entry if steps == 1 else entry._replace(figures=entry.figures.times(1 / steps)))
    return ShownStep(phase, entries)


def kinds_of_step(rank: Ledger, steps: Sequence[HeldStep]) -> Iterator[HeldStep]:
    """One step of each size and number of launches. The usual step of each size comes before any rare one."""
    assert rank.timeline
    by_size: dict[object, list[HeldStep]] = defaultdict(list)
    for step in steps:
        by_size[step.batch.requests, step.batch.tokens].append(step)
    rare: list[HeldStep] = []
    for of_size in sorted(by_size.values(), key=len, reverse=True):
        # A step that the probe observed has its own sampled work. Any other is given that of an earlier one.
        observed = [step for step in of_size if step.was_observed]
        by_launches: dict[int | None, list[HeldStep]] = defaultdict(list)
        for step in (observed or of_size)[-_LATEST_OF_A_SIZE:]:
            by_launches[rank.timeline.kernels_in(step.stored)].append(step)
        usual, *others = [own[-1] for own in sorted(by_launches.values(), key=len, reverse=True)]
        yield usual
        rare += others
    yield from rare


def first_step_with(rank: Ledger, steps: Sequence[HeldStep], is_wanted: Callable[[Entry], bool]) -> ShownStep | None:
    for _, held in zip(range(_MOST_TRIED), kinds_of_step(rank, steps), strict=False):
        step = shown_step(rank, held)
        if any(map(is_wanted, step.entries)):
            return step
    return None
