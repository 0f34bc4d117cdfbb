"""Chooses what a trace shows of a rank, so that a long run's still opens in a browser."""

from collections.abc import Iterator
from typing import NamedTuple

from ledgerprobe.analysis.timeline.steps import RankSteps
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.steps import HeldStep

# These two limits hold over all ranks.
MOST_STEPS = 100_000
MOST_LAUNCHES = 100_000
_MOST_DETAILED_STEPS = 5000  # One rank's steps are each worked out whole, however little of them --layer keeps.


class Selection(NamedTuple):
    steps: list[HeldStep]  # They are in order.
    launches: dict[int, list[Entry]]  # The steps that are shown in detail have these, by their place in `steps`.


def select_steps(own: RankSteps, fragments: list[HeldStep], layer: int | None, ranks: int) -> Selection:
    held = sorted([*own.steps, *fragments], key=lambda step: step.start_ns)
    slowest = [id(step) for step in own.slowest()]
    first_recent = len(held) - MOST_STEPS // ranks
    steps = [step for at, step in enumerate(held) if at >= first_recent or id(step) in slowest]

    launches: dict[int, list[Entry]] = {}
    room = MOST_LAUNCHES // ranks
    for at in _by_interest(own, steps, slowest):
        if at not in launches:
            entries = [entry for entry in own.entries_of(steps[at]) if layer in (None, entry.layer)]
            if launches and (len(entries) > room or len(launches) >= _MOST_DETAILED_STEPS):
                break
            launches[at], room = entries, room - len(entries)
    return Selection(steps, launches)


def _by_interest(own: RankSteps, steps: list[HeldStep], slowest: list[int]) -> Iterator[int]:
    """Yields the places of all the steps, some more than once."""
    places = {id(step): at for at, step in enumerate(steps)}
    for at in map(places.__getitem__, slowest):
        # A counter keeps its value until the next sample, so the step after an unusual one brings it back down.
        yield from range(at, min(at + 2, len(steps)))
    yield from (at for at, step in enumerate(steps) if step.start_ns in own.rank.timed_starts)
    for power in reversed(range(len(steps).bit_length())):
        yield from range(0, len(steps), 2**power)
