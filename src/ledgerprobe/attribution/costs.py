"""A program with its launches placed, and what each costs in one observation."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ledgerprobe.attribution import flops, rules
from ledgerprobe.attribution.flow import Flow
from ledgerprobe.attribution.model_index import ModelIndex
from ledgerprobe.attribution.placement import Place, place_forward, place_outside_forward
from ledgerprobe.attribution.traffic import is_index, operand_bytes
from ledgerprobe.ledger.model import NamedTensor
from ledgerprobe.ledger.program import Extent, Launch, Observation, Program, Segment
from ledgerprobe.ledger.step import NO_WINDOW


class Cost(NamedTuple):
    """The part of a launch's cost that follows from its operands' sizes."""

    weight_bytes: int
    activation_bytes: int
    kv_bytes: int
    flops: int | None


class Experts(NamedTuple):
    total: int
    per_token: int
    bytes_each: int


class Rates(NamedTuple):
    """The part that follows from the step: its context, its tokens and the experts that they choose."""

    window: int = NO_WINDOW
    bytes_per_context_token: int = 0
    bytes_per_token: int = 0
    bytes_per_request: int = 0
    flops_per_pair: int = 0
    experts: Experts | None = None

    @property
    def covers_cache(self) -> bool:
        return bool(self.bytes_per_context_token or self.bytes_per_token or self.bytes_per_request)


class PlacedProgram:
    def __init__(self, program: Program, segment: Segment, example: Observation, model: ModelIndex) -> None:
        self.program = program
        self.segment = segment
        self.launches = program.launches
        self._model = model
        self._example = example
        self._extents = list(example.extents_by_launch(program))
        self._costs: dict[object, list[Cost]] = {}
        self.flow = Flow(self.launches, model)
        if segment == "forward":
            self.places = place_forward(self.launches, self._extents, self.flow, model)
        else:
            self.places = [place_outside_forward(launch, segment) for launch in self.launches]

    def costs(self, observation: Observation) -> list[Cost]:
        sizes = (observation.extents, observation.operands, observation.tokens, observation.requests)
        if sizes not in self._costs:
            by_launch = enumerate(observation.extents_by_launch(self.program))
            self._costs[sizes] = [self._cost(index, extents, observation) for index, extents in by_launch]
        return self._costs[sizes]

    @cached_property
    def positions(self) -> list[int]:
        """Each launch's place among those of its layer."""
        seen: Counter[int | None] = Counter()
        positions = []
        for place in self.places:
            positions.append(seen[place.layer])
            seen[place.layer] += 1
        return positions

    @cached_property
    def rates(self) -> list[Rates]:
        # Attention may take several launches, which between them cover the context once.
        charged: set[tuple[object, ...]] = set()
        result = []
        for index, (launch, place) in enumerate(zip(self.launches, self.places, strict=True)):
            if self.segment == "draft":  # it is all `other`, but its attention and experts read only a part too
                named = rules.operator_terms(launch.name) or frozenset().union(*map(rules.operator_terms, launch.scope))
                rates = self._rates(launch, self._extents[index], Place(None, tuple(named)))._replace(flops_per_pair=0)
            else:
                rates = self._rates(launch, self._extents[index], place)
            identity = (self._model.cache_of(launch) or place.layer, rates)
            result.append(Rates() if rates.covers_cache and identity in charged else rates)
            charged.add(identity)
        return result

    def _rates(self, launch: Launch, extents: Sequence[Extent], place: Place) -> Rates:
        model, terms = self._model, place.terms
        uses = [operand.access for operand in launch.operands if model.is_cache(operand)]
        # An operator that we cannot see into takes no cache operand, but names its module.
        opaque = launch.module is not None and (not launch.scope or launch.kind in ("node", "library"))
        cache = model.cache_of(launch) if uses or opaque else None
        # One that both writes and reads the cache may be told of neither.
        if keeps_cache := {"kv_write", "attention"} <= set(terms):
            cache = cache or model.attention_of(place.layer)
        if cache:
            if "attention" in terms:
                per_pair = 2 * cache.heads * (cache.key_size + cache.value_size)
                written = cache.bytes_per_token * keeps_cache
                return Rates(cache.window or NO_WINDOW, cache.bytes_per_token, written, flops_per_pair=per_pair)
            if "kv_write" in terms:
                return Rates(bytes_per_token=cache.bytes_per_token)
            if "linear_attention" in terms:
                return Rates(bytes_per_request=2 * cache.bytes_per_request)
        if "attention" in terms and launch.operands and "attention" in rules.operator_terms(launch.name):
            return Rates(flops_per_pair=4 * math.prod(extents[0].shape) // max(self._example.tokens, 1))
        return Rates(experts=self._experts(launch, extents) if "moe" in terms else None)

    def _experts(self, launch: Launch, extents: Sequence[Extent]) -> Experts | None:
        operands = list(zip(launch.operands, extents, strict=True))
        stacks = [(o, e) for o, e in operands if self._model.is_weight(o) and len(e.shape) > 1 and e.elements]
        choices = [e.shape[1] for o, e in operands if is_index(o) and len(e.shape) == 2]
        if not (choices and any(len(extent.shape) > 2 for _, extent in stacks)):
            return None
        count = stacks[0][1].shape[0]
        return Experts(count, min(choices[0], count), sum(o.item_bytes * e.elements for o, e in stacks) // count)

    def _cost(self, index: int, extents: Sequence[Extent], observation: Observation) -> Cost:
        launch, model = self.launches[index], self._model
        weight = activation = kv = 0
        for operand, size in zip(launch.operands, operand_bytes(launch, extents, observation), strict=True):
            if model.is_cache(operand):
                kv += size
            elif model.is_weight(operand):
                weight += size
            else:
                activation += size
        if experts := self.rates[index].experts:
            weight -= experts.total * experts.bytes_each
        if self.segment in ("forward", "draft") and model.cache_of(launch):
            kv = 0  # the operand is the whole cache; `rates` has the part that a step uses
        return Cost(weight, activation, kv, self._flops(index, extents, observation.tokens))

    def _flops(self, index: int, extents: Sequence[Extent], tokens: int) -> int | None:
        launch, (layer, terms), model = self.launches[index], self.places[index], self._model
        if self.segment not in ("forward", "head") or self.flow.constant[index]:
            return 0
        if launch.kind != "compiled" and "gemm" in rules.operator_terms(launch.name):
            return 0 if terms in (("rope",), ("attention",)) else flops.product_flops(launch, extents, model)
        weights = [(o, e) for o, e in zip(launch.operands, extents, strict=True) if model.is_weight(o)]
        if "linear_attention" in terms and model.cache_of(launch):
            return None
        if matrices := [(o, e) for o, e in weights if len(e.shape) > 1 and not o.indirect and "embedding" not in terms]:
            if any("float" not in operand.dtype or "e2m1" in operand.dtype for operand, _ in matrices):
                return None  # packed, with nothing to say how tightly
            experts = self.rates[index].experts
            if experts:
                return flops.expert_flops([extent for _, extent in matrices], tokens * experts.per_token)
            if "moe" in terms:
                return None
            if {"attn_proj", "mlp_proj", "lm_head"} & set(terms):
                return 2 * tokens * sum(extent.elements for _, extent in matrices)

        elements = dict.fromkeys(flops.PER_ELEMENT, 0)
        for weight in self.flow.weights[index]:
            if self._norm_launches.get(weight) == index:
                length = self._lengths[weight.names[0]]
                elements["norm"] += tokens * flops.normalised_width(weight, length, layer, model)
        if index in self._residual_adds:
            elements["residual"] = flops.largest_activation(launch, extents, model, written=False)
        if self._last_of.get((layer, "rope")) == index and (attention := model.attention_of(layer)):
            elements["rope"] = tokens * (attention.heads + attention.kv_heads) * attention.key_size
        if "activation" in terms and all("activation" not in self.places[c].terms for c in self.flow.consumers[index]):
            elements["activation"] = flops.largest_activation(launch, extents, model, written=True)
        return sum(flops.PER_ELEMENT[term] * count for term, count in elements.items())

    @cached_property
    def _norm_launches(self) -> dict[NamedTensor, int]:
        """One launch for each norm, since a compiler may work one out again instead of storing it."""
        return {
            weight: index
            for index, weights in reversed(list(enumerate(self.flow.weights)))
            for weight in weights
            if "norm" in rules.tensor_terms(weight) and weight.names[0].endswith("weight")
            if not self.flow.constant[index]
        }

    @cached_property
    def _residual_adds(self) -> set[int]:
        return {
            index
            for index, place in enumerate(self.places)
            if "residual" in place.terms and len(self.flow.inputs[index]) > 1
        }

    @cached_property
    def _last_of(self) -> dict[tuple[int | None, str], int]:
        return {(place.layer, term): index for index, place in enumerate(self.places) for term in place.terms}

    @cached_property
    def _lengths(self) -> dict[str, int]:
        return {name: extent.elements for name, extent, _ in self.tensor_operands()}

    def tensor_operands(self) -> list[tuple[str, Extent, int]]:
        """Each use of one of the model's tensors: its name, its extent and its bytes."""
        return [
            (operand.tensor, extent, extent.elements * operand.item_bytes)
            for launch, extents in zip(self.launches, self._extents, strict=True)
            for operand, extent in zip(launch.operands, extents, strict=True)
            if operand.tensor and extent.elements
        ]
