"""The model's FLOPs in a launch. They follow the term, not the operators, so that every engine gives the same."""

from collections.abc import Sequence

from ledgerprobe.attribution.rules import operators as rules
from ledgerprobe.attribution.rules.model_index import ModelIndex
from ledgerprobe.ledger.model import NamedTensor
from ledgerprobe.ledger.program import Extent, Launch

PER_ELEMENT = {"norm": 4, "residual": 1, "rope": 3, "activation": 5}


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
