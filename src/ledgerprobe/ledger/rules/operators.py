"""What the rule table says of an operator, of its operands and of the model's tensors."""

import re
from functools import cache, partial

from ledgerprobe.ledger.rules.kernels import KernelRules
from ledgerprobe.ledger.rules.table import RULES, OperatorSignature, Touch
from ledgerprobe.store.records.model import NamedTensor
from ledgerprobe.store.records.program import ObservedLaunch, Operand

_NAMES = KernelRules()


@cache
def matches(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None


@cache
def operator_terms(name: str) -> frozenset[str]:
    return _NAMES.family(name).terms


def is_product(name: str) -> bool:
    return "gemm" in operator_terms(name) or _NAMES.family(name).shape == "G"


def is_attention(name: str) -> bool:
    """Not what only gathers or joins its operands."""
    return "attention" in operator_terms(name) and _NAMES.family(name).shape != "g"


@cache
def tensor_terms(tensor: NamedTensor) -> frozenset[str]:
    matching = (rule.terms for rule in RULES.tensors if matches(rule.name, f"{tensor.names[0]} {tensor.owner}"))
    return frozenset() if is_attention_scale(tensor) else next(matching, frozenset())


def is_attention_scale(tensor: NamedTensor) -> bool:
    return matches(RULES.attention_scales, tensor.names[0])


is_quantising_product = partial(matches, RULES.quantising_products)
is_weight_copy = partial(matches, RULES.weight_copies)
is_copy = partial(matches, RULES.copies)
is_layout_copy = partial(matches, RULES.layout_copies)
is_addition = partial(matches, RULES.additions)


def touch(launch: ObservedLaunch, operand: Operand) -> Touch:
    if launch.kind == "compiled":
        return "rows" if operand.indirect else "all"
    return _touch_by_name(launch.name, operand.argument)


@cache
def _touch_by_name(name: str, argument: str) -> Touch:
    matching = (rule for rule in RULES.operands if matches(rule.name, name) and matches(rule.argument, argument))
    return next((rule.touch for rule in matching), "all")


@cache
def signature_of(operator: str) -> OperatorSignature | None:
    return next((rule for rule in RULES.signatures if matches(rule.operator, operator)), None)
