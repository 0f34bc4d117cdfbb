"""Gets undefined tensors in an operator's result past the observer.

A native operator may return a `Tensor[]` with undefined tensors in it, as FlashAttention 3 does when it does not split.
Python sees those as None, and PyTorch cannot turn such a list back when a dispatch mode returns it. So the observer
returns a placeholder for each, and a wrapper on the calling side puts None back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from ledgerprobe.probe.patches import Patches

_PLACEHOLDER = torch.empty(0, device="cpu")


def with_placeholders(result: Any) -> Any:
    return _replace_in_lists(result, None, _PLACEHOLDER)


def restore_for_callers(patches: Patches) -> None:
    """On the classes, as an engine may load an operator's library in the middle of an observation."""
    for operator_class in (torch._ops.OpOverloadPacket, torch._ops.OpOverload):
        patches.wrap(operator_class, "__call__", _restoring)


def _restoring(call: Callable[..., Any]) -> Callable[..., Any]:
    def restored(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(operator, *args, **kwargs)
        return _replace_in_lists(result, _PLACEHOLDER, None) if type(result) in (list, tuple) else result

    skip_code(restored.__code__)  # after a graph break, Dynamo would compile it
    return restored


def _replace_in_lists(result: Any, old: Any, new: Any) -> Any:
    if type(result) is list:
        return [new if item is old else _replace_in_lists(item, old, new) for item in result]
    if type(result) is tuple:  # of several results, among which None passes as it is
        return tuple([_replace_in_lists(item, old, new) for item in result])
    return result


skip_code(_replace_in_lists.__code__)
