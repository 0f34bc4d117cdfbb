"""Chooses the observations that stand for a path's unobserved runs, and sums a launch's cost over those runs."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from operator import mul

from ledgerprobe.ledger.cost import OperandCost
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.fit import Span, sample_weights
from ledgerprobe.store.records.program import MODEL_PASSES, Observation, SegmentPath
from ledgerprobe.store.records.totals import Tally

_SPARE_SAMPLES = 6  # beyond those that fix a fit, the latest few check it


def samples_for(
    log: RankLog, path: SegmentPath, tally: Tally, sequence_of: Callable[[Observation], int]
) -> tuple[list[Observation], bool]:
    """Observations of one launch sequence to fit on, and whether the path is known always to run that sequence."""
    paths = log.paths
    alike = [
        observation
        for observation in log.fitted_observations
        if paths[observation.key].segment == path.segment and len(observation.size) == len(tally.size)
    ]
    own = [observation for observation in alike if observation.key == path.id]
    if alike:
        nearest = min({paths[o.key].padded_tokens for o in own or alike}, key=lambda size: _distance(size, path))
        alike = [o for o in alike if paths[o.key].padded_tokens == nearest]
    similar = [o for o in alike if paths[o.key].one_token == path.one_token] or alike
    # Outside the forward, paths have nothing in common, so the same path at any size is the better guess.
    same_path = [o for o in alike if paths[o.key].variant == path.variant and path.segment != "forward"]
    stand_ins = own or [o for o in similar if paths[o.key].variant == path.variant] or same_path or similar
    if not stand_ins:
        return [], False
    sequences = Counter(map(sequence_of, stand_ins))
    sequence = sequences.most_common(1)[0][0]
    if path.segment == "forward":  # engines switch kernels by size, as from their own all-reduce to NCCL's
        sequence = sequence_of(min(stand_ins, key=lambda o: abs(o.size[0] * tally.count - tally.size[0])))
    samples = [observation for observation in stand_ins if sequence_of(observation) == sequence]
    if path.segment != "sampler" and not _span_of(samples).covers(tally.size, tally.count):
        taken = {sample.id for sample in samples}
        samples += [o for o in alike if o.id not in taken and sequence_of(o) == sequence]
    return _enough_of(samples), bool(own) and len(sequences) == 1


def siblings_for(
    log: RankLog,
    path: SegmentPath,
    tally: Tally,
    samples: list[Observation],
    between_graphs: Callable[[Observation], int],
) -> list[Observation]:
    """Observations that launch the same between their graphs at other padded sizes, where `samples` are too few.

    Piecewise graphs make a path of each padded size, and what runs between them is the same code at all. The padded
    size is added to the size of each.
    """
    if path.segment not in MODEL_PASSES or not path.replays or _span_of(samples).covers(tally.size, tally.count):
        return []
    like = replace(path, id=0, padded_tokens=None)
    like_paths = {other.id for other in log.paths.values() if replace(other, id=0, padded_tokens=None) == like}
    of_paths = [o for o in log.fitted_observations if o.key in like_paths and len(o.size) == len(tally.size)]
    if len({(o.key, between_graphs(o)) for o in of_paths}) > len({o.key for o in of_paths}):
        return []  # some path does not always launch the same, so no other can be trusted to
    others = [o for o in of_paths if o.key != path.id and between_graphs(o) == between_graphs(samples[0])]
    widened = [replace(o, size=(*o.size, log.paths[o.key].padded_tokens or 0)) for o in (*samples, *others)]
    return _enough_of(widened) if others else []


def _enough_of(samples: list[Observation]) -> list[Observation]:
    span = Span()
    fixing = {sample.id: sample for sample in samples if span.add(sample.size)}
    spare = {(o.size, o.extents): o for o in samples if o.id not in fixing}
    return [*fixing.values(), *list(spare.values())[-_SPARE_SAMPLES:]]


def _distance(padded_tokens: int | None, path: SegmentPath) -> tuple[bool, int, int]:
    """Graphs stand in for the graphs nearest in size, and eager runs for eager ones."""
    size = padded_tokens or 0
    return (padded_tokens is None) != (path.padded_tokens is None), abs(size - (path.padded_tokens or 0)), size


def _span_of(samples: Sequence[Observation]) -> Span:
    span = Span()
    for sample in samples:
        span.add(sample.size)
    return span


class CostFit:
    """Whole-number weights over one denominator, as fractions are slow across thousands of launches."""

    def __init__(self, samples: Sequence[Observation], tally: Tally) -> None:
        sizes = tuple(sample.size for sample in samples)
        self._covered = _span_of(samples).covers(tally.size, tally.count)
        self._target = _weights(sizes, tally.size, tally.count)
        self._checks = [_weights(sizes, size, 1) for size in sizes]
        self._known: dict[tuple[tuple[int, ...], bool], tuple[int, bool]] = {}

    def predict(self, costs: Sequence[OperandCost], is_fixed: bool) -> tuple[OperandCost, list[bool]]:
        """The summed cost, and for each byte column whether it is exact. A graph fixes its launches' sizes."""
        *byte_columns, flops = zip(*costs, strict=True)
        (weight, activation, kv), exact = zip(*(self.sum_of(c, is_fixed) for c in byte_columns), strict=True)
        return OperandCost(weight, activation, kv, None if None in flops else self.sum_of(flops, is_fixed)[0]), list(
            exact
        )

    def sum_of(self, values: tuple[int, ...], is_fixed: bool) -> tuple[int, bool]:
        """From a number's value in each sample: its sum over the runs, and whether that is exact."""
        if (values, is_fixed) not in self._known:
            weights, denominator = self._target
            total = Fraction(sum(w * v for w, v in zip(weights, values, strict=True)), denominator)
            affine = all(
                sum(w * v for w, v in zip(check, values, strict=True)) == value * scale
                for (check, scale), value in zip(self._checks, values, strict=True)
            )
            is_exact = affine and (self._covered or is_fixed or not any(values))
            self._known[values, is_fixed] = (max(round(total), 0), is_exact)
        return self._known[values, is_fixed]


def _weights(sizes: tuple[tuple[int, ...], ...], total_size: tuple[int, ...], count: int) -> tuple[list[int], int]:
    """They are linear in the count and the sizes, so the slow part depends only on the samples."""
    by_sample, denominator = _unit_weights(sizes)
    return [sum(map(mul, own, (count, *total_size))) for own in by_sample], denominator


@lru_cache(maxsize=4096)
def _unit_weights(sizes: tuple[tuple[int, ...], ...]) -> tuple[list[list[int]], int]:
    """Each sample's weight for one step, and for one unit of each size."""
    length = 1 + len(sizes[0])
    units = [[int(at == own) for at in range(length)] for own in range(length)]
    by_unit = [sample_weights(sizes, unit[1:], unit[0]) for unit in units]
    denominator = math.lcm(*(weight.denominator for weights in by_unit for weight in weights))
    return [[int(weight * denominator) for weight in own] for own in zip(*by_unit, strict=True)], denominator
