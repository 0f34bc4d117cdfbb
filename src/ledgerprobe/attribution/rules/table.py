"""Loads rules.toml, which explains each field."""

from importlib.resources import files
from typing import Literal

import msgspec

Touch = Literal[
    "all", "none", "read", "written", "output", "gathered", "rows", "filled_rows", "scattered", "tokens", "requests"
]


class NameRule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    template: str = ""
    terms: frozenset[str] = frozenset()
    shape: str = ""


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


class Idiom(msgspec.Struct, forbid_unknown_fields=True):
    letters: str
    terms: frozenset[str]


class OperatorSignature(msgspec.Struct, forbid_unknown_fields=True):
    operator: str
    uses: str
    result: Literal["first", "product", "rows", "index", "sum", "broadcast"] | None = None


class _RuleTable(msgspec.Struct, forbid_unknown_fields=True):
    copies: str
    layout_copies: str
    additions: str
    attention_scales: str
    quantising_products: str
    kernels: list[NameRule]
    besides: list[NameRule]
    idioms: list[Idiom]
    signatures: list[OperatorSignature]
    tensors: list[NameRule]
    positions: list[PositionRule]
    operands: list[_OperandRule]


RULES = msgspec.toml.decode(files(__package__).joinpath("rules.toml").read_bytes(), type=_RuleTable)
