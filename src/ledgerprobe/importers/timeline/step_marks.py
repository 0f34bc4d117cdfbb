"""Recognises the ranges with which engines mark their steps."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ledgerprobe.attribution.tensorrt.layer_names import NVTX_PREFIX
from ledgerprobe.importers.timeline.events import Range
from ledgerprobe.ledger.step import Phase, phase_of
from ledgerprobe.ledger.trace import Batch

TENSORRT_STEP = f"{NVTX_PREFIX}ExecutionContext::enqueue"
_N = r"(\d{1,15})"
_SUMS = rf"{_N}\(sq{_N}sk{_N}sqsq{_N}sqsk{_N}\)"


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


def _from_counts(prefilling: int, prompt_tokens: int | None, decoding: int, decoded: int | None = None) -> Batch:
    known = prompt_tokens is not None or not prefilling
    tokens = (prompt_tokens or 0) + (decoding if decoded is None else decoded) if known else None
    return Batch(phase_of(prefilling, decoding), tokens, None, prefilling + decoding)


def _with_squares(prefilling: int, tokens: int, products: int, decoding: int, decoded: int) -> Batch:
    batch = _from_counts(prefilling, tokens, decoding, decoded)
    is_fresh_prompt = (prefilling, decoding, products) == (1, 0, tokens * tokens)
    return batch._replace(context_tokens=tokens, context_pairs=(products + tokens) // 2) if is_fresh_prompt else batch


def _ours(phase: Phase) -> Callable[..., Batch]:
    return lambda tokens, requests, context, pairs: Batch(phase, tokens, None, requests, context, pairs)


_OURS = rf"tokens={_N} requests={_N} context={_N} pairs={_N}"
_PHASES: tuple[Phase, ...] = ("prefill", "mixed", "decode", "unknown")
# The most telling first: where one step has several marks, the first kind found is used.
_KINDS: list[tuple[str, Callable[..., Batch], str | None]] = [
    *((rf"ledgerprobe step {phase} {_OURS}", _ours(phase), None) for phase in _PHASES),
    (rf"execute_\d+_context_{_SUMS}_generation_{_SUMS}", _from_sums, None),
    (rf"execute_context_{_N}\({_N}_{_N}\)_generation_{_N}\({_N}\)", _with_squares, "vllm"),
    (rf"execute_context_{_N}\({_N}\)_generation_{_N}\({_N}\)", _from_counts, "vllm"),
    (rf"execute_new_{_N}_cached_{_N}", lambda new, cached: _from_counts(new, None, cached), "vllm"),
    (rf"step\[DECODE bs={_N}", lambda requests: _from_counts(0, 0, requests), "sglang"),
    (rf"step\[EXTEND bs={_N} toks={_N}", lambda requests, tokens: _from_counts(requests, tokens, 0), "sglang"),
    (rf"step\[MIXED bs={_N} toks={_N}", lambda requests, tokens: Batch("mixed", tokens, None, requests), "sglang"),
    (rf"step\[MIXED bs={_N}", lambda requests: Batch("mixed", requests=requests), "sglang"),
    (rf"step\[EXTEND bs={_N}", lambda requests: _from_counts(requests, None, 0), "sglang"),
    (rf"step\[(?:TARGET_VERIFY|DRAFT_EXTEND\w*) bs={_N}", lambda requests: Batch(requests=requests), "sglang"),
    (rf"\[Executor\] _forward_step \d+: {_N} ctx reqs, {_N} ctx tokens, {_N} gen", _from_counts, "trtllm"),
    (
        rf"\[Executor\] _forward_step \d+: {_N} ctx reqs, {_N} gen",
        lambda prefilling, decoding: _from_counts(prefilling, None, decoding),
        "trtllm",
    ),
    (re.escape(TENSORRT_STEP), Batch, "tensorrt"),
]
_PATTERNS = [(re.compile(pattern), read, engine) for pattern, read, engine in _KINDS]
# Engines add kinds of step, and change what a mark says.
_ANY_MARK = re.compile(r"step\[|execute_\D*\d|\[Executor\] _forward_step|ledgerprobe step ")


def step_marks(annotations: Iterable[Range]) -> list[StepMark]:
    """Marks of several kinds that overlap are one step's. Two of one kind never are, whatever their lengths say."""
    marks: list[StepMark] = []
    kinds: set[int] = set()
    end_ns = 0
    for annotation in sorted(annotations, key=lambda annotation: annotation.start_ns):
        if (found := _read(annotation)) is None:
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
    return marks


def _read(annotation: Range) -> tuple[int, StepMark] | None:
    for kind, (pattern, read, engine) in enumerate(_PATTERNS):
        if match := pattern.match(annotation.name):
            batch = read(*map(int, match.groups()))
            return kind, StepMark(annotation.start_ns, batch, engine, verifies="TARGET_VERIFY" in match[0])
    if _ANY_MARK.match(annotation.name):
        return len(_PATTERNS), StepMark(annotation.start_ns, Batch(), None, unknown=annotation.name)
    return None


def capture_size(annotations: list[Range], at_ns: int) -> int | None:
    """The batch size in the `capture_32_FULL` that last began before this time."""
    sizes = sorted((a.start_ns, int(match[1])) for a in annotations if (match := re.match(rf"capture_{_N}_", a.name)))
    index = bisect_right(sizes, at_ns, key=lambda pair: pair[0])
    return sizes[index - 1][1] if index else None
