"""What a launch does with its arguments, which is the same at every call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from ledgerprobe.store.records.program import Access, Kind

Parameter = tuple[str, Access, bool]  # its name, and whether it is reached only by computed indices
RESULT = -1  # in place of a parameter's position
# On an accelerator these move a value to or from the host, although they neither write a tensor nor make one.
_TRANSFERS = frozenset(f"aten::{name}" for name in ("item", "_local_scalar_dense", "is_nonzero", "lift_fresh"))


class Signature:
    """Compared by identity, so that thousands of graphs are quick to match. Take one from `signature`."""

    def __init__(
        self, name: str, kind: Kind, code: str | None, parameters: tuple[Parameter | None, ...], site: str | None = None
    ) -> None:
        self.name = name
        self.kind = kind
        self.code = code
        self.parameters = parameters  # None for one that holds no operand
        self.site = site  # the id of the call site that it was launched from
        given = [(at, parameter) for at, parameter in enumerate(parameters) if parameter]
        self.operands: list[tuple[int, Parameter]] = [*given, (RESULT, ("result", "write", False))]
        writes = any(access != "read" for _, (_, access, _) in given)
        # Any other operator works only if a result of it is no view.
        self.always_works = writes or kind != "operator" or name == "c10d::send"
        self.is_transfer = name in _TRANSFERS

    def at(self, site: str) -> "Signature":
        return signature(self.name, self.kind, self.code, self.parameters, site)


signature = cache(Signature)

Described = tuple[Signature, Sequence[Any]]  # with the values of its parameters
Describe = Callable[[Sequence[Any], Mapping[str, Any], Any], Described]  # from a call's arguments and result
Watch = Callable[[Signature | Describe, Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]  # makes the call
