"""Puts two ranks' programs through the same step, so that traffic does not read as a difference."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ledgerprobe.analysis.compare.step_time import TimeChange
from ledgerprobe.attribution.live.ledger import RankLedger
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.program import Segment, SegmentPath
from ledgerprobe.ledger.step import NO_WINDOW, Phase, Step, measure_context
from ledgerprobe.ledger.totals import Tally

_SEGMENTS: dict[Segment, str] = {
    "input_prep": "input preparation",
    "forward": "the forward pass",
    "head": "the head",
    "sampler": "the sampler",
}
_SHAPES_TRIED = 8


class Shape(NamedTuple):
    """A step of `batch` equal requests that each end `context` tokens long."""

    phase: Phase
    batch: int
    context: int


class RowTime(NamedTuple):
    layer: int | None
    terms: tuple[str, ...]
    all_layers: bool  # the sum of these terms over the whole step
    change: TimeChange


@dataclass
class SameStep:
    shape: Shape
    before: list[Entry] = field(default_factory=list)
    after: list[Entry] = field(default_factory=list)
    times: list[RowTime] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def same_step(
    before: RankLedger, after: RankLedger, phase: Phase, batch: int | None, context: int | None
) -> SameStep | None:
    """At the given size, or else at the size that both runs' observations cover best."""
    tallies = [ledger.log.phases.get(phase) for ledger in (before, after)]
    if None in tallies:
        return None
    seen = [tally for tally in tallies if tally]
    each = [_step_tokens(ledger, phase) for ledger in (before, after)]
    sizes = sorted(each[0] | each[1], key=lambda size: (size not in each[0] & each[1], size))
    if phase == "decode":
        usual = sum(tally.context_tokens[NO_WINDOW] for tally in seen) // sum(tally.requests for tally in seen)
        shapes = [Shape(phase, size, context or max(usual, 1)) for size in ([batch] if batch else sizes)]
    else:
        shapes = [Shape(phase, 1, size) for size in ([context] if context else sizes)]
    return min((_at(before, after, shape) for shape in shapes[:_SHAPES_TRIED]), key=lambda step: len(step.caveats))


def _step_tokens(ledger: RankLedger, phase: Phase) -> set[int]:
    """Steps are tallied by their padded tokens, but a graph's observations know the real ones."""
    log, tokens = ledger.log, set[int]()
    for (in_phase, key, observation), tally in log.passes.items():
        if in_phase == phase and log.keys[key].segment == "forward":
            if not log.keys[key].replays:
                tokens |= tally.by_tokens.keys()
            elif observation is not None:
                tokens.add(log.observations[observation].size[0])
    return tokens or set(log.phases[phase].by_tokens)


def _at(before: RankLedger, after: RankLedger, shape: Shape) -> SameStep:
    result = SameStep(shape)
    for segment, title in _SEGMENTS.items():
        used = [_variants(ledger, shape.phase, segment) for ledger in (before, after)]
        if not any(used):
            continue
        shared = [variant for variant, _ in (used[0] & used[1]).most_common()]
        if segment == "head" and not all(map(_has_head, (before, after))):  # it is in that side's forward
            result.before += _usual(before, shape, segment)
            result.after += _usual(after, shape, segment)
            continue
        if segment in ("forward", "head") and all(used):
            pairs = [(used[0].most_common(1)[0][0], used[1].most_common(1)[0][0])]
        else:
            pairs = [(variant, variant) for variant in (shared[:1] if segment == "sampler" else _one_each(shared))]
        if not pairs:
            result.caveats.append(f"{title} in {shape.phase}: the runs never took the same path through it")
            continue
        sides = [
            [entry for pair in pairs for entry in _predict(ledger, shape, segment, pair[side])]
            for side, ledger in enumerate((before, after))
        ]
        if not all(
            _is_exact(ledger, *_passes_at(ledger, shape, segment, pair[side]))
            for side, ledger in enumerate((before, after))
            for pair in pairs
        ):
            if segment != "forward":
                result.caveats.append(f"{title} in {shape.phase}: the runs' observations cover no common size")
                continue
            result.caveats.append(f"{title} in {shape.phase}, exactly: it is estimated from other sizes")
        result.before += sides[0]
        result.after += sides[1]
    return result


def _one_each(variants: list[str]) -> list[str]:
    """Input preparation has several parts. Paths whose names begin alike are other ways through one part."""
    return list({variant.partition(" ")[0]: variant for variant in reversed(variants)}.values())[::-1]


def forward_and_head(ledger: RankLedger, shape: Shape) -> list[Entry]:
    """By the paths that the run took most."""
    return _usual(ledger, shape, "forward") + _usual(ledger, shape, "head")


def _usual(ledger: RankLedger, shape: Shape, segment: Segment) -> list[Entry]:
    most = _variants(ledger, shape.phase, segment).most_common(1)
    return [entry for variant, _ in most for entry in _predict(ledger, shape, segment, variant)]


def _has_head(ledger: RankLedger) -> bool:
    return any(key.segment == "head" for key in ledger.log.keys.values())


def _variants(ledger: RankLedger, phase: Phase, segment: Segment) -> Counter[str]:
    """How often each path ran. Those with sizes of their own, such as admitting a request, are traffic."""
    counts: Counter[str] = Counter()
    for (in_phase, key_id, _), tally in ledger.log.passes.items():
        key = ledger.log.keys[key_id]
        has_step_size = len(tally.size) == 2 and tally.size[1] == tally.requests
        if (in_phase, key.segment) == (phase, segment) and (has_step_size or segment == "forward"):
            counts[key.variant] += tally.count
    return counts


def _predict(ledger: RankLedger, shape: Shape, segment: Segment, variant: str) -> list[Entry]:
    key, tally = _passes_at(ledger, shape, segment, variant)
    seen = None if ledger.fit_covers(key, tally) or segment != "forward" else ledger.observation_at(key, tally)
    return list(ledger.entries_of(shape.phase, key, tally, seen))


def _is_exact(ledger: RankLedger, key: SegmentPath, tally: Tally) -> bool:
    return ledger.fit_covers(key, tally) or (key.segment == "forward" and ledger.observation_at(key, tally) is not None)


def _passes_at(ledger: RankLedger, shape: Shape, segment: Segment, variant: str) -> tuple[SegmentPath, Tally]:
    log, (phase, batch, context) = ledger.log, shape
    added = 1 if phase == "decode" else context
    tokens = added * batch
    windows = {NO_WINDOW} | {cache.window for cache in log.model.caches if cache.window}
    contexts = tuple(measure_context(window, [added] * batch, [context - added] * batch) for window in windows)

    wanted = (segment, variant, tokens == 1, batch == 1)
    matching = (
        key for key in log.keys.values() if (key.segment, key.variant, key.one_token, key.one_request) == wanted
    )
    key = next(matching, SegmentPath(-1, *wanted))
    # A graph serves every batch up to its own size, and the engine takes the smallest that fits.
    graphed = [k for k in log.keys.values() if k.padded_tokens and (k.segment, k.variant) == (segment, variant)]
    if fitting := [k for k in graphed if (k.padded_tokens or 0) >= tokens]:
        key = min(fitting, key=lambda k: (k.padded_tokens, (k.one_token, k.one_request) != wanted[2:]))
    elif graphed:
        key = SegmentPath(-1, *wanted, padded_tokens=tokens)
    # A plain PyTorch model's forward is also fitted on its cached tokens.
    lengths = (len(o.size) for o in log.observations.values() if log.keys[o.key].segment == segment == "forward")
    tally = Tally()
    size = (tokens, batch, (context - added) * batch)[: next(lengths, 2)]
    tally.add(Step(0, 0, phase, tokens, key.padded_tokens or tokens, batch, contexts, ()), size)
    return key, tally


def forward_caveats(ledger: RankLedger, shape: Shape) -> list[str]:
    usual = _variants(ledger, shape.phase, "forward").most_common(1)
    is_exact = all(_is_exact(ledger, *_passes_at(ledger, shape, "forward", variant)) for variant, _ in usual)
    return [] if is_exact else [f"the forward pass in {shape.phase}, exactly: it is estimated from other sizes"]
