"""Recognises the ranges with which engines mark their steps."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ledgerprobe.engines import StepMarkPattern, installed_profiles
from ledgerprobe.sources.plan.layer_names import NVTX_PREFIX
from ledgerprobe.sources.trace.placing.kernel_sequence import MODEL_RANGE
from ledgerprobe.sources.trace.timeline.events import Range
from ledgerprobe.store.records.step import PHASES, Phase, phase_of
from ledgerprobe.store.records.trace import Batch

TENSORRT_STEP = f"{NVTX_PREFIX}ExecutionContext::enqueue"
_N = r"(\d{1,15})"
_SUMS = r"{n}\(sq{n}sk{n}sqsq{n}sqsk{n}\)"  # several engines write these
_OURS = "ledgerprobe step "


class StepMark(NamedTuple):
    start_ns: int
    batch: Batch
    engine: str | None
    verifies: bool = False  # a drafter's tokens
    unknown: str | None = None  # its name, if that shows only that a step begins


def _from_sums(*numbers: int) -> Batch:
    """For each of the two phases: requests, and the sums of q, k, q*q and q*k."""
    requests, tokens, context, squares, products = map(sum, zip(numbers[:5], numbers[5:], strict=True))
    return Batch(phase_of(numbers[0], numbers[5]), tokens, None, requests, context, products - (squares - tokens) // 2)


def _ours(phase: Phase) -> Callable[..., Batch]:
    return lambda tokens, requests, context, pairs: Batch(phase, tokens, None, requests, context, pairs)


@cache
def _kinds() -> list[tuple[re.Pattern[str], StepMarkPattern, str | None]]:
    """With each one's engine. The most telling come first: of a step's several marks, the first kind is used."""
    sizes = "tokens={n} requests={n} context={n} pairs={n}"
    kinds: list[tuple[StepMarkPattern, str | None]] = [
        *((StepMarkPattern(f"{_OURS}{phase} {sizes}", _ours(phase)), None) for phase in PHASES),
        (StepMarkPattern(rf"execute_\d+_context_{_SUMS}_generation_{_SUMS}", _from_sums), None),
        *((kind, profile.name) for profile in installed_profiles() for kind in profile.step_marks),
        (StepMarkPattern(re.escape(TENSORRT_STEP), Batch), "tensorrt"),
    ]
    return [(re.compile(kind.pattern.replace("{n}", _N)), kind, engine) for kind, engine in kinds]


@cache
def _any_mark() -> re.Pattern[str]:
    """Engines add kinds of step, and change what a mark says."""
    return re.compile("|".join([_OURS, *filter(None, (profile.any_step_mark for profile in installed_profiles()))]))


def step_marks(annotations: Sequence[Range]) -> list[StepMark]:
    """Marks of several kinds that overlap are one step's. Two of one kind never are, whatever their lengths say."""
    marks: list[StepMark] = []
    kinds: set[int] = set()
    end_ns = 0
    for annotation in sorted(annotations, key=lambda annotation: annotation.start_ns):
        if (found := _read(annotation.name, annotation.start_ns)) is None:
            continue
        kind, mark = found
        if marks and annotation.start_ns < end_ns and kind not in kinds:
            kept, best = marks[-1], mark if kind < min(kinds) else marks[-1]
            marks[-1] = best._replace(start_ns=kept.start_ns, engine=kept.engine or mark.engine)
            kinds.add(kind)
            end_ns = min(end_ns, annotation.start_ns + annotation.duration_ns)
        else:
            marks.append(mark)
            kinds, end_ns = {kind}, annotation.start_ns + annotation.duration_ns
    return _from_their_first_work(marks, annotations)


def _from_their_first_work(marks: list[StepMark], annotations: Sequence[Range]) -> list[StepMark]:
    """An engine may mark only the model's pass, inside a range that begins with the step's input preparation."""
    names = {name for profile in installed_profiles() for name in profile.whole_step_ranges}
    starts, widened = [mark.start_ns for mark in marks], list(marks)
    for whole in annotations:
        if whole.name in names:
            first = bisect_left(starts, whole.start_ns)
            if first < len(starts) and starts[first] < whole.start_ns + whole.duration_ns:
                widened[first] = marks[first]._replace(start_ns=whole.start_ns)
    return widened


def model_ranges(annotations: Iterable[Range]) -> list[Range]:
    """The marks of the engines that mark only the model's pass. They get one name, whatever the step's size."""
    patterns = [each.any_step_mark for each in installed_profiles() if each.whole_step_ranges and each.any_step_mark]
    marked = (each for each in annotations if any(re.match(pattern, each.name) for pattern in patterns))
    return [each._replace(name=MODEL_RANGE) for each in marked]


def _read(name: str, start_ns: int) -> tuple[int, StepMark] | None:
    for number, (pattern, kind, engine) in enumerate(_kinds()):
        if match := pattern.match(name):
            batch = kind.read(*map(int, match.groups()))
            return number, StepMark(start_ns, batch, engine, kind.verifies_drafts)
    if _any_mark().match(name):
        return len(_kinds()), StepMark(start_ns, Batch(), None, unknown=name)
    return None


def count_steps(ranges: Iterable[tuple[str, int]]) -> int:
    """From each range's name, with any domain before it, and its instances. A step has at most one mark of a kind."""
    by_kind: Counter[int] = Counter()
    for name, instances in ranges:
        names = (name, name.partition(":")[2])
        if found := next(filter(None, (_read(each, 0) for each in names)), None):
            by_kind[found[0]] += instances
    return max(by_kind.values(), default=0)


def capture_size(annotations: list[Range], at_ns: int) -> int | None:
    """The batch size in the `capture_32_FULL` that last began before this time."""
    sizes = sorted((a.start_ns, int(match[1])) for a in annotations if (match := re.match(rf"capture_{_N}_", a.name)))
    index = bisect_right(sizes, at_ns, key=lambda pair: pair[0])
    return sizes[index - 1][1] if index else None
