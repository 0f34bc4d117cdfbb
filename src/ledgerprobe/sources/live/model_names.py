"""Names the tensors and modules of a launch, with their layers counted from its own."""

from ledgerprobe.ledger.detail import ModelName
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.store.records.model import NUMBERED, NamedTensor
from ledgerprobe.store.records.program import ObservedLaunch

_MOST_SHARERS = 2  # of a weight, as when the head is tied to the embedding


def tensor_names(launch: ObservedLaunch, layer: int | None, model: ModelIndex) -> list[ModelName | None]:
    """A cache has none, since layers may share one allocation, which goes by the first one's name."""
    names: list[ModelName | None] = []
    for operand in launch.operands:
        tensor = model.tensor(operand)
        if tensor is None or tensor.kind == "cache":
            names.append(None)
        else:
            names.append(_counted_from(layer, tensor.names[0], model.only_layer_of(tensor)))
    return names


def modules_of(launch: ObservedLaunch, layer: int | None, model: ModelIndex) -> tuple[ModelName, ...]:
    """Those whose weights it reads, or else the one that an operator around it was called for."""
    modules = []
    for operand in launch.operands:
        tensor = model.tensor(operand)
        if tensor and model.is_weight(operand):
            modules += _owners(tensor, layer, model)
    if launch.module and not modules:
        modules.append(_counted_from(layer, launch.module, model.layer_of_module(launch.module)))
    return tuple(dict.fromkeys(modules))


def _owners(weight: NamedTensor, layer: int | None, model: ModelIndex) -> list[ModelName]:
    owners = list(dict.fromkeys(name.rpartition(".")[0] for name in weight.names))
    own_layer = model.only_layer_of(weight)
    if own_layer is not None:
        return [_counted_from(layer, owners[0], own_layer)]
    # Its address does not tell which of the modules that share it made this launch.
    return [ModelName(" or ".join(owners))] if all(owners) and len(owners) <= _MOST_SHARERS else []


def _counted_from(layer: int | None, name: str, own_layer: int | None) -> ModelName:
    numbered = NUMBERED.match(name)
    if layer is None or own_layer is None or numbered is None or int(numbered["number"]) != own_layer:
        return ModelName(name)
    return ModelName(numbered["stack"], own_layer - layer, name[numbered.end("number") :])
