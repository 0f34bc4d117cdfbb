"""Checks a forward pass against the layers' weights and caches, and against its own tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ledgerprobe.ledger.checks import layers_named
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Doubt
from ledgerprobe.ledger.launch import INDEX_DTYPES
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.sources.live.experts import is_packed
from ledgerprobe.sources.live.placement import is_matrix
from ledgerprobe.store.records.model import NamedTensor
from ledgerprobe.store.records.program import Observation

if TYPE_CHECKING:
    from ledgerprobe.sources.live.placed_program import PlacedProgram

Doubts = Iterator[tuple[Sequence[int], Doubt]]  # each with the launches that it falls on
_NEGLIGIBLE = 0.01  # of a layer's weights, less its experts
_MORE_ROWS, _FEWER_ROWS = 1.02, 0.9  # Weights may be stored with padding.


class ForwardCheck:
    def __init__(self, program: "PlacedProgram", example: Observation, model: ModelIndex) -> None:
        self._program, self._example, self._model = program, example, model
        self._extents = list(example.extents_by_launch(program.program))
        self._launches: dict[int | None, list[int]] = defaultdict(list)
        for index, place in enumerate(program.places):
            self._launches[place.layer].append(index)

    def doubts(self) -> Doubts:
        launches = self._program.launches
        if not any(launch.operands for launch in launches) or any(launch.kind == "graph" for launch in launches):
            return  # Its figures are unknown already.
        parameters: dict[int, list[NamedTensor]] = defaultdict(list)
        for layer, tensor in self._model.layer_parameters():
            parameters[layer].append(tensor)
        if missing := [layer for layer in parameters if layer not in self._launches]:
            detail = f"a pass left out {layers_named(missing)}"
            yield [0], Doubt("weights", detail, (*BYTE_COLUMNS, "flops"), is_too_low=True, is_of_the_step=True)
        read = Counter[str]()
        for name, _, size in self._program.tensor_operands():
            read[name] += size
        for layer in parameters.keys() & self._launches.keys():
            yield from self._unread(layer, parameters[layer], read)
            yield from self._products(layer, parameters[layer])
            yield from self._experts(layer)
        yield from self._caches()

    def _unread(self, layer: int, parameters: list[NamedTensor], read: Counter[str]) -> Doubts:
        """A copy that an engine made of a weight stands for it. Of experts, any share may be read."""
        experts = [tensor for tensor in parameters if "moe" in rules.tensor_terms(tensor)]
        launches, model = self._program.launches, self._model
        dense = [each for each in parameters if "moe" not in rules.tensor_terms(each) and not model.is_copy(each)]
        operands = (operand for index in self._launches[layer] for operand in launches[index].operands)
        weights = (model.tensor(operand) for operand in operands if model.is_weight(operand))
        copies = {tensor for tensor in weights if tensor and model.is_copy(tensor)}
        unread = sum(max(tensor.bytes - read[tensor.names[0]], 0) for tensor in dense)
        if not any(read[tensor.names[0]] for tensor in experts):
            unread += sum(tensor.bytes for tensor in experts)
        unread -= sum(tensor.bytes for tensor in copies)
        if unread > _NEGLIGIBLE * sum(tensor.bytes for tensor in dense):
            share = unread / sum(tensor.bytes for tensor in parameters)
            detail = f"{share:.1%} of the weights were not seen being read"
            yield self._launches[layer], Doubt("weights", detail, ("weight_bytes", "flops"), is_too_low=True)

    def _products(self, layer: int, parameters: list[NamedTensor]) -> Doubts:
        """A matrix may be read again for another part of the batch, but each token meets it once."""
        rows: dict[NamedTensor, dict[int, float]] = defaultdict(dict)  # that its FLOPs come to, in each launch
        for index in self._launches[layer]:
            if matrix := self._matrix_of(index, layer):
                tensor, elements = matrix
                flops = self._program.cost(index, self._extents[index], self._example).flops
                if flops is not None:
                    rows[tensor][index] = flops / (2 * elements)
        least = _NEGLIGIBLE * sum(tensor.bytes for tensor in parameters if "moe" not in rules.tensor_terms(tensor))
        rows = {tensor: own for tensor, own in rows.items() if tensor.bytes > least}
        padded, real = max(self._example.tokens, 1), min(self._example.size[0], self._example.tokens)
        for own in rows.values():
            times = sum(own.values()) / padded
            if times > _MORE_ROWS and len(own) > 1:
                detail = f"a matrix was read {len(own)} times in one pass, for {times:.3g} times its tokens"
                yield list(own), Doubt("weights", detail, ("weight_bytes", "flops"))
            elif times > _MORE_ROWS or not times:
                detail = f"a product has the FLOPs of {times:.3g} times the pass's tokens"
                yield list(own), Doubt("flops", detail, ("flops",))
        # Some products take one rank's share of the tokens, but not all of a layer's do.
        most = max((sum(own.values()) for own in rows.values()), default=0)
        if 0 < most < _FEWER_ROWS * real:
            detail = f"the products have the FLOPs of {most / real:.0%} of the pass's tokens"
            yield self._launches[layer], Doubt("flops", detail, ("kv_bytes", "flops"))

    def _matrix_of(self, index: int, layer: int) -> tuple[NamedTensor, int] | None:
        """The layer's matrix that a launch multiplies the pass's tokens by, and its elements."""
        program, model = self._program, self._model
        launch = program.launches[index]
        if {"moe", "lora", "embedding", "linear_attention"} & set(program.places[index].terms):
            return None
        for operand, extent in zip(launch.operands, self._extents[index], strict=True):
            tensor = model.tensor(operand)
            is_own = tensor and tensor.kind == "parameter" and model.only_layer_of(tensor) == layer
            if tensor and is_own and is_matrix(extent) and not operand.indirect:
                is_plain = not (is_packed(operand) or program.flow.constant[index] or self._works_on_context(index))
                return (tensor, tensor.bytes // operand.item_bytes) if is_plain else None
        return None

    def _works_on_context(self, index: int) -> bool:
        """Latent attention projects the cached tokens too, within its operator or straight from the cache."""
        launches, flow, model = self._program.launches, self._program.flow, self._model
        if model.cache_of(launches[index]):
            return True
        at: int | None = index
        while at is not None and (at := next(iter(flow.inputs[at].values()), None)) is not None:
            launch = launches[at]
            # An engine may hand its operators the cache's address, and not a tensor.
            if any(map(model.is_cache, launch.operands)) or "attention" in rules.operator_terms(launch.name):
                return not rules.is_attention(launch.name)
            if flow.weights[at]:
                break
        return False

    def _experts(self, layer: int) -> Doubts:
        """The table of choices has a row for each token that the experts are handed."""
        program, own = self._program, self._launches[layer]
        multiplying = [index for index in own if program.experts[index] and "moe" in program.places[index].terms]
        experts = program.experts[multiplying[0]] if multiplying else None
        if not experts or experts.groups > 1:
            return
        tables = (
            extent.shape[0]
            for index in multiplying + [index for index in own if "routing" in program.places[index].terms]
            for operand, extent in zip(program.launches[index].operands, self._extents[index], strict=True)
            if operand.dtype in INDEX_DTYPES and not operand.tensor and extent.shape[1:] == (experts.per_token,)
        )
        has_exchange = any("collective" in program.places[index].terms for index in own if index < multiplying[0])
        if has_exchange and (times := max(tables, default=0) / max(self._example.tokens, 1)) > 1:
            detail = f"the experts were handed {times:.3g} times the pass's tokens"
            yield multiplying, Doubt("flops", detail, ("weight_bytes", "flops"))

    def _caches(self) -> Doubts:
        program, model = self._program, self._model
        if not (model.caches_known and any(tensor.kind == "cache" for tensor in model.model.tensors)):
            return
        for cache in model.model.caches:
            own = self._launches.get(layer, []) if (layer := model.layer_of_cache(cache)) is not None else []
            rates = [program.rates[index] for index in own]
            lacks = {
                "recurrent state was not seen being used": cache.bytes_per_request
                and not any(each.bytes_per_request for each in rates),
                # Latent attention takes a fresh prompt's keys from its projections.
                "cache was not seen being read": cache.bytes_per_token
                and not any(each.bytes_per_context_token or each.flops_per_pair for each in rates),
                "cache was not seen being written": cache.bytes_per_token
                and not (cache.is_borrowed or any(each.bytes_per_token for each in rates)),
            }
            for what in filter(lacks.get, lacks) if own else ():
                yield own, Doubt("layers", f"the {what}", ("kv_bytes",), is_too_low=True)
