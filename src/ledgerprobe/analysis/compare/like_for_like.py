"""Puts two ledgers through the same step, so that traffic does not read as a difference."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from ledgerprobe.analysis.compare.step_time import TimeChange, timing_of
from ledgerprobe.analysis.explain.steps import kinds_of_step, shown_step
from ledgerprobe.analysis.report.rows import model_order
from ledgerprobe.ledger.entries import forget
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import PhaseSteps, Shape, StepSize
from ledgerprobe.store.records.program import SEGMENT_TITLES, Segment
from ledgerprobe.store.records.step import Phase

_SEGMENTS: tuple[Segment, ...] = ("input_prep", "forward", "head", "sampler")
_SIZES_TRIED = _PATHS_TRIED = 8
_SAME_CONTEXT = 0.01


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
    time: TimeChange | None = None  # of the whole step, on the device
    segments: set[Segment] = field(default_factory=set)  # those that were compared
    estimated: set[Segment] = field(default_factory=set)  # those of them that a side has from other sizes
    # A recording's entries are its mean step's, by layer and term. These are the launches of one of its steps.
    recorded: dict[int, list[Entry]] = field(default_factory=dict)

    @property
    def launches(self) -> tuple[list[Entry], list[Entry]]:
        return self.recorded.get(0, self.before), self.recorded.get(1, self.after)


def same_step(ledgers: Sequence[Ledger], phase: Phase, batch: int | None, context: int | None) -> SameStep | None:
    """At a size that a recording has, else at the given one, else at the one that both sides know best."""
    sides = [ledger.steps_by_size[phase] for ledger in ledgers if phase in ledger.steps_by_size]
    if len(sides) < len(ledgers):
        return None
    if any(side.sizes == "unknown" for side in sides):
        return None if phase != "decode" or any(each.timeline for each in ledgers) else _as_listed(ledgers[0], sides)
    if any(side.sizes == "recorded" for side in sides):
        return _at_recorded_size(ledgers, sides, phase, batch)
    guides = [pair for pair in zip(ledgers, sides, strict=True) if pair[0].timeline] or [(ledgers[0], sides[0])]
    known_to = Counter(size.tokens for _, side in guides for size in side.usual_sizes())
    tokens = sorted(known_to, key=lambda count: (-known_to[count], count))
    if phase == "decode":
        context = context or _usual_context([ledger for ledger, _ in guides])
        sizes = [StepSize(count, count, context) for count in ([batch] if batch else tokens)]
    else:
        sizes = [StepSize(1, count, count) for count in ([context] if context else tokens)]
    return min((_at(ledgers, sides, phase, size) for size in sizes[:_SIZES_TRIED]), key=lambda step: len(step.caveats))


def _usual_context(ledgers: Sequence[Ledger]) -> int:
    every = [ledger.phases for ledger in ledgers]
    sums = [phases.get("decode") or next(iter(phases.values())) for phases in every]
    return max(sum(each.context_tokens or 0 for each in sums) // sum(each.requests or 1 for each in sums), 1)


def _as_listed(first: Ledger, sides: Sequence[PhaseSteps]) -> SameStep:
    """Lists of layers with no model behind them have one size each."""
    own = StepSize(next(iter(sides[0].usual_sizes())).requests, 0, None)
    before, after = (side.segment_at(own, "forward", "")[0] for side in sides)
    shape = Shape(next(iter(first.phases)), own.requests, 0)
    return SameStep(shape, before, after, _row_times(sides, own), segments={"forward", "head"})


def _at_recorded_size(
    ledgers: Sequence[Ledger], sides: Sequence[PhaseSteps], phase: Phase, batch: int | None
) -> SameStep | None:
    """The size with the most steps. A side that was not recorded is predicted at it, with requests of one length."""
    recorded = [
        {size[:2]: (steps, size.context) for size, steps in side.usual_sizes().items()}
        for side in sides
        if side.sizes == "recorded"
    ]
    shared = [
        (requests, tokens)
        for requests, tokens in sorted(recorded[0].keys() & recorded[-1].keys())
        if (phase != "decode" or batch in (None, requests)) and (len(recorded) > 1 or tokens % requests == 0)
    ]
    if not shared:
        return None
    requests, tokens = max(shared, key=lambda size: min(side[size][0] for side in recorded))
    contexts = [side[requests, tokens][1] or 0 for side in recorded]
    size = StepSize(requests, tokens, tokens // requests if phase == "prefill" else contexts[0])
    step = _at(ledgers, sides, phase, size)
    if len(recorded) == 2:
        step.recorded = {side: _usual_launches(ledger, phase, size) for side, ledger in enumerate(ledgers)}
    if not all(contexts) or max(contexts) > min(contexts) * (1 + _SAME_CONTEXT):
        step.caveats.append(f"attention's KV bytes and FLOPs in {phase}: the contexts differ or are unknown")
        for entry in chain(step.before, step.after, *step.recorded.values()):
            forget(entry.figures, *("kv_bytes", "flops") if "attention" in entry.terms else ())
    return step


def _usual_launches(ledger: Ledger, phase: Phase, size: StepSize) -> list[Entry]:
    held = ledger.timeline.held_steps() if ledger.timeline else []
    steps = [
        step for step in held if step.batch.phase == phase and (step.batch.requests, step.batch.tokens) == size[:2]
    ]
    usual = next(kinds_of_step(ledger, steps), None)
    entries = shown_step(ledger, usual).entries if usual else []
    return [entry for entry in entries if entry.segment in ("forward", "head")]


def _at(ledgers: Sequence[Ledger], sides: Sequence[PhaseSteps], phase: Phase, size: StepSize) -> SameStep:
    step = SameStep(Shape(phase, size.requests, size.context or 0))
    if reasons := sorted(filter(None, (side.leaves_out for side in sides))):
        step.caveats.append(f"input preparation and the sampler, {reasons[0]}")
    for segment in ("forward", "head") if reasons else _SEGMENTS:
        _add_segment(step, sides, size, segment)
    count_alike = ledgers[0].launch_unit == ledgers[1].launch_unit
    if not count_alike and all(ledger.timeline for ledger in ledgers):
        for entry in (*step.before, *step.after):
            entry.figures.values.pop("kernels", None)
    elif count_alike:
        step.times = _row_times(sides, size)
        before, after = (side.step_times(size.requests) for side in sides)
        step.time = TimeChange(size.requests, timing_of(before), timing_of(after)) if step.times and before else None
    return step


def _add_segment(step: SameStep, sides: Sequence[PhaseSteps], size: StepSize, segment: Segment) -> None:
    used, where = [side.paths(segment) for side in sides], f"{SEGMENT_TITLES[segment]} in {step.shape.phase}"
    if segment == "head" or (segment == "forward" and all(used)):  # a side with no head has it in its forward pass
        paths = [[path for path, _ in own.most_common(1)] for own in used]
    else:
        shared = [path for path, _ in (used[0] & used[1]).most_common()]
        choices = [shared] if segment == "sampler" and shared else _by_part(shared)
        paths = 2 * [[_best_known(choice, sides, size, segment) for choice in choices]]
        if any(used) and not shared:
            step.caveats.append(f"{where}: the runs never took the same path through it")
        elif segment != "sampler" and (unshared := sorted(_parts([*used[0], *used[1]]) - _parts(shared))):
            step.caveats.append(f"parts of {where} that the runs took in no common way: {', '.join(unshared)}")
    runs = [[side.segment_at(size, segment, path) for path in own] for side, own in zip(sides, paths, strict=True)]
    if not all(is_exact for own in runs for _, is_exact in own):
        if segment == "forward":
            step.caveats.append(f"{where}, exactly: it is estimated from other sizes")
            step.estimated.add(segment)
        elif all(runs):
            step.caveats.append(f"{where}: the runs' observations cover no common size")
            return
    if any(runs) or segment == "head":
        step.segments.add(segment)
    for entries, own in zip((step.before, step.after), runs, strict=True):
        entries += (entry for run, _ in own for entry in run)


def _parts(paths: list[str]) -> set[str]:
    return {path.partition(" ")[0] for path in paths}


def _by_part(paths: list[str]) -> list[list[str]]:
    """Input preparation has several parts. Paths whose names begin alike are other ways through one part."""
    parts: dict[str, list[str]] = {}
    for path in paths:
        parts.setdefault(path.partition(" ")[0], []).append(path)
    return list(parts.values())


def _best_known(paths: list[str], sides: Sequence[PhaseSteps], size: StepSize, segment: Segment) -> str:
    """Of these paths, which come commonest first, the first that both sides know at this size."""
    for path in paths[:_PATHS_TRIED]:
        if all(side.segment_at(size, segment, path)[1] for side in sides):
            return path
    return paths[0]


def _row_times(sides: Sequence[PhaseSteps], size: StepSize) -> list[RowTime]:
    old, new = (side.row_times(size) for side in sides)
    rows = sorted(old.keys() & new.keys(), key=lambda row: (model_order(*row[:2]), row[2]))
    return [RowTime(*row, TimeChange(size.requests, timing_of(old[row]), timing_of(new[row]))) for row in rows]
