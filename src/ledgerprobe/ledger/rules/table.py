"""Loads rules.toml, which explains each field, and the rules of each adapter."""

import re
import sys
from importlib.resources import files
from pathlib import Path
from typing import Literal

import msgspec

from ledgerprobe.engines import installed_profiles
from ledgerprobe.ledger.figures import TERMS

Terms = frozenset[str]
Touch = Literal[
    "all", "none", "read", "written", "output", "gathered", "rows", "filled_rows", "scattered",
    "tokens", "requests", "reduced",
]  # fmt: skip


class NameRule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    template: str = ""
    terms: frozenset[str] = frozenset()
    shape: str = ""

    def check(self) -> None:
        """For rules from elsewhere. Raises re.error or ValueError."""
        re.compile(self.name), re.compile(self.template)
        if unknown := self.terms - set(TERMS):
            raise ValueError(f"{min(unknown)!r} is not a term; the terms are {', '.join(TERMS)}")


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
    name: str = ""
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
    weight_copies: str
    quantising_products: str
    kernels: list[NameRule]
    besides: list[NameRule]
    idioms: list[Idiom]
    signatures: list[OperatorSignature]
    tensors: list[NameRule]
    positions: list[PositionRule]
    operands: list[_OperandRule]


class _AdaptersRules(msgspec.Struct, forbid_unknown_fields=True):
    kernels: list[NameRule] = []
    signatures: list[OperatorSignature] = []
    tensors: list[NameRule] = []
    operands: list[_OperandRule] = []


def _read_adapters_rules(path: Path) -> _AdaptersRules:
    try:
        rules = msgspec.toml.decode(path.read_bytes(), type=_AdaptersRules)
        for rule in (*rules.kernels, *rules.tensors):
            rule.check()
        of_operands = (pattern for rule in rules.operands for pattern in (rule.name, rule.argument))
        for pattern in (*of_operands, *(rule.operator for rule in rules.signatures)):
            re.compile(pattern)
    except (OSError, ValueError, msgspec.DecodeError, re.error) as error:
        print(f"ledgerprobe: the rules in {path} are left out: {error}", file=sys.stderr)
        return _AdaptersRules()
    return rules


def _load_table() -> _RuleTable:
    """Every adapter's rules hold for every run, since a recording need not say which engine made it."""
    table = msgspec.toml.decode(files(__package__).joinpath("rules.toml").read_bytes(), type=_RuleTable)
    for path in reversed([profile.rules for profile in installed_profiles() if profile.rules]):
        for name, rules in msgspec.structs.asdict(_read_adapters_rules(path)).items():
            getattr(table, name)[:0] = rules
    return table


RULES = _load_table()
