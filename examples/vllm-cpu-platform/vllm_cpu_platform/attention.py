"""Paged attention. A cache is [blocks, KV heads, block size, head size]."""

import torch
from torch import Tensor

from .library import operator, refuse


@operator(
    "(int num_reqs, int num_heads, int num_kv_heads, int head_dim, Tensor seq_lens, ScalarType dtype,"
    " Tensor query_start_loc, bool causal, int window, str isa, bool split_kv, Tensor? dynamic_causal,"
    " str kv_cache_dtype) -> Tensor"
)
def get_scheduler_metadata(*_work: object) -> Tensor:
    """The native kernel splits its work between threads ahead of time. Ours needs no such plan."""
    return torch.empty(0, dtype=torch.int32)


@operator(
    "(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping, str isa,"
    " float k_scale, float v_scale, str kv_cache_dtype) -> ()"
)
def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    isa: str,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
) -> None:
    refuse("the KV write", a_quantised_cache=key_cache.element_size() == 1)
    tokens = (slot_mapping[: len(key)] >= 0).nonzero().flatten()
    slots, block_size = slot_mapping[tokens], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[tokens].to(cache.dtype)


@operator(
    "(Tensor query, Tensor key_cache, Tensor value_cache, Tensor! output, Tensor query_start_loc, Tensor seq_lens,"
    " float scale, bool causal, Tensor? alibi_slopes, int window, Tensor block_table, float softcap,"
    " Tensor scheduler_metadata, Tensor? sinks, Tensor? dynamic_causal, float k_scale, float v_scale,"
    " str kv_cache_dtype) -> ()"
)
def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    scheduler_metadata: Tensor,
    sinks: Tensor | None,
    dynamic_causal: Tensor | None,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
) -> None:
    refuse(
        "attention",
        alibi=alibi_slopes is not None,
        sinks=sinks is not None,
        bidirectional_masks=not causal or dynamic_causal is not None,
        a_quantised_cache=key_cache.element_size() == 1,
    )
    starts = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(starts[request], starts[request + 1])
        first_query = length - (rows.stop - rows.start)
        # Blocks that have left the window may already belong to another request.
        first_key = max(0, first_query - window + 1) if window > 0 else 0
        positions = torch.arange(first_key, length)
        blocks = block_table[request, positions // key_cache.shape[2]]
        keys, values = (cache[blocks, :, positions % cache.shape[2]].float() for cache in (key_cache, value_cache))

        grouped = query[rows].float().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = torch.arange(first_query, length)[:, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= (window if window > 0 else length)), -torch.inf)
        output[rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2)
