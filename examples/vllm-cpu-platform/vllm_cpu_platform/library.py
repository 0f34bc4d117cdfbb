"""Registration of plain PyTorch functions as operators of vLLM's `_C` namespace."""

from collections.abc import Callable
from typing import TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., object])
_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def operator(signature: str, name: str | None = None) -> Callable[[_Function], _Function]:
    """Define `_C::<function name>` with this signature. `Tensor!` marks what it writes."""

    def register(function: _Function) -> _Function:
        operator_name = name or function.__name__
        _LIBRARY.define(operator_name + signature)
        # An operator with no tensor argument has no device to dispatch on.
        has_tensors = "Tensor" in signature.partition("->")[0]
        _LIBRARY.impl(operator_name, function, "CPU" if has_tensors else "CompositeExplicitAutograd")
        return function

    return register


def refuse(operator_name: str, **options: object) -> None:
    """Raise if one of these options is in use, since ignoring it would give wrong results."""
    for option, in_use in options.items():
        if in_use:
            raise NotImplementedError(f"vllm-cpu-platform: {operator_name} does not support {option}")
