"""The small record that every step leaves."""

from collections.abc import Sequence
from operator import mul
from typing import Literal, NamedTuple

Phase = Literal["prefill", "decode", "mixed", "unknown"]
PHASES: tuple[Phase, ...] = ("prefill", "mixed", "decode", "unknown")
NO_WINDOW = 0


def phase_of(prefilling: int, decoding: int) -> Phase:
    return "mixed" if prefilling and decoding else "prefill" if prefilling else "decode" if decoding else "unknown"


class Context(NamedTuple):
    """How much of the cache a step's attention covers, summed over requests."""

    window: int
    tokens: int  # cached tokens that are read, the new ones included
    pairs: int  # query-key pairs under the causal mask


class SegmentRun(NamedTuple):
    """A segment that had a size of its own or was observed. Any other is stored as its path's number alone."""

    path: int
    size: tuple[int, ...] | None = None
    observation: int | None = None


class Step(NamedTuple):
    start_ns: int
    wall_ns: int
    phase: Phase
    tokens: int
    padded_tokens: int
    requests: int
    contexts: tuple[Context, ...]
    runs: tuple[int | SegmentRun, ...]

    def segment_runs(self) -> list[SegmentRun]:
        return [SegmentRun(entry) if isinstance(entry, int) else entry for entry in self.runs]

    @property
    def observed(self) -> bool:
        return any(not isinstance(entry, int) and entry.observation is not None for entry in self.runs)


# The probe hands a step to the writer in two plain parts, as those are quick to make and to add up.
# Its template is the phase, the attention windows and the segment runs, which steps share while the batch stays.
NotedRun = int | tuple[int, tuple[int, ...] | None, int | None]  # a path's number, or a `SegmentRun`'s fields
StepTemplate = tuple[Phase, tuple[int, ...], Sequence[NotedRun]]
# Its numbers are the start, wall time, tokens, padded tokens and requests, then the tokens and pairs of each window.
StepNumbers = tuple[int, ...]


def join_step(template: StepTemplate, numbers: StepNumbers) -> Step:
    (phase, windows, runs), (start_ns, wall_ns, tokens, padded_tokens, requests) = template, numbers[:5]
    contexts = tuple(map(Context, windows, numbers[5::2], numbers[6::2]))
    stored = tuple(run if isinstance(run, int) else SegmentRun(*run) for run in runs)
    return Step(start_ns, wall_ns, phase, tokens, padded_tokens, requests, contexts, stored)


def split_step(step: Step) -> tuple[StepTemplate, StepNumbers]:
    windows = tuple(window for window, _, _ in step.contexts)
    contexts = (number for context in step.contexts for number in context[1:])
    return (step.phase, windows, step.runs), (*step[:2], *step[3:6], *contexts)


def measure_context(window: int, new: Sequence[int], cached: Sequence[int]) -> Context:
    """Sum over requests that each add `new` tokens to `cached` ones."""
    tokens = pairs = 0
    for added, before in zip(new, cached, strict=True):
        length = before + added
        reach = window or length
        tokens += min(length, reach + added - 1)
        pairs += _causal_pairs(length, reach) - _causal_pairs(before, reach)
    return Context(window, tokens, pairs)


def contexts_of(windows: Sequence[int], new: Sequence[int], cached: Sequence[int]) -> tuple[int, ...]:
    """The tokens and pairs of `measure_context` for each window. Requests beyond the end of `new` add one token."""
    given = len(new)
    numbers: tuple[int, ...] = ()
    for window in windows:
        if window == NO_WINDOW:  # these sums need no loop in Python
            tokens = pairs = sum(cached[given:]) + len(cached) - given
            if given:
                tokens += sum(new) + sum(cached[:given])
                pairs += sum(map(mul, new, cached)) + (sum(map(mul, new, new)) + sum(new)) // 2
        else:
            _, tokens, pairs = measure_context(window, new, cached[:given])
            of_the_rest = sum([before + 1 if before < window else window for before in cached[given:]])
            tokens, pairs = tokens + of_the_rest, pairs + of_the_rest
        numbers += (tokens, pairs)
    return numbers


def _causal_pairs(length: int, reach: int) -> int:
    ramp = min(length, reach)
    return ramp * (ramp + 1) // 2 + (length - ramp) * reach
