"""The time of a step of any size that holds both answers and prompts, from the steps of each phase alone."""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.replica import Replica
from ledgerprobe.ledger.steps import Shape

_ATTENTION, _HEAD = {"attention", "linear_attention"}, {"lm_head", "sampler"}
_FEW_TOKENS = 32  # Fewer cost as much in a prompt as in answers, and their attention is nearly free.


class StepParts(NamedTuple):
    """A stage's milliseconds, by what each part grows with."""

    of_tokens: float
    of_experts: float
    of_requests: float  # attention, and in decode the head and the drafter, to which a prompt's tokens add nothing
    host: float


class MixedSteps:
    def __init__(self, replica: Replica, machine: Machine, context: int) -> None:
        """Decode steps are worked out at `context`, which should be the usual one."""
        assert machine.gpu
        self.replica, self.machine, self.gpu, self.context = replica, machine, machine.gpu, context
        self._decode = _interpolated(lambda batch: self._parts(Shape("decode", batch, context)))
        self._prefill = _interpolated(lambda tokens: self._parts(Shape("prefill", 1, tokens)))

    def stage_ms(self, batch: int, context: float, tokens: int = 0, expert_tokens: int = 0) -> float:
        """`context` is that of all the requests. Give `tokens` if there are prompts, whose attention is left out."""
        of_tokens, of_experts, of_requests, host = self._decode(batch)
        if tokens:  # Prompts and answers share their launches, so the weights are read once.
            of_tokens, of_experts, _, host = self._prefill(tokens)
            of_experts = self._prefill(expert_tokens).of_experts if expert_tokens else of_experts
        of_requests += self._per_context_token * (context - batch * self.context)
        return max(of_tokens + of_experts + of_requests, host)

    def attention_ms(self, length: int) -> float:
        """In reading a prompt from its start. A chunk takes the difference between its two ends."""
        return self._prefill(length).of_requests if length else 0

    @cached_property
    def _per_context_token(self) -> float:
        half = self._parts(Shape("decode", 16, self.context // 2))
        return (self._decode(16).of_requests - half.of_requests) / (16 * (self.context - self.context // 2))

    def _parts(self, shape: Shape) -> StepParts:
        if shape.phase == "prefill" and shape.context < _FEW_TOKENS:
            checked = 1 + self.replica.speculation.draft_tokens
            return self._decode(max(shape.context // checked, 1))._replace(of_requests=0)
        time = self.replica.step_time(shape, self.machine)
        own = _ATTENTION | _HEAD | {"draft"} if shape.phase == "decode" else _ATTENTION
        tokens = experts = requests = 0.0
        for (terms, _), ns in time.spent.items():
            if own.intersection(terms):
                requests += ns
            elif "moe" in terms:
                experts += ns
            elif not _HEAD.intersection(terms):
                tokens += ns
        scale = time.calibrated_by / 1e6
        return StepParts(scale * tokens, scale * experts, scale * requests, time.host_ns / 1e6)


def _interpolated(worked: Callable[[int], StepParts]) -> Callable[[int], StepParts]:
    """Between powers of two, on logarithmic scales. That is exact for what grows with the size or with its square."""

    @cache
    def at(size: int) -> StepParts:
        below = 1 << (size.bit_length() - 1)
        if size == below:
            return worked(size)
        way, ends = math.log2(size / below), zip(at(below), at(2 * below), strict=True)
        return StepParts(*[low and low * (high / low) ** way for low, high in ends])

    return at
