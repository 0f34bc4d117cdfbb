"""Bytes and FLOPs of a traced operator call, from the shapes of its arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ledgerprobe.attribution.costs.flops import values_per_element
from ledgerprobe.attribution.rules.operators import signature_of
from ledgerprobe.attribution.rules.table import OperatorSignature
from ledgerprobe.ledger.trace import Activity, Argument


class CallCost(NamedTuple):
    weight_bytes: int = 0
    activation_bytes: int = 0
    kv_bytes: int = 0
    flops: int | None = None


def call_cost(activity: Activity, terms: Sequence[str]) -> CallCost | None:
    """None where the arguments were not recorded, or do not say enough."""
    arguments = activity.arguments
    if not (arguments and activity.operators):
        return None
    if activity.operators[-1].startswith("triton_"):
        return _cost(arguments, _compiled_uses(arguments), None, terms)
    signature = signature_of(activity.operators[-1])
    if signature is None:
        return None
    uses = signature.uses.removesuffix("*").ljust(len(arguments), "r" if signature.uses.endswith("*") else "-")
    if "attn_proj" in terms and uses.startswith("rr") and signature.result == "product":
        uses = "rW" + uses[2:]  # latent attention multiplies each head by its own weights
    if signature.result == "product" and len(arguments) > uses.index("w") + 1:
        uses = uses.replace("w", "-")  # scales follow the operands, not a result
    return _cost(arguments, uses[: len(arguments)], signature, terms)


def cache_bytes_per_token(activity: Activity) -> int | None:
    """From a KV write's arguments: keys, values, and the caches."""
    cost = call_cost(activity, ("kv_write",))
    rows = activity.arguments[0].shape[0] if activity.arguments and activity.arguments[0].shape else 0
    return cost.kv_bytes // rows if cost and cost.kv_bytes and rows else None


def _is_index(argument: Argument) -> bool:
    return argument.dtype in ("int32", "int64")


def _size(argument: Argument) -> int:
    return argument.elements * argument.item_bytes


def _compiled_uses(arguments: Sequence[Argument]) -> str:
    """Inductor lists its outputs too. Beside an index, a lone tensor with more rows than that is a table."""
    rows = max((argument.elements for argument in arguments if _is_index(argument)), default=None)
    shapes = [argument.shape for argument in arguments]
    return "".join(
        "t" if rows and len(shape) == 2 and shape[0] > rows and shapes.count(shape) == 1 else "r" for shape in shapes
    )


def _cost(
    arguments: Sequence[Argument], uses: str, signature: OperatorSignature | None, terms: Sequence[str]
) -> CallCost:
    pairs = list(zip(arguments, uses, strict=True))
    indices = [argument for argument in arguments if _is_index(argument)]
    result = signature.result if signature else None
    weight = activation = kv = 0
    for argument, use in pairs:
        size = _size(argument)
        if use == "t" and indices:
            taken = math.prod(indices[0].shape)
            size = argument.item_bytes * (taken if result == "index" else taken * math.prod(argument.shape[1:]))
            activation += size * (result in ("rows", "index") and "w" not in uses)
        if use == "k":
            kv += arguments[uses[: pairs.index((argument, use))].count("k")].elements * argument.item_bytes
        elif use == "W" or _is_weight(argument, use, terms):
            weight += size
        elif use != "-":
            activation += size * (2 if use == "m" else 1)

    factors = [argument for argument, use in pairs if use in "rW" and len(argument.shape) > 1][:2]
    flops = None
    if len(factors) == 2 and (result == "product" or (signature and signature.operator.endswith("mm$"))):
        written = next((argument.elements for argument, use in pairs if use == "w"), None)
        outputs = written or math.prod(factors[0].shape[:-1]) * factors[1].shape[-1]
        flops = (
            2
            * outputs
            * factors[0].shape[-1]
            * values_per_element(signature.operator if signature else "", factors[0].dtype)
        )
        activation += 0 if written else outputs * max(factors[0].item_bytes, 2)
    elif "w" not in uses:
        activation += _result_bytes(result, arguments)
    return CallCost(weight, activation, kv, flops)


def _is_weight(argument: Argument, use: str, terms: Sequence[str]) -> bool:
    if use == "t":
        return "embedding" in terms
    return use == "r" and "norm" in terms and len(argument.shape) == 1 and not _is_index(argument)


def _result_bytes(result: str | None, arguments: Sequence[Argument]) -> int:
    if result == "first":
        return _size(arguments[0])
    if result == "sum":
        return sum(map(_size, arguments))
    if result == "broadcast":
        rank = max(len(argument.shape) for argument in arguments)
        shape = map(max, zip(*((1,) * (rank - len(a.shape)) + a.shape for a in arguments), strict=True))
        return math.prod(shape) * max(a.item_bytes for a in arguments if a.shape or not rank)
    return 0
