"""Finds the launches that use a layer's cache, and what they do for each token of it."""

import math
from collections.abc import Hashable, Iterator, Sequence

from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.launch import StepRates
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.store.records.model import CacheLayer
from ledgerprobe.store.records.program import Extent, ObservedLaunch
from ledgerprobe.store.records.step import NO_WINDOW

_DELTA_RULE_FLOPS = 7  # for each element of the state and each token


_Charge = tuple[str, Hashable, int]  # a field of `StepRates`, what tells it from the layer's others, and its amount


class CacheCharges:
    """A layer's attention may take several launches, which between them do its work once. The first is charged."""

    def __init__(self, model: ModelIndex, tokens: int) -> None:
        self._model = model
        self._tokens = max(tokens, 1)
        self._charged: set[tuple[str, str, Hashable]] = set()

    def rates_of(self, launch: ObservedLaunch, extents: Sequence[Extent], place: Place) -> StepRates:
        model, terms = self._model, place.terms
        is_attention = "attention" in terms and rules.is_attention(launch.name)
        # One that both writes and reads the cache may be told of neither.
        keeps_cache = {"kv_write", "attention"} <= set(terms)
        is_layers_attention = keeps_cache or (is_attention and place.layer is not None)
        cache = model.cache_of(launch) or (model.attention_of(place.layer) if is_layers_attention else None)
        if cache is None:
            per_pair = 4 * math.prod(extents[0].shape) // self._tokens if is_attention and extents else 0
            return StepRates(flops_per_pair=per_pair)

        # An operator that we cannot see into takes no cache operand, but names its module.
        is_opaque = launch.module is not None and (not launch.scope or launch.kind in ("node", "library"))
        uses_cache = keeps_cache or is_opaque or any(map(model.is_cache, launch.operands))
        if "linear_attention" in terms:
            charges = list(self._of_state(launch, extents, cache))
        else:
            charges = list(_of_attention(terms, cache, uses_cache, is_attention))
        amounts = dict.fromkeys(StepRates._fields[1:], 0)
        for field, part, amount in charges:
            if (identity := (cache.module, field, part)) not in self._charged:
                self._charged.add(identity)
                amounts[field] += amount
        return StepRates(cache.window or NO_WINDOW, **amounts) if any(amounts.values()) else StepRates()

    def _of_state(self, launch: ObservedLaunch, extents: Sequence[Extent], cache: CacheLayer) -> Iterator[_Charge]:
        """A state has a slot for each request. The convolution has one state, and the recurrence another."""
        operands = list(zip(launch.operands, extents, strict=True))
        for operand, extent in operands:
            if self._model.is_cache(operand):
                each = math.prod(extent.shape[1:]) * operand.item_bytes
                directions = ("read", "write") if operand.access == "mutate" else (operand.access,)
                yield from (("bytes_per_request", (each, direction), each) for direction in directions)
            elif self._model.is_weight(operand) and "conv" in (operand.tensor or "") and len(extent.shape) > 1:
                yield "flops_per_token", "convolution", 2 * extent.elements
            if "delta_rule" in launch.name and operand.argument in ("h0", "initial_state"):
                yield "flops_per_token", "recurrence", _DELTA_RULE_FLOPS * math.prod(extent.shape[1:])
        if not launch.scope and not any(map(self._model.is_cache, launch.operands)) and launch.module:
            yield "bytes_per_request", "unseen", 2 * cache.bytes_per_request


def _of_attention(terms: Sequence[str], cache: CacheLayer, uses_cache: bool, is_attention: bool) -> Iterator[_Charge]:
    if "attention" in terms and uses_cache:
        yield "bytes_per_context_token", None, cache.bytes_per_token
    # Latent attention takes a prompt's keys from its projections, and so does the FLOPs without the cache.
    if "attention" in terms and (uses_cache or is_attention):
        each = 2 * cache.heads * (cache.key_size + cache.value_size)
        yield "flops_per_pair", None, each if cache.is_causal else 2 * each
        if not cache.is_causal:  # Steps count causal pairs. All count twice, but those of a token with itself.
            yield "flops_per_token", None, -each
    if "kv_write" in terms and uses_cache:
        yield "bytes_per_token", None, cache.bytes_per_token
