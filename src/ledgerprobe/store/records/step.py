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


class DeviceSpan(NamedTuple):
    """A step on the device, from CUDA events."""

    ns: int  # from the device's reaching the step until it finished it
    idle_ns: int | None = None  # before it, if the engine had work waiting
    delay_ns: int | None = None  # after the host began the step, for which the device was still on earlier work


class Step(NamedTuple):
    start_ns: int
    wall_ns: int  # on the host
    phase: Phase
    tokens: int
    padded_tokens: int
    requests: int
    contexts: tuple[Context, ...]
    runs: tuple[int | SegmentRun, ...]  # the model's passes; in run format 1, every segment
    admitted: int = 0  # requests that the engine took on in this step, if its adapter counts them
    watched: int = 0  # 1 if the probe observed any of it, whether or not that was stored
    device: DeviceSpan | None = None
    idle: int = 0  # 1 if it served no request, and ran one made-up token to keep in step with other replicas
    shared: tuple[int, int] | None = None  # the tokens and requests of all the replicas that share its experts

    def segment_runs(self) -> list[SegmentRun]:
        return [SegmentRun(entry) if isinstance(entry, int) else SegmentRun(*entry) for entry in self.runs]

    @property
    def observed(self) -> bool:
        return bool(self.watched) or any(run.observation is not None for run in self.segment_runs())


class Sample(NamedTuple):
    """What one step launched outside the model's passes. A later record with the same start adds to it."""

    start_ns: int
    phase: Phase
    tokens: int
    requests: int
    stands_for: int  # the steps among which it was drawn at random, itself included; 1 if it was not drawn
    observations: tuple[int, ...]


def measure_context(window: int, new: Sequence[int], cached: Sequence[int]) -> Context:
    """Sums over requests that each add `new` tokens to `cached` ones. Those beyond the end of `new` add one."""
    rest = cached[len(new) :]
    if window == NO_WINDOW:  # these sums need no loop in Python
        tokens, pairs = sum(cached) + sum(new) + len(rest), sum(rest) + len(rest)
        return Context(window, tokens, pairs + sum(map(mul, new, cached)) + (sum(map(mul, new, new)) + sum(new)) // 2)
    tokens = pairs = sum([before + 1 if before < window else window for before in rest])
    for added, before in zip(new, cached, strict=False):
        tokens += min(before + added, window + added - 1)
        pairs += _causal_pairs(before + added, window) - _causal_pairs(before, window)
    return Context(window, tokens, pairs)


def _causal_pairs(length: int, reach: int) -> int:
    ramp = min(length, reach)
    return ramp * (ramp + 1) // 2 + (length - ramp) * reach
