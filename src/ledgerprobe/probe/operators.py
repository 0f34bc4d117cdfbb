"""Reads a dispatched operator's schema: whether it does work, and what it reads and writes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ledgerprobe.ledger.program import Access
from ledgerprobe.probe.tensors import has_memory

_ALLOCATIONS = frozenset(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided", "resize_")
)


class Use(NamedTuple):
    argument: str
    tensor: torch.Tensor
    access: Access
    indirect: bool = False


class Operator(NamedTuple):
    name: str
    arguments: tuple[tuple[str, Access], ...]
    never_launches: bool
    is_wrapper: bool


@cache
def describe(overload: Any) -> Operator:
    schema = overload._schema
    return Operator(
        schema.name,
        tuple((argument.name, _access(schema.name, argument)) for argument in schema.arguments),
        never_launches=schema.name in _ALLOCATIONS or torch.Tag.inplace_view in overload.tags,
        is_wrapper=_is_wrapper(overload),
    )


def _access(operator: str, argument: Any) -> Access:
    if argument.is_out:
        return "write"
    if operator.startswith("c10d::"):  # collectives write their operands without saying so
        return "read" if argument.name.startswith("input") or operator == "c10d::send" else "mutate"
    return "mutate" if argument.alias_info and argument.alias_info.is_write else "read"


def _is_wrapper(overload: Any) -> bool:
    """An operator with a Python body, unless it belongs to PyTorch or to a kernel library such as `_C`."""
    namespace = overload.namespace
    if namespace in ("aten", "prim", "c10d") or namespace.startswith("_"):
        return False
    prefix = f"{namespace}/{overload.name().partition('::')[2]}/"
    bodies = (f"{prefix}{key}" for key in ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"))
    return any(body in torch.library._impls for body in bodies)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif has_memory(value):
        yield value


def uses_of(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> list[Use]:
    """The operands of a call that did work, or nothing for a view or a query."""
    uses = [
        Use(name, tensor, access)
        for index, (name, access) in enumerate(operator.arguments)
        for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(name))
    ]
    # A no-op `to` and a copying `reshape` look alike in their schemas; only the storage tells them apart.
    given = {use.tensor.untyped_storage()._cdata for use in uses}
    made = [tensor for tensor in tensors_in(result) if tensor.untyped_storage()._cdata not in given]
    if made or operator.name == "c10d::send" or any(use.access != "read" for use in uses):
        return uses + [Use("result", tensor, "write") for tensor in made]
    return []
