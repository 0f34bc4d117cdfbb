"""Launches that read a few of a stack of weights: a mixture's experts, or LoRA's adapters."""

import math
import re
from collections.abc import Sequence

from ledgerprobe.ledger.cost import PER_ELEMENT
from ledgerprobe.ledger.launch import INDEX_DTYPES, Experts
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.store.records.model import ExpertLayer
from ledgerprobe.store.records.program import Extent, ObservedLaunch, Operand

_UP = re.compile(r"\.(w13|w1|w3_w1|gate_up)\w*$")
_DOWN = re.compile(r"\.(w2|down)\w*$")
_NO_MATRIX = re.compile(r"(scale|scaling|bias|zero|g_idx|alpha)\w*$")

_Stack = tuple[Operand, Extent]


def experts_of(
    launch: ObservedLaunch, extents: Sequence[Extent], terms: Sequence[str], model: ModelIndex
) -> Experts | None:
    operands = list(zip(launch.operands, extents, strict=True))
    stacks = [(o, e) for o, e in operands if model.is_weight(o) and len(e.shape) > 1 and e.elements]
    if not stacks or not {"moe", "lora"} & set(terms):
        return None
    if "lora" in terms:
        return _adapters(stacks, max((e.shape for o, e in operands if model.is_weight(o)), key=len))
    if layer := model.expert_layer(stacks[0][0]):
        return _of_layer(layer, stacks, "activation" in terms)
    if not any(len(extent.shape) > 2 for _, extent in stacks):
        return None
    # A model that does not describe its experts may still show the choices, as a table of tokens by experts.
    count = stacks[0][1].shape[0]
    indices = (extent.shape for operand, extent in operands if operand.dtype in INDEX_DTYPES and not operand.tensor)
    choices = (min(shape[1], count) for shape in indices if len(shape) == 2)
    return Experts(count, count, next(choices, None), _bytes_of(stacks) // count, _flops_by_shape(stacks))


def _of_layer(layer: ExpertLayer, stacks: list[_Stack], activates: bool) -> Experts | None:
    """FLOPs come from the model's sizes, as the stored weights may be packed and padded."""
    matrices = [operand.tensor or "" for operand, _ in stacks if not _NO_MATRIX.search(operand.tensor or "")]
    has_up, has_down = (any(map(stack.search, matrices)) for stack in (_UP, _DOWN))
    flops = 2 * layer.hidden * layer.width * (has_up * (1 + layer.gated) + has_down)
    if activates or (has_up and has_down):
        flops += PER_ELEMENT["activation"] * layer.width
    known = flops if has_up or has_down or not matrices else None
    bytes_each = _bytes_of(stacks) // layer.held_experts
    return Experts(layer.experts, layer.held_experts, layer.per_token, bytes_each, known, layer.shared, layer.replicas)


def _adapters(stacks: list[_Stack], shape: tuple[int, ...]) -> Experts:
    """A stack has a slot for each adapter, and a token takes one. A mixture's has every expert in each slot."""
    slots = math.prod(shape[:-2])
    flops = 2 * sum(extent.elements for _, extent in stacks) // slots
    return Experts(slots, slots, 1 if slots == shape[0] else None, _bytes_of(stacks) // slots, flops)


def _bytes_of(stacks: list[_Stack]) -> int:
    return sum(operand.item_bytes * extent.elements for operand, extent in stacks)


def _flops_by_shape(stacks: list[_Stack]) -> int | None:
    """A launch that takes both stacks also does the activation between."""
    if any(is_packed(operand) for operand, _ in stacks):
        return None
    matrices = sorted((extent.shape[1:] for _, extent in stacks if len(extent.shape) > 2), key=math.prod)
    activated = 0
    if len(matrices) == 2:
        # The gate and up stack is twice as large in just that dimension, whichever way round they are stored.
        down, up = matrices
        activated = next((size for size in down if sorted(up) == sorted((2 * size, math.prod(down) // size))), 0)
    return 2 * sum(map(math.prod, matrices)) + PER_ELEMENT["activation"] * activated


def is_packed(operand: Operand) -> bool:
    """Nothing then says how tightly."""
    return "float" not in operand.dtype or "e2m1" in operand.dtype
