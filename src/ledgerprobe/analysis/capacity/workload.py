"""The traffic that a fleet must serve, and the traffic that a run saw."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist, covariance, fmean
from typing import Any, NamedTuple, TypeVar

from ledgerprobe.analysis.capacity.run_replica import RunReplica

_Item = TypeVar("_Item")


class Request(NamedTuple):
    prompt: int
    answer: int
    cached: int = 0  # tokens of the prompt that the prefix cache holds already


@dataclass(frozen=True)
class Workload:
    """Requests arrive at random at a rate, or from `concurrency` clients that each wait for their answer."""

    prompt: int
    answer: int
    requests_per_second: float | None = None
    concurrency: int | None = None
    prefix_hit_rate: float = 0
    spread: float = 0.1  # the lengths' standard deviation over their mean
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    percentile: float = 90  # So many in a hundred requests must meet each of those targets.
    max_load: float = 0.9  # the share of a fleet's capacity that the traffic may take
    seen: Sequence[Request] = ()  # A run's own requests take the place of `spread`.
    sample: int = 400  # requests in a simulation, unless a large batch or a high percentile needs more
    seed: int = 0

    @cached_property
    def requests(self) -> list[Request]:
        """A sample whose means are the workload's."""
        if self.seen:
            ordered = sorted(self.seen)
            picked = [ordered[int(share * len(ordered))] for share in self._shares("requests")]
            prompts, answers, hits = (list(map(float, lengths)) for lengths in zip(*picked, strict=True))
        else:
            prompts, answers, hits = self._lognormal("prompts"), self._lognormal("answers"), []
        hits = _scaled(hits if any(hits) else prompts, self.prefix_hit_rate * self.prompt)
        requests = []
        for prompt, answer, hit in zip(_scaled(prompts, self.prompt), _scaled(answers, self.answer), hits, strict=True):
            length = max(round(prompt), 1)
            requests.append(Request(length, max(round(answer), 1), min(round(hit), length - 1)))
        return requests

    @cached_property
    def gaps(self) -> list[float]:
        """Between Poisson arrivals, with a mean of 1."""
        return _scaled([-math.log(share) for share in self._shares("gaps")], 1)

    @cached_property
    def in_flight(self) -> list[tuple[Request, int]]:
        """Requests as a busy engine holds them, each with its tokens since the first. Long answers stay longer."""
        weights = [request.answer for request in self.requests]
        held = random.Random(self.seed).choices(self.requests, weights, k=len(weights))
        return [(each, int(age * (each.answer - 1))) for each, age in zip(held, self._shares("ages"), strict=True)]

    @cached_property
    def context(self) -> int:
        """The mean length of a request in the batch."""
        weights = [request.answer for request in self.requests]
        lengths = [answer * (prompt + answer / 2) for prompt, answer, _ in self.requests]
        return max(round(sum(lengths) / sum(weights)), 2)

    @cached_property
    def longest(self) -> Request:
        return max(self.requests, key=lambda request: request.prompt + request.answer)

    @cached_property
    def at_percentile(self) -> Request:
        """By the tokens that it makes an engine read."""
        return percentile_of(sorted(self.requests, key=lambda each: each.prompt - each.cached), self.percentile)

    def _lognormal(self, name: str) -> list[float]:
        deviation = math.sqrt(math.log1p(self.spread**2))
        return [math.exp(deviation * NormalDist().inv_cdf(share)) for share in self._shares(name)]

    def _shares(self, name: str) -> list[float]:
        """Evenly spaced between 0 and 1, in a random order with no trend. So a small sample strays little."""
        count = max(self.sample, round(1000 / (100 - self.percentile)))
        shares, chance = [(index + 0.5) / count for index in range(count)], random.Random(f"{name} {self.seed}")
        orders = [chance.sample(shares, count) for _ in range(12)]
        return min(orders, key=lambda order: abs(covariance(order, shares)))


def percentile_of(ordered: Sequence[_Item], percentile: float) -> _Item:
    return ordered[math.ceil(len(ordered) * percentile / 100) - 1]


def _scaled(values: Sequence[float], mean: float) -> list[float]:
    factor = mean / fmean(values)
    return [value * factor for value in values]


def traffic_of(replica: RunReplica) -> dict[str, Any]:
    """That of a live run, by the names of a workload's fields. A recording is too short to give any."""
    ledger, speculation = replica.rank, replica.speculation
    admitted, span = ledger.requests_admitted, ledger.timeline.span_ns() if ledger.timeline else None
    if not (admitted and span and ledger.phases.keys() & {"prefill", "mixed"}):
        return {}
    rate = 1e9 * admitted * replica.copies / max(span[1] - span[0], 1)
    seen = []
    for own in ledger.requests.latest() if ledger.requests else ():
        if own.output_tokens and own.finished_ns is not None:
            seen.append(Request(own.prompt_tokens, own.output_tokens, own.cached_tokens or 0))
    if seen:
        prompt, answer, cached = map(fmean, zip(*seen, strict=True))
        lengths = {"prompt": round(prompt), "answer": round(answer)}
        return lengths | {"requests_per_second": rate, "prefix_hit_rate": cached / prompt, "seen": seen}
    # The steps show only the means, and only the part of a prompt that was not cached.
    tokens = decoding = 0
    for phase, sums in ledger.phases.items():
        tokens += sums.tokens or 0
        if phase in ("decode", "mixed"):  # A mixed step is taken to hold one prompt.
            decoding += (sums.requests or 0) - ((sums.steps or 0) if phase == "mixed" else 0)
    prompt = max((tokens - decoding * (1 + speculation.draft_tokens)) / admitted, 1)
    answer = 1 + round(decoding * speculation.tokens_per_step / admitted)
    return {"prompt": round(prompt), "answer": answer, "requests_per_second": rate}
