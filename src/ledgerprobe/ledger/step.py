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
    """A segment that had a size of its own or was observed. Any other is stored as its bare key."""

    key: int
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
    passes: tuple[int | SegmentRun, ...]

    def full_passes(self) -> list[SegmentRun]:
        return [SegmentRun(entry) if isinstance(entry, int) else entry for entry in self.passes]

    @property
    def observed(self) -> bool:
        return any(not isinstance(entry, int) and entry.observation is not None for entry in self.passes)


class StepTemplate(NamedTuple):
    """All of a step but its times and contexts. Decode steps share theirs for as long as the batch stays."""

    phase: Phase
    tokens: int
    padded_tokens: int
    requests: int
    windows: tuple[int, ...]
    passes: tuple[int | SegmentRun, ...]

    def step(self, numbers: Sequence[int]) -> Step:
        """From its start, its wall time, and the tokens and pairs of each window."""
        contexts = tuple(map(Context, self.windows, numbers[2::2], numbers[3::2]))
        return Step(numbers[0], numbers[1], *self[:4], contexts, self.passes)


def split_step(step: Step) -> tuple[StepTemplate, tuple[int, ...]]:
    windows, numbers = [], [step.start_ns, step.wall_ns]
    for window, tokens, pairs in step.contexts:
        windows.append(window)
        numbers += (tokens, pairs)
    return StepTemplate(*step[2:6], tuple(windows), step.passes), tuple(numbers)


def measure_context(window: int, new: Sequence[int], cached: Sequence[int]) -> Context:
    """Sum over requests that each add `new` tokens to `cached` ones."""
    tokens = pairs = 0
    for added, before in zip(new, cached, strict=True):
        length = before + added
        reach = window or length
        tokens += min(length, reach + added - 1)
        pairs += _causal_pairs(length, reach) - _causal_pairs(before, reach)
    return Context(window, tokens, pairs)


def contexts_of(windows: Sequence[int], new: Sequence[int] | None, cached: Sequence[int]) -> tuple[int, ...]:
    """The tokens and pairs with no window, and then in each. `new` is None when every request adds one token."""
    if new is not None:
        added = sum(new)  # with no window, the sums of `measure_context` need no loop in Python
        pairs = sum(map(mul, new, cached)) + (sum(map(mul, new, new)) + added) // 2
        numbers: tuple[int, ...] = (added + sum(cached), pairs)
        for window in windows:
            numbers += measure_context(window, new, cached)[1:]
        return numbers
    numbers = 2 * (sum(cached) + len(cached),)
    for window in windows:
        numbers += 2 * (sum([before if before < window else window - 1 for before in cached]) + len(cached),)
    return numbers


def _causal_pairs(length: int, reach: int) -> int:
    ramp = min(length, reach)
    return ramp * (ramp + 1) // 2 + (length - ramp) * reach
