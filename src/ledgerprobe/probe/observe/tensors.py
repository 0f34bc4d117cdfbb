"""Finds which of a model's tensors an operand lies in, by address. Keeps no tensor alive."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from ledgerprobe.store.records.model import DRAFTER, NUMBERED, NamedTensor, TensorKind, encoders_of, stack_of_layers
from ledgerprobe.store.records.program import Segment


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _address_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + elements_spanned(tensor.shape, tensor.stride()) * tensor.element_size()


def _has_memory(value: object) -> bool:
    """False for sparse, meta and wrapper tensors, which have no address of their own."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if _has_memory(value) else []


def fresh_results(values: Sequence[Any], result: Any) -> list[torch.Tensor]:
    """The results that are not views of a value."""
    given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(values)}
    return [tensor for tensor in tensors_in(result) if tensor.untyped_storage().data_ptr() not in given]


def _held_by(
    module: torch.nn.Module, cache_attribute: str, pooled: Iterable[Any], weights: Mapping[str, Any]
) -> Iterator[tuple[str, TensorKind, Any]]:
    for name, value in (*module._parameters.items(), *weights.items()):
        yield name, "parameter", value
    # Weight processing leaves packed copies and scales in plain attributes.
    for name, value in (*module._buffers.items(), *vars(module).items()):
        for item in value if isinstance(value, list | tuple) else (value,):
            yield name, "cache" if name == cache_attribute else "buffer", item
    for tensor in pooled:
        yield cache_attribute, "cache", tensor


class TensorMap:
    def __init__(
        self,
        model: torch.nn.Module,
        cache_attribute: str = "",
        pooled_caches: Mapping[str, Any] | None = None,
        other_weights: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """A module keeps its KV cache in `cache_attribute`, or else `pooled_caches` has it under the module's name."""
        found: dict[tuple[int, int], NamedTensor] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            pooled = tensors_in((pooled_caches or {}).get(path))
            for attribute, kind, tensor in _held_by(
                module, cache_attribute, pooled, (other_weights or {}).get(path, {})
            ):
                if _has_memory(tensor) and tensor.numel():
                    new = NamedTensor((), type(module).__name__, kind, tensor.numel() * tensor.element_size())
                    entry = found.get(span := _address_range(tensor), new)
                    entry = entry._replace(names=(*entry.names, f"{path}.{attribute}".lstrip(".")))
                    found[span] = entry._replace(kind=kind) if kind == "parameter" else entry

        self._starts: list[int] = []
        self._ends: list[int] = []
        self._names: list[str] = []
        for (start, end), entry in sorted(found.items(), key=lambda item: (item[0][0], -item[0][1])):
            if self._ends and end <= self._ends[-1]:  # a view inside another tensor goes by that one's name
                del found[start, end]
                continue
            self._starts.append(start)
            self._ends.append(end)
            self._names.append(entry.names[0])
        self.tensors = tuple(found.values())

    @cached_property
    def passes_by_weight(self) -> dict[str, Segment]:
        """The parameters of the layers, of a drafter and of an encoder, each with the pass that reads it."""
        stack, passes = stack_of_layers(self.tensors), dict[str, Segment]()
        encoders = encoders_of(self.tensors)
        for name in (tensor.names[0] for tensor in self.tensors if tensor.kind == "parameter"):
            numbered = NUMBERED.match(name)
            if numbered and numbered["stack"] == stack:
                passes[name] = "forward"
            elif name.startswith(DRAFTER):
                passes[name] = "draft"
            elif name.startswith(encoders):
                passes[name] = "encoder"
        return passes

    def name_at(self, address: int) -> str | None:
        index = bisect_right(self._starts, address) - 1
        return self._names[index] if index >= 0 and address < self._ends[index] else None
