"""What timed steps saw the device run for each operator outside graphs. It replaces what we would derive."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.program import Extent, Observation, ObservedLaunch
from ledgerprobe.store.records.timed_sums import Sighting

_Shapes = tuple[Extent, ...]


class Seen(NamedTuple):
    sighting: Sighting
    is_exact: bool  # It was seen with operands of these very shapes.
    varies: bool  # It has launched more, or less, with others.


class DeviceCounts:
    """Follows its log."""

    def __init__(self, log: RankLog) -> None:
        self._log = log
        self._taken = 0
        self._by_form: dict[Hashable, dict[_Shapes, Sighting]] = defaultdict(dict)
        self._counts: dict[Hashable, set[tuple[int, int]]] = defaultdict(set)

    @property
    def version(self) -> int:
        return len(self._log.timed.sightings)

    def seen(self, observation: Observation, index: int, extents: Sequence[Extent]) -> Seen | None:
        """The launch's own sighting, or else that of the same operator at the nearest shapes."""
        if not self.version:
            return None
        self._follow()
        form = _form(self._log.programs[observation.program].launches[index], observation, index)
        if form not in self._by_form:
            return None
        by_shapes, varies, own = self._by_form[form], len(self._counts[form]) > 1, None
        if sightings := self._log.timed.sightings.get(observation.id):
            own = None if (at := sightings.of_launches[index]) is None else sightings.distinct[at]
        if own := own or by_shapes.get(tuple(extents)):
            return Seen(own, True, varies)
        return Seen(by_shapes[min(by_shapes, key=lambda shapes: _distance(shapes, extents))], False, varies)

    def _follow(self) -> None:
        if self._taken == self.version:
            return
        for sightings in list(self._log.timed.sightings.values())[self._taken :]:
            observation = self._log.observations[sightings.observation]
            program = self._log.programs[observation.program]
            for index, extents in enumerate(observation.extents_by_launch(program)):
                if (at := sightings.of_launches[index]) is not None:
                    form, sighting = _form(program.launches[index], observation, index), sightings.distinct[at]
                    self._by_form[form][extents] = sighting
                    self._counts[form].add((len(sighting.kernels), sighting.copies))
        self._taken = self.version


def _form(launch: ObservedLaunch, observation: Observation, index: int) -> Hashable:
    """A replay of a graph that was not seen has no operands, and so is known only by its place."""
    if not launch.operands:
        return observation.key, observation.program, index
    return launch.name, launch.code, *[(operand.argument, operand.dtype) for operand in launch.operands]


def _distance(one: Sequence[Extent], other: Sequence[Extent]) -> float:
    return sum(abs(math.log((a.elements + 1) / (b.elements + 1))) for a, b in zip(one, other, strict=True))
