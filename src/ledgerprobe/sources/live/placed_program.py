"""A program with its launches placed, and what each costs in one observation."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

from ledgerprobe.ledger.cost import OperandCost, operand_cost, product_flops
from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.figures import Doubt
from ledgerprobe.ledger.launch import Experts, Launch, OperandRole, SizedOperand, StepRates
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.sources.live.balance.forward_pass import ForwardCheck
from ledgerprobe.sources.live.balance.places import misplaced_in_forward, misplaced_outside_forward
from ledgerprobe.sources.live.cache_charges import CacheCharges
from ledgerprobe.sources.live.experts import experts_of
from ledgerprobe.sources.live.flops import ProgramFlops, sequences_in
from ledgerprobe.sources.live.flow import Flow
from ledgerprobe.sources.live.model_names import modules_of, tensor_names
from ledgerprobe.sources.live.other_models import (
    apart,
    drafter_in_forward,
    drafters_passes,
    encoder_in_forward,
    narrowed_passes,
)
from ledgerprobe.sources.live.pass_sizes import rows_of
from ledgerprobe.sources.live.placement import named_terms, place_forward, place_outside_passes
from ledgerprobe.store.records.program import MODEL_PASSES, Extent, Observation, ObservedLaunch, Program, Segment

_USE_THE_CACHE = frozenset({"attention", "kv_write", "linear_attention"})


class PlacedProgram:
    def __init__(self, program: Program, segment: Segment, example: Observation, model: ModelIndex) -> None:
        self.program = program
        self.segment = segment
        self.launches = launches = program.launches
        self.model = model.drafter if segment == "draft" else model
        self._example = example
        self._extents = list(example.extents_by_launch(program))
        self._costs: dict[object, list[OperandCost]] = {}
        self._by_form: dict[object, OperandCost] = {}
        self._forms_in_layers: dict[Hashable, int] = {}
        self._forms_by_launch: dict[int, int] = {}
        self._is_pass = segment in MODEL_PASSES and bool(example.size)
        self.flow = Flow(launches, model)
        self._passes = [0] * len(launches)
        self._encoder = range(len(launches) if segment == "encoder" else 0)
        self._drafter = range(len(launches) if segment == "draft" else 0)
        self._narrowed: set[int] = set()  # of the passes
        self._roles = self._place()  # within the model that makes each launch
        self.places = list(self._roles)
        for index in (*self._drafter, *self._encoder):
            self.places[index] = apart(self._roles[index], "draft" if index in self._drafter else "encoder")

        self._misplaced: dict[int, Doubt] = {}
        if segment == "forward":
            misplaced = misplaced_in_forward(launches, self.places, model)
        else:
            misplaced = misplaced_outside_forward(launches, segment, self._is_pass, self.flow, model)
        for index, place, doubt in list(misplaced):
            self.places[index], self._misplaced[index] = place, doubt
        self._flops = ProgramFlops(
            launches, self._extents, self._roles, self._passes, self._encoder, self.flow, self.model
        )

    def _place(self) -> list[Place]:
        launches, model = self.launches, self.model
        if self.segment not in MODEL_PASSES:
            return [place_outside_passes(launch, self.segment, model) for launch in launches]
        if self.segment == "forward" and model.has_drafter:
            self._drafter = drafter_in_forward(launches, self.flow)
            if self._drafter:
                return self._place_with_drafter(self._drafter.start)
        places = place_forward(launches, self._extents, self.flow, model)
        if self.segment == "draft":
            places, self._passes = drafters_passes(launches, places, self.flow, self._is_pass)
        elif self.segment == "forward":
            self._encoder = encoder_in_forward(launches, self.flow, model)
        return places

    def _place_with_drafter(self, start: int) -> list[Place]:
        model, own, drafts = self.model, self.launches[:start], self.launches[start:]
        places = place_forward(own, self._extents[:start], Flow(own, model), model)
        flow = Flow(drafts, model)
        of_drafts = place_forward(drafts, self._extents[start:], flow, model.drafter)
        of_drafts, passes = drafters_passes(drafts, of_drafts, flow, self._is_pass)
        self._passes[start:] = [1 + number for number in passes]
        self._narrowed = narrowed_passes(self.launches, self._extents, self._passes)
        self._encoder = encoder_in_forward(self.launches, self.flow, model)
        return places + of_drafts

    def costs(self, observation: Observation) -> list[OperandCost]:
        sizes = (observation.extents, observation.operands, rows_of(observation, self.segment), observation.requests)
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
        rows = rows_of(self._example, self.segment)
        later = [CacheCharges(self.model.drafter, rows) for _ in range(max(self._passes, default=0))]
        charges = [CacheCharges(self.model, rows), *later]
        return [
            StepRates()
            if index in self._encoder
            else charges[self._passes[index]].rates_of(launch, self._extents[index], self._roles[index])
            for index, launch in enumerate(self.launches)
        ]

    @cached_property
    def experts(self) -> list[Experts | None]:
        launches = zip(self.launches, self._extents, self._roles, strict=True)
        return [experts_of(launch, extents, role.terms, self.model) for launch, extents, role in launches]

    @cached_property
    def doubts(self) -> dict[int, list[Doubt]]:
        """Of the launches that fail a check."""
        doubts = defaultdict(list, {index: [doubt] for index, doubt in self._misplaced.items()})
        if self.segment == "forward" and self._is_pass:
            for indices, doubt in ForwardCheck(self, self._example, self.model).doubts():
                for index in indices:
                    doubts[index].append(doubt)
        return dict(doubts)

    def form_in_layer(self, index: int) -> int:
        """Launches have the same number where they differ only in their layer. Their sizes are left out."""
        if index not in self._forms_by_launch:
            launch, layer = self.launches[index], self.places[index].layer
            names = (*tensor_names(launch, layer, self.model), modules_of(launch, layer, self.model))
            charged = (self.rates[index], self.experts[index], self.hides_cache_use(index))
            form = (self._forms[index], launch.scope, launch.code, launch.site, launch.graph is None, names, charged)
            self._forms_by_launch[index] = self._forms_in_layers.setdefault(form, len(self._forms_in_layers))
        return self._forms_by_launch[index]

    def replicas_served(self, index: int) -> int:
        """More than one for the work of experts that data-parallel replicas share."""
        experts, activated = self.experts[index], self._flops.activated_experts(index)
        return experts.groups if experts else activated.replicas if activated else 1

    def is_padded(self, index: int) -> bool:
        """Between graphs, an attention operator takes only the real tokens."""
        launch = self.launches[index]
        if launch.graph is None and launch.scope and self._has_graphs and self.model.cache_of(launch):
            return False
        return self._is_pass and index not in self._encoder

    def takes_one_token_each(self, index: int) -> bool:
        """Of each request, as a drafter's later passes do."""
        return self._passes[index] in self._narrowed

    def estimates_flops(self, index: int) -> bool:
        """An encoder's pictures are taken to be of one size."""
        is_attention = index in self._encoder and "attention" in self._roles[index].terms
        return is_attention and (sequences_in(self.launches[index], self._extents[index]) or 1) > 1

    def hides_cache_use(self, index: int) -> bool:
        """Whether a launch is handed a whole cache, of which nothing tells how much it uses."""
        launch = self.launches[index]
        has_cache = any(map(self.model.is_cache, launch.operands))
        if not self.model.caches_known:
            return has_cache or not _USE_THE_CACHE.isdisjoint((*self._roles[index].terms, *named_terms(launch)))
        if self.segment == "kv_transfer":  # A transfer of unknown size has no operand.
            is_pytorchs = launch.name.startswith("aten::") or launch.kind == "copy"
            return not is_pytorchs and (has_cache or not launch.operands)
        return has_cache and not self._is_pass and not _USE_THE_CACHE.isdisjoint(named_terms(launch))

    def cost(self, index: int, extents: tuple[Extent, ...], observation: Observation) -> OperandCost:
        observed, tokens, experts = self.launches[index], rows_of(observation, self.segment), self.experts[index]
        if self.takes_one_token_each(index):  # It has the same share of padding as the step.
            tokens = round(observation.requests * tokens / observation.size[0])
        alike = (self._forms[index], extents, tokens, observation.requests)
        if alike not in self._by_form:
            operands = tuple(self.sized_operands(observed, extents))
            flops = _product_flops(observed, operands) if rules.is_product(observed.name) else None
            self._by_form[alike] = operand_cost(Launch(operands, flops), tokens, observation.requests)
        own = self._by_form[alike]
        own = OperandCost(*own[:3], self._flops.of(index, extents, tokens, own.flops, experts))
        # An engine hands a launch every expert and the whole cache. `experts` and `rates` have the part that it uses.
        if experts:
            own = own._replace(weight_bytes=own.weight_bytes - round(experts.held * experts.bytes_each))
        if self.segment in MODEL_PASSES and self.model.cache_of(observed):
            own = own._replace(kv_bytes=0)
        return own

    @cached_property
    def _has_graphs(self) -> bool:
        return any(launch.graph is not None for launch in self.launches)

    @cached_property
    def _forms(self) -> list[int]:
        """Launches have the same number where they differ only in their tensors, as those of identical layers do."""
        numbers: dict[object, int] = {}
        forms = []
        for launch, extents in zip(self.launches, self._extents, strict=True):
            arguments = tuple(operand.argument for operand in launch.operands)
            operands = tuple(self.sized_operands(launch, extents))
            forms.append(numbers.setdefault((launch.name, arguments, operands), len(numbers)))
        return forms

    def sized_operands(self, launch: ObservedLaunch, extents: Sequence[Extent]) -> Iterator[SizedOperand]:
        model, has_result = self.model, False
        for operand, extent in zip(launch.operands, extents, strict=True):
            is_cache = launch.kind == "transfer" or model.is_cache(operand)
            role: OperandRole = "kv" if is_cache else "weight" if model.is_weight(operand) else "activation"
            touch = rules.touch(launch, operand)
            if touch == "output" and has_result:
                touch = "none"
            has_result |= operand.argument in ("result", "out")
            is_table = operand.tensor is not None
            yield SizedOperand(*extent, operand.dtype, operand.item_bytes, operand.access, role, touch, is_table)

    def tensor_operands(self) -> list[tuple[str, Extent, int]]:
        """Each use of one of the model's tensors: its name, its extent and its bytes."""
        return [
            (operand.tensor, extent, extent.elements * operand.item_bytes)
            for launch, extents in zip(self.launches, self._extents, strict=True)
            for operand, extent in zip(launch.operands, extents, strict=True)
            if operand.tensor and extent.elements
        ]


def _product_flops(launch: ObservedLaunch, operands: Sequence[SizedOperand]) -> int | None:
    inputs, outputs = [], []
    for operand, sized in zip(launch.operands, operands, strict=True):
        if sized.access != "read":
            outputs.append(sized)
        elif sized.role != "weight" and not ("add" in launch.name and operand.argument == "self"):
            inputs.append(sized)
    if not (inputs and outputs and inputs[0].shape):
        return None
    return product_flops(launch.name, inputs[0], math.prod(max(outputs, key=lambda each: each.elements).shape))
