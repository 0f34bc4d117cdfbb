"""Says which layer a tensor or module is in, and what it is for."""

from collections.abc import Iterable
from functools import cached_property

from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.store.records.model import (
    DRAFTER,
    NUMBERED,
    CacheLayer,
    ExpertLayer,
    Model,
    NamedTensor,
    encoders_of,
    stack_of_layers,
)
from ledgerprobe.store.records.program import ObservedLaunch, Operand


class ModelIndex:
    def __init__(self, model: Model, of_drafter: bool = False) -> None:
        """Layers are the model's own, or with `of_drafter` its drafter's."""
        self.model = model
        self._tensors = {tensor.names[0]: tensor for tensor in model.tensors if tensor.names}
        self._caches = {cache.module: cache for cache in model.caches}
        self._experts = {layer.module: layer for layer in model.experts}
        self._stack = stack_of_layers(model.tensors, of_drafter)
        self._of_drafter = of_drafter
        self.layers = {layer for layer, _ in self.layer_parameters()}
        self._attention = {self.layer_of_cache(cache): cache for cache in model.caches if cache.heads}
        self._encoders = encoders_of(model.tensors)
        caches = (name for tensor in model.tensors if tensor.kind == "cache" for name in tensor.names)
        self._cache_holders = {name.rpartition(".")[0] for name in caches}
        self.caches_known = model.caches_known
        self.has_drafter = any(name.startswith(DRAFTER) for name in self._tensors)

    @cached_property
    def drafter(self) -> "ModelIndex":
        return ModelIndex(self.model, of_drafter=True)

    def is_in_encoder(self, tensor: NamedTensor) -> bool:
        return tensor.kind == "parameter" and tensor.names[0].startswith(self._encoders)

    def tensor(self, operand: Operand) -> NamedTensor | None:
        return self._tensors.get(operand.tensor or "")

    def is_cache(self, operand: Operand) -> bool:
        tensor = self.tensor(operand)
        return tensor is not None and tensor.kind == "cache"

    def is_weight(self, operand: Operand) -> bool:
        """A parameter, or what weight processing left in a buffer. RoPE tables and workspaces are not."""
        tensor = self.tensor(operand)
        if tensor is None or tensor.kind == "cache":
            return False
        return tensor.kind == "parameter" or (operand.access == "read" and bool(rules.tensor_terms(tensor) - {"rope"}))

    def is_copy(self, weight: NamedTensor) -> bool:
        """Whether an engine made it of another weight. Latent attention keeps such matrices beside its cache."""
        name = weight.names[0]
        return weight.kind == "buffer" or name.rpartition(".")[0] in self._cache_holders or rules.is_weight_copy(name)

    def layers_of(self, tensor: NamedTensor) -> set[int | None]:
        matches = map(NUMBERED.match, tensor.names)
        return {int(match["number"]) if match and match["stack"] == self._stack else None for match in matches}

    def only_layer_of(self, tensor: NamedTensor) -> int | None:
        """None too for a tensor that several layers share."""
        return next(iter(layers)) if len(layers := self.layers_of(tensor)) == 1 else None

    def layer_of_cache(self, cache: CacheLayer) -> int | None:
        return self.layer_of_module(cache.module)

    def layer_of_module(self, module: str) -> int | None:
        """None for one of another stack. An engine may number a drafter's layers on from the model's last."""
        cache = self._caches.get(module)
        name = (cache and cache.path) or module
        match = NUMBERED.match(name)
        if not match or name.startswith(DRAFTER) != self._of_drafter:
            return None
        return int(match["number"]) if int(match["number"]) in self.layers or not self.layers else None

    def cache_of(self, launch: ObservedLaunch) -> CacheLayer | None:
        """By scope, since layers may share one allocation; without a scope, by the tensor's owner."""
        owners = (operand.tensor.rpartition(".")[0] for operand in launch.operands if operand.tensor)
        return next((self._caches[name] for name in (launch.module, *owners) if name in self._caches), None)

    def expert_layer(self, operand: Operand) -> ExpertLayer | None:
        tensor = self.tensor(operand)
        owners = (name.rpartition(".")[0] for name in (tensor.names if tensor else ()))
        return next((self._experts[owner] for owner in owners if owner in self._experts), None)

    def holds_state(self, weight: NamedTensor) -> bool:
        """Whether the weight's module lies directly in one that keeps a recurrent state."""
        cache = self._caches.get(weight.names[0].rsplit(".", 2)[0])
        return bool(cache and cache.bytes_per_request)

    def attention_of(self, layer: int | None) -> CacheLayer | None:
        return None if layer is None else self._attention.get(layer)

    def layer_parameters(self) -> Iterable[tuple[int, NamedTensor]]:
        for tensor in self._tensors.values():
            layer = None if rules.is_attention_scale(tensor) else self.only_layer_of(tensor)
            if tensor.kind == "parameter" and layer is not None:
                yield layer, tensor
