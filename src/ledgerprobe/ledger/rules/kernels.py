"""What a name says of a kernel or an operator, by the rule table and a user's additions."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ledgerprobe.cpu_limit import OverCpuLimit, cpu_limit
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.rules.table import RULES, NameRule

_RETURN_TYPE = re.compile(r"^(?:void |(?:std::)?enable_if<.*?>::type )")
_ANONYMOUS = re.compile(r"\(anonymous namespace\)::|<unnamed>::")
_MANGLED_ANONYMOUS = "_GLOBAL__N_"
_MANGLED_PART = re.compile(r"L?(\d+)")
_LONGEST_NAME_SEARCHED = 8192
_SECONDS_FOR_A_RULE = 2


class _UserRules(msgspec.Struct, forbid_unknown_fields=True):
    kernels: list[NameRule] = []


class KernelFamily(NamedTuple):
    terms: frozenset[str] = frozenset()
    shape: str = ""


class KernelRules:
    def __init__(self, users_toml: str = "") -> None:
        """Raises ValueError, with the cause, if the user's rules cannot be used."""
        try:
            users = msgspec.toml.decode(users_toml, type=_UserRules).kernels
            for rule in users:
                rule.check()
        except (msgspec.DecodeError, re.error, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from error
        self._users = users
        self._unused = list(users)
        self._known: dict[str, KernelFamily] = {}

    def family(self, name: str) -> KernelFamily:
        if name not in self._known:
            function, whole = function_name(name), name[:_LONGEST_NAME_SEARCHED]
            own = function.rpartition("::")[2]
            ours = (rule for rule in RULES.kernels if _matches(rule, function if "::" in rule.name else own, whole))
            first = self._users_rule(function, whole) or next(ours, None)
            self._unused = [rule for rule in self._unused if rule is not first]
            besides = [] if first in self._users else [r.terms for r in RULES.besides if re.search(r.name, own)]
            self._known[name] = KernelFamily(first.terms.union(*besides), first.shape) if first else KernelFamily()
        return self._known[name]

    def _users_rule(self, function: str, whole: str) -> NameRule | None:
        for rule in self._users:
            try:
                with cpu_limit(_SECONDS_FOR_A_RULE):
                    if _matches(rule, function, whole):
                        return rule
            except OverCpuLimit:
                raise InputError(f"your rule {rule.name!r:.80} takes too long to match {function[:80]}") from None
        return None

    def unused_patterns(self, names: Iterable[str]) -> list[str]:
        """Of the user's rules that decide none of these names, nor any that was asked about before."""
        for name in names if self._unused else ():
            self.family(name)
        return [rule.name for rule in self._unused]


def _matches(rule: NameRule, function: str, whole: str) -> bool:
    return bool(re.search(rule.name, function, re.IGNORECASE) and re.search(rule.template, whole, re.IGNORECASE))


@lru_cache(maxsize=4096)
def function_name(name: str) -> str:
    """Without its return type, template arguments and parameters, which name other things."""
    name = name[:_LONGEST_NAME_SEARCHED]
    if not name.startswith("_Z"):
        return re.split(r"[<(]", _ANONYMOUS.sub("", _RETURN_TYPE.sub("", name)))[0][:300] or name[:300]
    parts, at = [], 3 if name.startswith("_ZN") else 2
    while (length := _MANGLED_PART.match(name, at)) and len(length[1]) < 4:
        at = length.end() + int(length[1])
        parts.append(name[length.end() : at])
        if not name.startswith("_ZN"):
            break
    return "::".join(part for part in parts if not part.startswith(_MANGLED_ANONYMOUS))[:300] or name[:300]
