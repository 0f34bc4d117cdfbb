"""The model's FLOPs in each launch of a live program, at the rows that it was observed with."""

import math
from collections.abc import Sequence
from functools import cached_property

from ledgerprobe.ledger.cost import PER_ELEMENT, expert_flops
from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.launch import INDEX_DTYPES, Experts
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.sources.live.elements import added_elements, largest_output, normalised_width
from ledgerprobe.sources.live.experts import is_packed
from ledgerprobe.sources.live.flow import Flow
from ledgerprobe.sources.live.placement import is_matrix
from ledgerprobe.store.records.model import ExpertLayer, NamedTensor
from ledgerprobe.store.records.program import Extent, ObservedLaunch

_NOT_THE_MODELS = ((), ("input_prep",), ("sampler",), ("kv_transfer",))


class ProgramFlops:
    def __init__(
        self,
        launches: Sequence[ObservedLaunch],
        extents: Sequence[Sequence[Extent]],
        places: Sequence[Place],
        passes: Sequence[int],
        encoder: range,
        flow: Flow,
        model: ModelIndex,
    ) -> None:
        """`places` are within the model that makes each launch, and `passes` say which of its passes does."""
        self._launches, self._extents, self._places, self._passes = launches, extents, places, passes
        self._encoder, self._flow, self._model = encoder, flow, model

    def of(
        self, index: int, extents: Sequence[Extent], tokens: int, as_product: int | None, experts: Experts | None
    ) -> int | None:
        launch, terms, model = self._launches[index], self._places[index].terms, self._model
        if terms in _NOT_THE_MODELS or self._flow.constant[index]:
            return 0
        if experts:
            return expert_flops(experts, tokens)
        if launch.kind != "compiled" and rules.is_product(launch.name):
            if terms == ("rope",) or (terms == ("attention",) and index not in self._encoder):
                return 0
            added = extents[0].elements if "residual" in terms and launch.name.startswith("aten::addmm") else 0
            return as_product and as_product + PER_ELEMENT["residual"] * added
        if index in self._encoder:
            return self._in_encoder(index, extents)
        if "linear_attention" in terms and (cache := model.cache_of(launch)):
            return 0 if cache.module in self._with_known_recurrence else None
        weights = [(o, e) for o, e in zip(launch.operands, extents, strict=True) if model.is_weight(o)]
        if matrices := [(o, e) for o, e in weights if is_matrix(e) and not o.indirect and "embedding" not in terms]:
            if "moe" in terms or any(is_packed(operand) for operand, _ in matrices):
                return None
            if {"attn_proj", "mlp_proj", "lm_head"} & set(terms):
                return 2 * tokens * sum(extent.elements for _, extent in matrices)
        return sum(PER_ELEMENT[term] * count for term, count in self._elements(index, extents, tokens).items())

    def activated_experts(self, index: int) -> ExpertLayer | None:
        """Those between whose products the launch lies."""
        if "activation" not in self._places[index].terms:
            return None
        products = (self._launches[consumer] for consumer in self._flow.consumers[index])
        layers = (self._model.expert_layer(operand) for product in products for operand in product.operands)
        return next(filter(None, layers), None)

    def _elements(self, index: int, extents: Sequence[Extent], tokens: int) -> dict[str, int]:
        launch, (layer, terms), model = self._launches[index], self._places[index], self._model
        elements = dict.fromkeys(PER_ELEMENT, 0)
        for weight in self._flow.weights[index]:
            if self._norm_launches.get((self._passes[index], weight)) == index:
                if model.holds_state(weight):  # the gated norm after a recurrence, which is applied to every head
                    elements["norm"] += largest_output(launch, extents, model)
                else:
                    elements["norm"] += tokens * normalised_width(weight, self._lengths[weight.names[0]], layer, model)
        if "residual" in terms and len(self._flow.inputs[index]) > 1:
            elements["residual"] = added_elements(launch, extents, model)
        if self._last_rope.get((self._passes[index], layer)) == index and (attention := model.attention_of(layer)):
            # Latent attention's one key is its value and a rotated part.
            beyond_value = (attention.key_size - attention.value_size) * (attention.kv_heads == 1)
            rotated = self._rotated_sizes.get(layer, self._rotated_sizes.get(None, beyond_value or attention.key_size))
            elements["rope"] = tokens * (attention.heads + attention.kv_heads) * min(rotated, attention.key_size)
        if self._ends(index, "activation"):
            written = largest_output(launch, extents, model)
            # Between the experts' products it may also work on padding, and on the rows of other ranks' experts.
            if experts := self.activated_experts(index):
                chosen = min(written, tokens * experts.per_token * experts.width)
                written = chosen * experts.held_experts // experts.experts
            elements["activation"] = written
        return elements

    def _in_encoder(self, index: int, extents: Sequence[Extent]) -> int | None:
        """Its rows change as patches are merged, so only the operands tell."""
        launch, terms = self._launches[index], self._places[index].terms
        if "attention" in terms and rules.is_attention(launch.name):
            length = mean_sequence(launch, extents)
            return None if length is None else round(4 * extents[0].elements * length)
        written = largest_output(launch, extents, self._model)
        has_weight = any("norm" in rules.tensor_terms(weight) for weight in self._flow.weights[index])
        counted = {"norm": has_weight, "residual": len(self._flow.inputs[index]) > 1}
        jobs = (term for term in terms if term in PER_ELEMENT and counted.get(term, self._ends(index, term)))
        return written * sum(map(PER_ELEMENT.__getitem__, jobs))

    def _ends(self, index: int, term: str) -> bool:
        """Whether it is the last of the launches that do one job."""
        following = (self._places[consumer].terms for consumer in self._flow.consumers[index])
        return term in self._places[index].terms and all(term not in terms for terms in following)

    @cached_property
    def _norm_launches(self) -> dict[tuple[int, NamedTensor], int]:
        """One launch for each norm, since a compiler may work one out again instead of storing it."""
        return {
            (self._passes[index], weight): index
            for index, weights in reversed(list(enumerate(self._flow.weights)))
            for weight in weights
            if "norm" in rules.tensor_terms(weight) and weight.names[0].endswith("weight")
            if not self._flow.constant[index]
        }

    @cached_property
    def _rotated_sizes(self) -> dict[int | None, int]:
        """By layer, from the table of cosines and sines. Some models rotate only a part of each head."""
        return {
            place.layer: extent.shape[-1]
            for index, (launch, place) in enumerate(zip(self._launches, self._places, strict=True))
            for operand, extent in zip(launch.operands, self._extents[index], strict=True)
            if "cos_sin" in (operand.tensor or "") and len(extent.shape) > 1 and index not in self._encoder
        }

    @cached_property
    def _with_known_recurrence(self) -> set[str | None]:
        return {launch.module for launch in self._launches if "delta_rule" in launch.name}

    @cached_property
    def _last_rope(self) -> dict[tuple[int, int | None], int]:
        return {(self._passes[at], place.layer): at for at, place in enumerate(self._places) if "rope" in place.terms}

    @cached_property
    def _lengths(self) -> dict[str, int]:
        return {
            operand.tensor: extent.elements
            for launch, extents in zip(self._launches, self._extents, strict=True)
            for operand, extent in zip(launch.operands, extents, strict=True)
            if operand.tensor and extent.elements
        }


def sequences_in(launch: ObservedLaunch, extents: Sequence[Extent]) -> int | None:
    """Of an attention that packs them end to end, and is handed where each begins."""
    for operand, extent in zip(launch.operands, extents, strict=True):
        if operand.dtype in INDEX_DTYPES and rules.matches("cu_seqlens|start_?loc", operand.argument):
            return max(math.prod(extent.shape) - operand.argument.startswith("cu_"), 1)
    return None


def mean_sequence(launch: ObservedLaunch, extents: Sequence[Extent]) -> float | None:
    """The keys that each query of an encoder sees. The lengths of packed sequences are on the device."""
    queries = extents[0].shape if extents else ()
    if len(queries) == 4 and "scaled_dot_product" in launch.name:
        return extents[1].shape[-2]
    sequences = sequences_in(launch, extents)
    return queries[0] / sequences if len(queries) == 3 and sequences else None
