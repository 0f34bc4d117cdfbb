"""A program with its launches placed, and what each costs in one observation."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

from ledgerprobe.ledger.cost import PER_ELEMENT, OperandCost, expert_flops, operand_cost, product_flops
from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.launch import Experts, Launch, OperandRole, SizedOperand, StepRates
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.sources.live.cache_charges import CacheCharges
from ledgerprobe.sources.live.elements import added_elements, largest_output, normalised_width
from ledgerprobe.sources.live.experts import experts_of, is_packed
from ledgerprobe.sources.live.flow import Flow
from ledgerprobe.sources.live.placement import named_terms, place_forward, place_outside_forward
from ledgerprobe.store.records.model import NamedTensor
from ledgerprobe.store.records.program import MODEL_PASSES, Extent, Observation, ObservedLaunch, Program, Segment

_USE_THE_CACHE = frozenset({"attention", "kv_write", "linear_attention"})


class PlacedProgram:
    def __init__(self, program: Program, segment: Segment, example: Observation, model: ModelIndex) -> None:
        self.program = program
        self.segment = segment
        self.launches = program.launches
        self._model = model
        self._example = example
        self._extents = list(example.extents_by_launch(program))
        self._costs: dict[object, list[OperandCost]] = {}
        self._by_form: dict[object, OperandCost] = {}
        self.flow = Flow(self.launches, model)
        if segment == "forward":
            self.places = place_forward(self.launches, self._extents, self.flow, model)
        else:
            self.places = [place_outside_forward(launch, segment, model) for launch in self.launches]

    def costs(self, observation: Observation) -> list[OperandCost]:
        sizes = (observation.extents, observation.operands, observation.tokens, observation.requests)
        if sizes not in self._costs:
            by_launch = enumerate(observation.extents_by_launch(self.program))
            self._costs[sizes] = [self.cost(index, extents, observation) for index, extents in by_launch]
        return self._costs[sizes]

    @cached_property
    def identities(self) -> tuple[Hashable, ...]:
        """For each launch, what it has in common with the same launch in another program of the model."""
        repeats, identities = Counter[Hashable](), []
        for launch, place in zip(self.launches, self.places, strict=True):
            kind = (launch.name, place, frozenset(operand.tensor for operand in launch.operands if operand.tensor))
            identities.append(hash((kind, repeats[kind])))
            repeats[kind] += 1
        return tuple(identities)

    @cached_property
    def rates(self) -> list[StepRates]:
        charges = CacheCharges(self._model, self._example.tokens, several_passes=self.segment == "draft")
        rates = list(map(charges.rates_of, self.launches, self._extents, self._roles))
        if self.segment == "draft":  # its passes have tokens and contexts of their own, so FLOPs would be a guess
            return [own._replace(flops_per_pair=0, flops_per_token=0) for own in rates]
        return rates

    @cached_property
    def experts(self) -> list[Experts | None]:
        launches = zip(self.launches, self._extents, self._roles, strict=True)
        return [experts_of(launch, extents, role.terms, self._model) for launch, extents, role in launches]

    @cached_property
    def _roles(self) -> list[Place]:
        """A drafter's launches are all one term, but its attention and experts read only a part too."""
        if self.segment != "draft":
            return self.places
        return [
            Place(None, tuple(named_terms(launch) or frozenset().union(*map(rules.operator_terms, launch.scope))))
            for launch in self.launches
        ]

    def hides_cache_use(self, index: int) -> bool:
        """Whether a launch is handed a whole cache, of which nothing tells how much it uses."""
        launch = self.launches[index]
        has_cache = any(map(self._model.is_cache, launch.operands))
        if not self._model.caches_known:
            return has_cache or not _USE_THE_CACHE.isdisjoint((*self._roles[index].terms, *named_terms(launch)))
        is_in_pass = self.segment in MODEL_PASSES and bool(self._example.size)
        return has_cache and not is_in_pass and not _USE_THE_CACHE.isdisjoint(named_terms(launch))

    def cost(self, index: int, extents: tuple[Extent, ...], observation: Observation) -> OperandCost:
        observed, tokens = self.launches[index], observation.tokens
        alike = (self._forms[index], extents, tokens, observation.requests)
        if alike not in self._by_form:
            operands = tuple(self._sized_operands(observed, extents))
            flops = self._product_flops(observed, operands) if rules.is_product(observed.name) else None
            self._by_form[alike] = operand_cost(Launch(operands, flops), tokens, observation.requests)
        own = self._by_form[alike]
        own = OperandCost(*own[:3], self._flops(index, extents, tokens, own.flops))
        # An engine hands a launch every expert and the whole cache. `experts` and `rates` have the part that it uses.
        if experts := self.experts[index]:
            own = own._replace(weight_bytes=own.weight_bytes - round(experts.held * experts.bytes_each))
        if self.segment in MODEL_PASSES and self._model.cache_of(observed):
            own = own._replace(kv_bytes=0)
        return own

    @cached_property
    def _forms(self) -> list[int]:
        """Launches have the same number where they differ only in their tensors, as those of identical layers do."""
        numbers: dict[object, int] = {}
        forms = []
        for launch, extents in zip(self.launches, self._extents, strict=True):
            arguments = tuple(operand.argument for operand in launch.operands)
            operands = tuple(self._sized_operands(launch, extents))
            forms.append(numbers.setdefault((launch.name, arguments, operands), len(numbers)))
        return forms

    def _sized_operands(self, launch: ObservedLaunch, extents: Sequence[Extent]) -> Iterator[SizedOperand]:
        model, has_result = self._model, False
        for operand, extent in zip(launch.operands, extents, strict=True):
            role: OperandRole = (
                "kv" if model.is_cache(operand) else "weight" if model.is_weight(operand) else "activation"
            )
            touch = rules.touch(launch, operand)
            if touch == "output" and has_result:
                touch = "none"
            has_result |= operand.argument in ("result", "out")
            is_table = operand.tensor is not None
            yield SizedOperand(*extent, operand.dtype, operand.item_bytes, operand.access, role, touch, is_table)

    def _product_flops(self, launch: ObservedLaunch, operands: Sequence[SizedOperand]) -> int | None:
        inputs, outputs = [], []
        for operand, sized in zip(launch.operands, operands, strict=True):
            if sized.access != "read":
                outputs.append(sized)
            elif sized.role != "weight" and not ("add" in launch.name and operand.argument == "self"):
                inputs.append(sized)
        if not (inputs and outputs and inputs[0].shape):
            return None
        return product_flops(launch.name, inputs[0], math.prod(max(outputs, key=lambda each: each.elements).shape))

    def _flops(self, index: int, extents: Sequence[Extent], tokens: int, as_product: int | None) -> int | None:
        launch, (layer, terms), model = self.launches[index], self.places[index], self._model
        if terms in (("input_prep",), ("sampler",)) or self.flow.constant[index]:
            return 0
        if experts := self.experts[index]:
            return expert_flops(experts, tokens)
        if launch.kind != "compiled" and rules.is_product(launch.name):
            return 0 if terms in (("rope",), ("attention",)) else as_product
        if self.segment == "draft":  # of a drafter, only the products count
            return 0
        weights = [(o, e) for o, e in zip(launch.operands, extents, strict=True) if model.is_weight(o)]
        if "linear_attention" in terms and (cache := model.cache_of(launch)):
            return 0 if cache.module in self._with_known_recurrence else None
        if matrices := [(o, e) for o, e in weights if len(e.shape) > 1 and not o.indirect and "embedding" not in terms]:
            if "moe" in terms or any(is_packed(operand) for operand, _ in matrices):
                return None
            if {"attn_proj", "mlp_proj", "lm_head"} & set(terms):
                return 2 * tokens * sum(extent.elements for _, extent in matrices)

        elements = dict.fromkeys(PER_ELEMENT, 0)
        for weight in self.flow.weights[index]:
            if self._norm_launches.get(weight) == index:
                length = self._lengths[weight.names[0]]
                if model.holds_state(weight):  # the gated norm after a recurrence, which is applied to every head
                    elements["norm"] += largest_output(launch, extents, model)
                else:
                    elements["norm"] += tokens * normalised_width(weight, length, layer, model)
        if index in self._residual_adds:
            elements["residual"] = added_elements(launch, extents, model)
        if self._last_of.get((layer, "rope")) == index and (attention := model.attention_of(layer)):
            # Latent attention's one key is its value and a rotated part.
            beyond_value = (attention.key_size - attention.value_size) * (attention.kv_heads == 1)
            rotated = self._rotated_sizes.get(layer, self._rotated_sizes.get(None, beyond_value or attention.key_size))
            elements["rope"] = tokens * (attention.heads + attention.kv_heads) * min(rotated, attention.key_size)
        if "activation" in terms and all("activation" not in self.places[c].terms for c in self.flow.consumers[index]):
            elements["activation"] = self._activated_elements(index, extents, tokens)
        return sum(PER_ELEMENT[term] * count for term, count in elements.items())

    def _activated_elements(self, index: int, extents: Sequence[Extent], tokens: int) -> int:
        """Between the experts' products it may also work on the padding of their width, which is not the model's."""
        written = largest_output(self.launches[index], extents, self._model)
        products = (self.launches[consumer] for consumer in self.flow.consumers[index])
        layers = (self._model.expert_layer(operand) for product in products for operand in product.operands)
        layer = next(filter(None, layers), None)
        return min(written, tokens * layer.per_token * layer.width) if layer else written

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
    def _rotated_sizes(self) -> dict[int | None, int]:
        """By layer, from the table of cosines and sines. Some models rotate only a part of each head."""
        return {
            place.layer: extent.shape[-1]
            for launch, extents, place in zip(self.launches, self._extents, self.places, strict=True)
            for operand, extent in zip(launch.operands, extents, strict=True)
            if "cos_sin" in (operand.tensor or "") and len(extent.shape) > 1
        }

    @cached_property
    def _with_known_recurrence(self) -> set[str | None]:
        return {launch.module for launch in self.launches if "delta_rule" in launch.name}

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
