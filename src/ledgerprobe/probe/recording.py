"""Collects the launches of one observed segment."""

import math

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ledgerprobe.ledger.program import Extent, Launch, Operand
from ledgerprobe.probe.operators import Use
from ledgerprobe.probe.tensors import TensorMap, address_range


class Recording:
    def __init__(self, tensors: TensorMap, device_type: str) -> None:
        self.launches: list[Launch] = []
        self.extents: dict[Extent, int] = {}
        self.operands: list[int] = []
        self.disturbed = False  # something compiled, so the calls seen are not the program's
        self._tensors = tensors
        self._device_type = device_type
        # A weak reference frees the memory as usual, but keeps the storage's identity from being reused.
        self._buffers: dict[int, tuple[int, StorageWeakRef]] = {}

    def add(self, launch: Launch, uses: list[Use]) -> bool:
        """Add `launch`, with these uses as its operands, unless it is host work beside an accelerator."""
        uses = [use for use in uses if use.tensor.device.type == self._device_type]
        if not uses:
            return False
        operands = tuple(self._operand(use) for use in uses)
        for index, use in enumerate(uses):
            repeated = any(
                _covers(uses[at].tensor, use.tensor, earlier=at < index)
                for at, other in enumerate(operands)
                if at != index and other.buffer == operands[index].buffer and other.access == use.access
            )
            extent = Extent(tuple(use.tensor.shape), 0 if repeated else _distinct_elements(use.tensor))
            self.operands.append(self.extents.setdefault(extent, len(self.extents)))
        self.launches.append(launch._replace(operands=operands))
        return True

    def _operand(self, use: Use) -> Operand:
        tensor = use.tensor
        storage = tensor.untyped_storage()
        if storage._cdata not in self._buffers:
            self._buffers[storage._cdata] = (len(self._buffers), StorageWeakRef(storage))
        return Operand(
            use.argument,
            str(tensor.dtype).removeprefix("torch."),
            tensor.element_size(),
            use.access,
            self._buffers[storage._cdata][0],
            self._tensors.name_at(tensor.data_ptr()),
            use.indirect,
        )


def _distinct_elements(tensor: torch.Tensor) -> int:
    if not tensor.numel():
        return 0
    return math.prod(length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _covers(outer: torch.Tensor, inner: torch.Tensor, earlier: bool) -> bool:
    """Whether `outer` holds every element of `inner`. Of two equal views, the earlier covers the later."""
    (start, end), (inner_start, inner_end) = address_range(outer), address_range(inner)
    if (start, end) == (inner_start, inner_end) and _distinct_elements(outer) == _distinct_elements(inner):
        return earlier
    has_no_gaps = bool(_distinct_elements(outer) * outer.element_size() == end - start)
    return has_no_gaps and start <= inner_start and inner_end <= end
