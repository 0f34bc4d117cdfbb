"""Loads rules.toml and answers from it."""

import re
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

from ledgerprobe.ledger.model import NamedTensor
from ledgerprobe.ledger.program import Launch, Operand

Touch = Literal[
    "all", "none", "read", "written", "output", "gathered", "rows", "filled_rows", "scattered", "tokens", "requests"
]


class _NameRule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    terms: frozenset[str]


class _OperandRule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    argument: str
    touch: Touch


class PositionRule(msgspec.Struct, forbid_unknown_fields=True):
    term: str
    after: frozenset[str] | None = None
    before: frozenset[str] | None = None
    after_any: frozenset[str] | None = None
    before_any: frozenset[str] | None = None
    copy: bool | None = None
    settles: bool = False
    joins_next: bool = False

    def holds(self, earlier: list[frozenset[str]], later: list[frozenset[str]], is_copy: bool) -> bool:
        sides = ((earlier, self.after, self.after_any), (later, self.before, self.before_any))
        return self.copy in (None, is_copy) and all(
            (of_all is None or (bool(side) and all(terms & of_all for terms in side)))
            and (of_one is None or any(terms & of_one for terms in side))
            for side, of_all, of_one in sides
        )


class _Rules(msgspec.Struct, forbid_unknown_fields=True):
    copies: str
    layout_copies: str
    additions: str
    attention_scales: str
    quantising_products: str
    softmaxes: str
    operators: list[_NameRule]
    tensors: list[_NameRule]
    positions: list[PositionRule]
    operands: list[_OperandRule]


_RULES = msgspec.toml.decode(files(__package__).joinpath("rules.toml").read_bytes(), type=_Rules)
POSITIONS = _RULES.positions


def _matches(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None


def _first(rules: list[_NameRule], text: str) -> frozenset[str]:
    return next((rule.terms for rule in rules if _matches(rule.name, text)), frozenset())


@cache
def operator_terms(name: str) -> frozenset[str]:
    return _first(_RULES.operators, name)


@cache
def tensor_terms(tensor: NamedTensor) -> frozenset[str]:
    return frozenset() if is_attention_scale(tensor) else _first(_RULES.tensors, f"{tensor.names[0]} {tensor.owner}")


def is_attention_scale(tensor: NamedTensor) -> bool:
    return _matches(_RULES.attention_scales, tensor.names[0])


@cache
def is_quantising_product(name: str) -> bool:
    return _matches(_RULES.quantising_products, name)


@cache
def is_copy(name: str) -> bool:
    return _matches(_RULES.copies, name)


@cache
def is_layout_copy(name: str) -> bool:
    return _matches(_RULES.layout_copies, name)


@cache
def is_addition(name: str) -> bool:
    return _matches(_RULES.additions, name)


@cache
def is_softmax(name: str) -> bool:
    return _matches(_RULES.softmaxes, name)


def touch(launch: Launch, operand: Operand) -> Touch:
    if launch.kind == "compiled":
        return "rows" if operand.indirect else "all"
    return _touch_by_name(launch.name, operand.argument)


@cache
def _touch_by_name(name: str, argument: str) -> Touch:
    matching = (rule for rule in _RULES.operands if _matches(rule.name, name) and _matches(rule.argument, argument))
    return next((rule.touch for rule in matching), "all")
