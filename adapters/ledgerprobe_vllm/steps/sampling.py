"""Predicts the sampler's path from the sampling options of the requests in a batch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

# On some runners, each of these adds launches for every request that has it.
_PER_REQUEST = frozenset({"penalties", "bad_words", "thinking_budget"})


class SamplingOptions(NamedTuple):
    switches: tuple[str, ...]
    top_k: int = 0
    logprobs: int = 0


def options_of(params: Any) -> SamplingOptions:
    if params is None:  # a pooling request
        return SamplingOptions(("pooling",))
    temperature = params.temperature
    switches = {
        "greedy": temperature == 0,
        "random": temperature > 0,
        "temperature": temperature not in (0, 1),
        "seed": params.seed is not None,
        "top_p": params.top_p < 1,
        "top_p_alone": params.top_p < 1 and params.top_k <= 0,
        "min_p": params.min_p > 0,
        "min_tokens": params.min_tokens,
        "allowed_tokens": params.allowed_token_ids,
        "logit_bias": params.logit_bias,
        "logprobs": params.logprobs is not None,
        "token_logprobs": getattr(params, "logprob_token_ids", None),
        "prompt_logprobs": params.prompt_logprobs is not None,
        "grammar": params.structured_outputs is not None,
        "penalties": params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty,
        "bad_words": params.bad_words_token_ids,
        "thinking_budget": getattr(params, "thinking_token_budget", None) is not None,
    }
    return SamplingOptions(tuple(compress(switches, switches.values())), max(params.top_k, 0), params.logprobs or 0)


def variant_of(batch: Iterable[SamplingOptions]) -> str:
    """For example "penalties*2 random top_k=40"."""
    return _variant_of(tuple(batch))


@lru_cache(maxsize=1024)
def _variant_of(batch: tuple[SamplingOptions, ...], counts: tuple[int, ...] = ()) -> str:
    """`counts` has the number of requests with each of those options, which is 1 by default, or 0 if it is moot."""
    asked: Counter[str] = Counter()
    for options, count in zip(batch, counts or [1] * len(batch), strict=True):
        asked.update(dict.fromkeys(options.switches, count))
    parts = [f"{name}*{count}" if name in _PER_REQUEST and count else name for name, count in asked.items()]
    if top_k := max((options.top_k for options in batch), default=0):
        parts.append(f"top_k={top_k}")
    if logprobs := max((options.logprobs for options in batch), key=abs, default=0):
        parts.append(f"top_logprobs={logprobs}")
    return " ".join(sorted(parts))


class HeldRequests:
    """The worker's requests, grouped by their options as they are admitted and as they finish."""

    def __init__(self, launches_per_request: bool) -> None:
        self.options: dict[str, SamplingOptions] = {}
        self._launches_per_request = launches_per_request
        self._groups: dict[SamplingOptions, set[str]] = {}
        self._variant_of_all: str | None = None

    def admit(self, request: Any) -> None:
        if request.req_id in self.options:  # it was preempted, or its input is streamed
            self.finish(request.req_id)
        self.options[request.req_id] = options = options_of(request.sampling_params)
        self._groups.setdefault(options, set()).add(request.req_id)
        self._variant_of_all = None

    def finish(self, request_id: str) -> None:
        if options := self.options.pop(request_id, None):
            (group := self._groups[options]).remove(request_id)
            if not group:
                del self._groups[options]
            self._variant_of_all = None

    def sampler_variant(self, scheduled: Mapping[str, int]) -> str:
        """For the requests that a step runs, which may be only some of those held."""
        runs_all = len(scheduled) == len(self.options)
        if runs_all and self._variant_of_all is not None:
            return self._variant_of_all
        ids, groups = scheduled.keys(), self._groups
        present = tuple([options for options, group in groups.items() if runs_all or not ids.isdisjoint(group)])
        counts = (0,) * len(present)
        if self._launches_per_request:
            counts = tuple(
                [0 if _PER_REQUEST.isdisjoint(each.switches) else len(ids & groups[each]) for each in present]
            )
        variant = _variant_of(present, counts)
        self._variant_of_all = variant if runs_all else None
        return variant
