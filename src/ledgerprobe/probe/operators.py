"""Reads a dispatched operator's schema: whether it does work, and what it reads and writes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ledgerprobe.ledger.program import Access, Kind
from ledgerprobe.probe.tensors import has_memory

_ALLOCATIONS = frozenset(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided", "resize_")
)
# Others are told from their results; these are the commonest, and never copy.
_VIEWS = frozenset(
    f"aten::{name}"
    for name in (
        "view", "t", "transpose", "permute", "slice", "select", "split", "split_with_sizes", "chunk", "unbind",
        "expand", "unsqueeze", "squeeze", "as_strided", "alias", "detach",
    )
)  # fmt: skip


Use = tuple[
    str, torch.Tensor, Access, bool
]  # an operand's argument, and whether it is reached only by computed indices
Described = tuple[str, Kind, str | None, list[Use]]  # name, kind, code and operands; none if the call did no work
Describe = Callable[[Sequence[Any], Mapping[str, Any], Any], Described]  # from a call's arguments and result


class Operator(NamedTuple):
    name: str
    arguments: tuple[tuple[int, str, Access], ...]  # those that can hold tensors, with their positions
    never_launches: bool
    is_wrapper: bool

    def launch(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Described:
        uses: list[Use] = []
        works, count = self.name == "c10d::send", len(args)
        for index, name, access in self.arguments:
            value = args[index] if index < count else kwargs.get(name)
            for tensor in () if value is None else tensors_in(value):
                uses.append((name, tensor, access, False))
                works |= access != "read"
        given, uses = len(uses), with_results(uses, result)
        return self.name, "operator", None, uses if works or len(uses) > given else []

    def opaque_launch(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Described:
        name, kind, code, uses = self.launch(args, kwargs, result)
        return name, kind, code, uses if any(access != "read" and t.numel() for _, t, access, _ in uses) else []


@cache
def describe(overload: Any) -> Operator:
    schema = overload._schema
    return Operator(
        schema.name,
        tuple(
            (at, a.name, _access(schema.name, a)) for at, a in enumerate(schema.arguments) if "Tensor" in str(a.type)
        ),
        never_launches=schema.name in _ALLOCATIONS | _VIEWS or torch.Tag.inplace_view in overload.tags,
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


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value] if has_memory(value) else []
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def with_results(uses: list[Use], result: Any) -> list[Use]:
    """Adds the results that are not views of an operand."""
    # A no-op `to` and a copying `reshape` look alike in their schemas; only the storage tells them apart.
    made: list[Use] = []
    for tensor in tensors_in(result):
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        for use in uses:
            # An engine's weak reference is a new storage at the same address.
            if use[1].untyped_storage() is storage or (address and use[1].data_ptr() == address):
                break
        else:
            made.append(("result", tensor, "write", False))
    return uses + made
