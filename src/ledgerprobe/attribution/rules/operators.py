"""What the rule table says of an operator, of its operands and of the model's tensors."""

import re
from functools import cache

from ledgerprobe.attribution.rules.kernels import KernelRules
from ledgerprobe.attribution.rules.table import RULES, OperatorSignature, Touch
from ledgerprobe.ledger.model import NamedTensor
from ledgerprobe.ledger.program import Launch, Operand

_NAMES = KernelRules()


def _matches(pattern: str, text: str) -> bool:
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
    matching = (rule.terms for rule in RULES.tensors if _matches(rule.name, f"{tensor.names[0]} {tensor.owner}"))
    return frozenset() if is_attention_scale(tensor) else next(matching, frozenset())


def is_attention_scale(tensor: NamedTensor) -> bool:
    return _matches(RULES.attention_scales, tensor.names[0])


@cache
def is_quantising_product(name: str) -> bool:
    return _matches(RULES.quantising_products, name)


@cache
def is_copy(name: str) -> bool:
    return _matches(RULES.copies, name)


@cache
def is_layout_copy(name: str) -> bool:
    return _matches(RULES.layout_copies, name)


@cache
def is_addition(name: str) -> bool:
    return _matches(RULES.additions, name)


def touch(launch: Launch, operand: Operand) -> Touch:
    if launch.kind == "compiled":
        return "rows" if operand.indirect else "all"
    return _touch_by_name(launch.name, operand.argument)


@cache
def _touch_by_name(name: str, argument: str) -> Touch:
    matching = (rule for rule in RULES.operands if _matches(rule.name, name) and _matches(rule.argument, argument))
    return next((rule.touch for rule in matching), "all")


@cache
def signature_of(operator: str) -> OperatorSignature | None:
    return next((rule for rule in RULES.signatures if _matches(rule.operator, operator)), None)
