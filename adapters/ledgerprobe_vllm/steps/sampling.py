"""Predicts the sampler's path from the sampling options of the requests in a batch."""

from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple


class SamplingOptions(NamedTuple):
    switches: frozenset[str]  # each adds launches once for the batch
    per_request: frozenset[str]  # each adds launches for every request that has it
    top_k: int
    logprobs: int


def options_of(params: Any) -> SamplingOptions:
    if params is None:  # a pooling request
        return SamplingOptions(frozenset({"pooling"}), frozenset(), 0, 0)
    penalised = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    switches = {
        "random": params.temperature > 0,
        "temperature": params.temperature not in (0, 1),
        "top_p": params.top_p < 1,
        "min_p": params.min_p > 0,
        "bias": params.logit_bias or params.allowed_token_ids or params.min_tokens,
        "min_tokens": params.min_tokens,
        "allowed_tokens": params.allowed_token_ids,
        "logit_bias": params.logit_bias,
        "logprobs": params.logprobs is not None,
        "token_logprobs": getattr(params, "logprob_token_ids", None),
        "prompt_logprobs": params.prompt_logprobs is not None,
        "grammar": params.structured_outputs is not None,
    }
    per_request = {
        "penalties": penalised,
        "bad_words": params.bad_words_token_ids,
        "thinking_budget": getattr(params, "thinking_token_budget", None) is not None,
    }
    return SamplingOptions(
        frozenset(compress(switches, switches.values())),
        frozenset(compress(per_request, per_request.values())),
        max(params.top_k, 0),
        params.logprobs or 0,
    )


def variant_of(batch: list[SamplingOptions]) -> str:
    """For example "penalties*2 random top_k=40"."""
    parts, per_request = _parts_of(frozenset(batch))
    if per_request:
        parts = sorted([*parts, *(f"{name}*{sum(name in each.per_request for each in batch)}" for name in per_request)])
    return " ".join(parts) or "greedy"


@lru_cache(maxsize=256)
def _parts_of(distinct: frozenset[SamplingOptions]) -> tuple[list[str], set[str]]:
    """Those that do not depend on how many requests ask, and the names of those that do."""
    parts = {switch for options in distinct for switch in options.switches}
    if top_k := max(options.top_k for options in distinct):
        parts.add(f"top_k={top_k}")
    if logprobs := max((options.logprobs for options in distinct), key=abs):
        parts.add(f"top_logprobs={logprobs}")
    return sorted(parts), {name for options in distinct for name in options.per_request}
