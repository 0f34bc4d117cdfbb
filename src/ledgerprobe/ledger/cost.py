"""The cost model: what a launch reads, writes and multiplies, whichever source it comes from."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from ledgerprobe.ledger.detail import Charge
from ledgerprobe.ledger.figures import Figures
from ledgerprobe.ledger.launch import Experts, Launch, SizedOperand, StepRates

# FLOPs follow the term and not the operators, so that every engine gives the same.
PER_ELEMENT = {"norm": 4, "residual": 1, "rope": 3, "activation": 5}
_CACHE_IS_USED_BY = ("tokens of context", "new tokens", "requests' states")


class Sizes(Protocol):
    """Sums over the steps in which a launch ran. None is unknown."""

    @property
    def tokens(self) -> int | None: ...
    @property
    def padded_tokens(self) -> int | None: ...
    @property
    def requests(self) -> int | None: ...
    @property
    def context_tokens(self) -> Mapping[int, int | None]: ...  # by window
    @property
    def context_pairs(self) -> Mapping[int, int | None]: ...
    @property
    def by_tokens(self) -> Mapping[int, int]: ...  # how many steps had each number of padded tokens


class OperandCost(NamedTuple):
    """The part of a launch's cost that follows from its operands' sizes."""

    weight_bytes: int
    activation_bytes: int
    kv_bytes: int
    flops: int | None = None


def cost(launch: Launch, sizes: Sizes, basis: str, fitted: OperandCost | None = None) -> Figures:
    """Gives the launch's bytes, with that basis, and its FLOPs. A figure that is unknown is left out.

    A live run sums many steps whose operands differ. It gives their `fitted` sum in place of the launch's own.
    """
    own, rates = fitted or operand_cost(launch), launch.rates
    flops = own.flops
    if flops and launch.is_padded and sizes.tokens is not None and sizes.padded_tokens:
        flops = flops * sizes.tokens // sizes.padded_tokens
    arithmetic = (
        (rates.flops_per_pair, sizes.context_pairs.get(rates.window, 0)),
        (rates.flops_per_token, sizes.tokens),
    )
    figures = Figures()
    for column, value in (
        ("weight_bytes", None if "weight" in launch.unsized else own.weight_bytes),
        ("activation_bytes", None if "activation" in launch.unsized else own.activation_bytes),
        ("kv_bytes", None if "kv" in launch.unsized else _plus(own.kv_bytes, _cache_use(rates, sizes))),
    ):
        if value is not None:
            figures.values[column], figures.basis[column] = value, basis
    if (flops := _plus(flops, arithmetic)) is not None:
        figures.values["flops"] = flops
    if launch.experts and "weight_bytes" in figures.values:
        _add_experts(figures, launch.experts, sizes.by_tokens)
    return figures


def operand_cost(launch: Launch, tokens: int = 0, requests: int = 0) -> OperandCost:
    """The step's sizes matter only to an operand of which a launch touches an element for each token or request."""
    moved = dict.fromkeys(("weight", "activation", "kv"), 0.0)
    for operand, touched in zip(launch.operands, touched_elements(launch, tokens, requests), strict=True):
        moved[operand.role] += operand.item_bytes * touched
    return OperandCost(round(moved["weight"]), round(moved["activation"]), round(moved["kv"]), launch.flops)


def touched_elements(launch: Launch, tokens: int = 0, requests: int = 0) -> list[float]:
    """Of each operand. An element that is read and written counts twice."""
    operands, touched = launch.operands, []
    for at, operand in enumerate(operands):
        if operand.touch == "all":
            touched.append(2 * operand.elements if operand.access == "mutate" else operand.elements)
        else:
            touched.append(_touched_part(operand, (*operands[:at], *operands[at + 1 :]), tokens, requests))
    return touched


def charges_of(launch: Launch, sizes: Sizes) -> Iterator[Charge]:
    """What `cost` adds to the operands' bytes, part by part."""
    for what, (each, times) in zip(_CACHE_IS_USED_BY, _cache_use(launch.rates, sizes), strict=True):
        if each and times is not None:
            yield Charge("kv", what, times, each)
    if experts := launch.experts:
        read = 0.0
        for tokens, steps in sizes.by_tokens.items():
            read += steps * _experts_read(experts, tokens * experts.groups)[1]
        yield Charge("weight", f"experts or adapters read, of {experts.held}", read, experts.bytes_each)


def product_flops(operator: str, source: SizedOperand, outputs: float) -> int:
    """2MKN from the input and the output alone, which holds however the weights are packed."""
    # FP4 inputs come two to a byte, often under the dtype of a plain byte. Some FP4 products take wider inputs.
    is_fp4 = "e2m1" in source.dtype or ("float" not in source.dtype and "fp4" in operator.lower())
    return round(2 * outputs * source.shape[-1] * (2 if is_fp4 else 1))


def experts_touched(experts: int, per_token: int, tokens: int) -> tuple[int, float, int]:
    """The fewest, the number expected under uniform routing, and the most."""
    return per_token, experts * (1 - (1 - per_token / experts) ** tokens), min(experts, tokens * per_token)


def expert_flops(experts: Experts, tokens: int) -> int | None:
    if experts.per_token is None or experts.flops_each is None:
        return None
    return tokens * experts.per_token * experts.flops_each * experts.held // experts.total


def _cache_use(rates: StepRates, sizes: Sizes) -> tuple[tuple[float, int | None], ...]:
    return (
        (rates.bytes_per_context_token, sizes.context_tokens.get(rates.window, 0)),
        (rates.bytes_per_token, sizes.tokens),
        (rates.bytes_per_request, sizes.requests),
    )


def _plus(start: int | None, products: Iterable[tuple[float, int | None]]) -> int | None:
    """Adds each rate times its count. A count that is unknown matters only where its rate is not 0."""
    added: float = 0
    for rate, count in products:
        if rate:
            if count is None:
                return None
            added += rate * count
    return None if start is None else start + round(added)


def _add_experts(figures: Figures, experts: Experts, steps_by_tokens: Mapping[int, int]) -> None:
    fewest = likely = most = 0
    for tokens, steps in steps_by_tokens.items():
        at_least, expected, at_most = _experts_read(experts, tokens * experts.groups)
        fewest += steps * round(at_least * experts.bytes_each)
        likely += steps * round(expected * experts.bytes_each)
        most += steps * round(at_most * experts.bytes_each)
    figures.values["weight_bytes"] += likely
    figures.weight_spread = (likely - fewest, most - likely)
    if fewest != most:
        figures.basis["weight_bytes"] = "estimated"


def _experts_read(experts: Experts, tokens: int) -> tuple[int, float, int]:
    """On this rank: the fewest, the number expected under uniform routing, and the most."""
    if not tokens:
        return 0, 0, 0
    if experts.per_token is None:
        return 1, experts.held, experts.held
    shared, elsewhere = experts.shared, experts.total - experts.held
    fewest, likely, most = experts_touched(experts.total - shared, experts.per_token - shared, tokens)
    return (
        max(fewest + shared - elsewhere, 0),
        (likely + shared) * experts.held / experts.total,
        min(most + shared, experts.held),
    )


def _touched_part(operand: SizedOperand, others: Sequence[SizedOperand], tokens: int, requests: int) -> float:
    indices = [other.elements for other in others if other.is_index]
    directions = 2 if operand.access == "mutate" else 1
    match operand.touch if operand.elements else "none":
        case "read" | "written" | "output":
            return operand.elements
        case "reduced":
            return operand.elements * (1 + all(other.access == "read" for other in others))
        case "gathered":
            return sum(other.elements for other in others if other.access == "write")
        case "filled_rows":
            return max(indices, default=0) * math.prod(operand.shape[1:])
        case "rows":
            row = math.prod(operand.shape[1:]) if operand.is_table else 1
            return directions * (max(indices) * row if indices else operand.elements)
        case "scattered":
            return max((other.elements for other in others), default=0)
        case "tokens":
            return tokens
        case "requests":
            return requests
    return 0
