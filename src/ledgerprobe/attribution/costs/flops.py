"""The model's FLOPs in a launch. They follow the term, not the operators, so that every engine gives the same."""

import math
from collections.abc import Sequence

from ledgerprobe.attribution.rules import operators as rules
from ledgerprobe.attribution.rules.model_index import ModelIndex
from ledgerprobe.ledger.model import NamedTensor
from ledgerprobe.ledger.program import Extent, Launch

PER_ELEMENT = {"norm": 4, "residual": 1, "rope": 3, "activation": 5}


def product_flops(launch: Launch, extents: Sequence[Extent], model: ModelIndex) -> int | None:
    """2MKN from the input and the output alone, which holds however the weights are packed."""
    inputs, outputs = [], []
    for operand, extent in zip(launch.operands, extents, strict=True):
        if operand.access != "read":
            outputs.append(extent)
        elif not model.is_weight(operand) and not ("add" in launch.name and operand.argument == "self"):
            inputs.append((operand, extent))
    if not (inputs and outputs and inputs[0][1].shape):
        return None
    operand, extent = inputs[0]
    depth = extent.shape[-1] * values_per_element(launch.name, operand.dtype)
    return 2 * math.prod(max(outputs, key=lambda extent: extent.elements).shape) * depth


def values_per_element(operator: str, dtype: str) -> int:
    """FP4 inputs come two to a byte, often under the dtype of a plain byte. Some FP4 products take wider inputs."""
    return 2 if "e2m1" in dtype or ("float" not in dtype and "fp4" in operator.lower()) else 1


def largest_activation(launch: Launch, extents: Sequence[Extent], model: ModelIndex, written: bool) -> int:
    return max(
        (
            extent.elements
            for operand, extent in zip(launch.operands, extents, strict=True)
            if not model.tensor(operand) and operand.access != ("read" if written else "write")
        ),
        default=0,
    )


def normalised_width(weight: NamedTensor, length: int, layer: int | None, model: ModelIndex) -> int:
    """Elements of each token that a norm with this weight covers. A QK-norm applies its weight to every head."""
    attention = model.attention_of(layer)
    if attention and length == attention.key_size and "norm" in rules.tensor_terms(weight):
        module = weight.names[0].split(".")[-2]
        if module.startswith(("q", "k")):
            return length * (attention.heads if module.startswith("q") else attention.kv_heads)
    return length


def experts_touched(experts: int, per_token: int, tokens: int) -> tuple[int, float, int]:
    """The fewest, the number expected under uniform routing, and the most."""
    return per_token, experts * (1 - (1 - per_token / experts) ** tokens), min(experts, tokens * per_token)
