"""What a launch does with its arguments, which is the same at every call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from ledgerprobe.ledger.program import Access, Kind

Parameter = tuple[str, Access, bool]  # its name, and whether it is reached only by computed indices
RESULT: Parameter = ("result", "write", False)


class Signature:
    """Compared by identity, so that thousands of graphs are quick to match. Take one from `signature`."""

    __slots__ = ("always_works", "code", "kind", "name", "parameters")

    def __init__(self, name: str, kind: Kind, code: str | None, parameters: tuple[Parameter | None, ...]) -> None:
        self.name = name
        self.kind = kind
        self.code = code
        self.parameters = parameters  # None for one that holds no operand
        # Any other operator works only if a result of it is no view.
        writes = any(parameter[1] != "read" for parameter in parameters if parameter)
        self.always_works = writes or kind != "operator" or name == "c10d::send"


signature = cache(Signature)

Described = tuple[Signature, Sequence[Any]]  # with the values of its parameters
Describe = Callable[[Sequence[Any], Mapping[str, Any], Any], Described]  # from a call's arguments and result
