"""Divides each step's bytes and time among its requests.

Weights and activations go by tokens, and the cache by each request's context. Time goes as the bytes do.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ledgerprobe.analysis.requests.serving import Serving
from ledgerprobe.ledger.entries import knows_bytes
from ledgerprobe.ledger.figures import group
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.store.records.request import Request

_STEPS_IN_FLIGHT = 2  # An engine learns that a request has ended only when it has begun so many more steps.


class Share(NamedTuple):
    bytes: int | None = None
    bytes_share: float | None = None
    device_ns: int | None = None
    device_share: float | None = None


class Shares:
    def __init__(self, rank: Ledger, serving: Serving, requests: Sequence[Request]) -> None:
        self._serving = serving
        self._phases = rank.phases
        self._figures = group(rank.entries, lambda entry: entry.phase)
        self._all_bytes = sum(each.bytes or 0 for each in self._figures.values()) if knows_bytes(rank.entries) else 0
        self._all_device_ns = sum(sums.device_time_ns or 0 for sums in rank.phases.values())
        steps = serving.steps
        decodes = [step.batch.phase in ("decode", "mixed") for step in steps]
        self._decodes_before = [0, *accumulate(decodes)]
        self._stretches = {request.number: self._stretches_of(request) for request in requests}
        decoders = self._count_decoders()
        step_bytes = list(map(self._bytes_of, steps))
        cache_parts = [cache / (other + cache) if cache else 0.0 for other, cache in step_bytes]
        self._cache_parts = cache_parts

        # What each decoding request takes of a step, and what each token of its context does.
        by_request, by_context = [0.0] * len(steps), [0.0] * len(steps)
        for at, step in enumerate(steps):
            prompts = serving.prompts.get(at, ())
            in_batch = (step.batch.requests or 0) - len(prompts)
            if decodes[at] and in_batch > 0:
                # With several batches in flight, a running request is in only some of the steps.
                sharers = max(in_batch, decoders[at])
                tokens = step.batch.tokens or 1
                decoded = max(tokens - sum(prompt.tokens for prompt in prompts), 0)
                by_request[at] = (1 - cache_parts[at]) * decoded / tokens / sharers
                by_context[at] = cache_parts[at] / (step.batch.context_tokens or 1) * in_batch / sharers
        parts = (by_request, by_context, self._decodes_before)
        self._bytes = _Sums([other + cache for other, cache in step_bytes], *parts)
        self._time = _Sums([step.device_ns or 0 for step in steps], *parts)
        self._untimed_before = [0, *accumulate(step.device_ns is None for step in steps)]

    def of(self, request: Request) -> Share:
        """It is unknown unless the run holds each of the request's steps."""
        serving = self._serving
        if request.admitted_ns is None:
            return self._share(0, 0, is_timed=True)
        places = [serving.step_of(piece) for piece in request.pieces]
        if request.admitted_ns < serving.whole_since_ns or None in places or not serving.holds_end_of(request):
            return Share()
        size = time_ns = 0.0
        is_timed, context = True, request.cached_tokens or 0
        for at, piece in zip(places, request.pieces, strict=True):
            assert at is not None
            batch, cache_part = serving.steps[at].batch, self._cache_parts[at]
            context = min(context + piece.tokens, request.prompt_tokens)
            part = (1 - cache_part) * piece.tokens / (batch.tokens or 1)
            part += cache_part * min(context / (batch.context_tokens or 1), 1)
            size += part * self._bytes.amounts[at]
            time_ns += part * self._time.amounts[at]
            is_timed &= serving.steps[at].device_ns is not None
        stretches = self._stretches[request.number]
        decodes = sum(map(self._decodes_in, stretches))
        growth = (request.output_tokens - 1) / decodes if request.output_tokens and decodes else 1  # in each step
        length = request.prompt_tokens + growth
        for stretch in stretches:
            size += self._bytes.of_decoding(stretch, length, growth)
            time_ns += self._time.of_decoding(stretch, length, growth)
            is_timed &= self._untimed_before[stretch.start] == self._untimed_before[stretch.stop]
            length += growth * self._decodes_in(stretch)
        return self._share(size, time_ns, is_timed)

    def _share(self, size: float, time_ns: float, is_timed: bool) -> Share:
        of_bytes = (round(size), size / self._all_bytes) if self._all_bytes else (None, None)
        of_time = (round(time_ns), time_ns / self._all_device_ns) if self._all_device_ns and is_timed else (None, None)
        return Share(*of_bytes, *of_time)

    def _decodes_in(self, stretch: range) -> int:
        return self._decodes_before[stretch.stop] - self._decodes_before[stretch.start]

    def _stretches_of(self, request: Request) -> list[range]:
        """A request is in no more steps than it has tokens, though others began before its end was known."""
        stretches = self._serving.decoding_steps(request)
        if stretches and request.output_tokens and not request.aborted:
            needed = request.output_tokens - len(stretches)
            excess, last = sum(map(self._decodes_in, stretches)) - needed, stretches[-1]
            if 0 < excess <= _STEPS_IN_FLIGHT:
                stop = bisect_left(self._decodes_before, self._decodes_before[last.stop] - excess)
                stretches[-1] = range(last.start, max(stop, last.start))
        return stretches

    def _count_decoders(self) -> list[int]:
        changes = [0] * (len(self._serving.steps) + 1)
        for stretches in self._stretches.values():
            for stretch in stretches:
                changes[stretch.start] += 1
                changes[stretch.stop] -= 1
        return list(accumulate(changes))

    def _bytes_of(self, step: HeldStep) -> tuple[float, float]:
        """Those outside the cache, and the cache's. They are the step's part of its phase's, so that they add up."""
        batch = step.batch
        figures, sums = self._figures.get(batch.phase), self._phases[batch.phase]
        if figures is None or not self._all_bytes:
            return 0, 0
        weights = (figures.get("weight_bytes") or 0) / (sums.steps or 1)
        activations = (figures.get("activation_bytes") or 0) * (batch.padded_tokens or 0) / (sums.padded_tokens or 1)
        cache = (figures.get("kv_bytes") or 0) * (batch.context_tokens or 0) / (sums.context_tokens or 1)
        return weights + activations, cache


class _Sums:
    """Running sums over the steps, by which a request's share takes no longer for its having many steps."""

    def __init__(
        self, amounts: Sequence[float], by_request: list[float], by_context: list[float], decodes_before: list[int]
    ) -> None:
        self.amounts = amounts
        self._decodes_before = decodes_before
        self._by_request, self._by_context, self._by_growth = [0.0], [0.0], [0.0]
        for at, amount in enumerate(amounts):
            self._by_request.append(self._by_request[-1] + amount * by_request[at])
            self._by_context.append(self._by_context[-1] + amount * by_context[at])
            self._by_growth.append(self._by_growth[-1] + amount * by_context[at] * decodes_before[at])

    def of_decoding(self, stretch: range, length: float, growth: float) -> float:
        """For a request that is `length` tokens long in the first of these steps, and `growth` more in each next."""
        first, stop = stretch.start, stretch.stop
        length_at_zero = length - growth * self._decodes_before[first]
        return (
            (self._by_request[stop] - self._by_request[first])
            + (self._by_context[stop] - self._by_context[first]) * length_at_zero
            + (self._by_growth[stop] - self._by_growth[first]) * growth
        )
