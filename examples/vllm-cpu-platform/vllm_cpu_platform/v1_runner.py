"""What vLLM 0.32's V1 model runner needs: slots in the cache, and sampling."""

from typing import Any

import torch
from torch import Tensor

from .library import operator, refuse


@operator("(Tensor query_start_loc, Tensor positions, Tensor block_table, Tensor! slot_mapping, int block_size) -> ()")
def compute_slot_mapping_kernel_impl(
    query_start_loc: Tensor, positions: Tensor, block_table: Tensor, slot_mapping: Tensor, block_size: int
) -> None:
    rows = torch.repeat_interleave(query_start_loc.diff())
    at = positions[: len(rows)]
    slot_mapping[: len(rows)] = block_table[rows, at // block_size].long() * block_size + at % block_size
    slot_mapping[len(rows) :] = -1


def mend_slot_mapping() -> None:
    """Without Triton, vLLM passes this operator its arguments in the wrong order."""
    from vllm.v1.worker.block_table import BlockTable, SlotMappingMode

    def compute_slot_mapping(table: Any, requests: int, query_start_loc: Tensor, positions: Tensor) -> None:
        refuse("the slot mapping", context_parallelism=table.dcp_world_size > 1)
        if table.slot_mapping_mode != SlotMappingMode.NONE:
            torch.ops._C.compute_slot_mapping_kernel_impl(
                query_start_loc[: requests + 1],
                positions,
                table.block_table.gpu,
                table.slot_mapping.gpu,
                table.block_size,
            )

    BlockTable.compute_slot_mapping = compute_slot_mapping


@operator("(Tensor logits) -> Tensor")
def greedy_argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@operator("(Tensor logits, Tensor seeds) -> Tensor")
def fused_gumbel_argmax(logits: Tensor, seeds: Tensor) -> Tensor:
    noise = torch.empty_like(logits, dtype=torch.float64)
    for row, seed in zip(noise, seeds.tolist(), strict=True):
        row.exponential_(generator=torch.Generator().manual_seed(seed))
    return (logits - noise.log()).argmax(-1)
