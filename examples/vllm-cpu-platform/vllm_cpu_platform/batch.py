"""The model runner's bookkeeping. `idx_mapping` gives each batch row's slot in the per-request tables."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .library import operator, refuse


def _requests(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's slot, and where its tokens start and end in the batch."""
    starts = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), starts, starts[1:], strict=False)


@operator("(int[] nodes) -> ()")
def init_cpu_memory_env(nodes: list[int]) -> None:
    """The native library binds memory to a NUMA node here. We leave placement to the kernel."""


@operator("(Tensor block_table, Tensor! output, Tensor idx_mapping, Tensor num_blocks, int num_reqs_padded) -> ()")
def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, idx_mapping: Tensor, num_blocks: Tensor, num_reqs_padded: int
) -> None:
    output[:num_reqs_padded] = 0
    for row, slot in enumerate(idx_mapping.tolist()):
        used = int(num_blocks[slot])
        output[row, :used] = block_table[slot, :used]


@operator(
    "(Tensor block_table, Tensor! slot_mapping, Tensor idx_mapping, Tensor query_start_loc, Tensor positions,"
    " int block_size, bool enabled, int pad_slot_id) -> ()"
)
def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill_(pad_slot_id)
    if enabled:
        for slot, start, end in _requests(idx_mapping, query_start_loc):
            at = positions[start:end]
            slot_mapping[start:end] = block_table[slot, at // block_size].long() * block_size + at % block_size


@operator(
    "(Tensor! input_ids, Tensor! next_prefill_tokens, Tensor idx_mapping, Tensor query_start_loc,"
    " Tensor all_token_ids, Tensor prefill_len, Tensor num_computed_tokens) -> ()"
)
def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    for slot, start, end in _requests(idx_mapping, query_start_loc):
        remaining = all_token_ids[slot, int(num_computed_tokens[slot]) : int(prefill_len[slot])]
        if len(remaining):
            input_ids[start:end] = remaining[: end - start]
            lookahead = remaining[end - start :][: len(next_prefill_tokens)]
            next_prefill_tokens[:, slot] = 0
            next_prefill_tokens[: len(lookahead), slot] = lookahead


@operator(
    "(Tensor idx_mapping, Tensor query_start_loc, Tensor num_computed_tokens, Tensor! pos, Tensor! seq_lens) -> ()"
)
def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for row, (slot, start, end) in enumerate(_requests(idx_mapping, query_start_loc)):
        computed = int(num_computed_tokens[slot])
        seq_lens[row] = computed + end - start
        pos[start:end] = torch.arange(computed, computed + end - start)


@operator(
    "(Tensor! input_ids, Tensor idx_mapping, Tensor last_sampled_tokens, Tensor query_start_loc, Tensor seq_lens,"
    " Tensor prefill_len, Tensor draft_tokens, Tensor cu_num_logits, int num_logits, int num_new_tokens) -> Tensor"
)
def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_tokens: int,
) -> Tensor:
    requests = len(idx_mapping)
    refuse("input preparation", draft_tokens=num_logits != requests or num_new_tokens != 1)
    last_rows = query_start_loc[1 : requests + 1].long() - 1
    decoding = seq_lens[:requests] > prefill_len[idx_mapping]
    input_ids[last_rows[decoding]] = last_sampled_tokens[idx_mapping[decoding], 0].to(input_ids.dtype)
    return last_rows


@operator(
    "(Tensor idx_mapping, Tensor! num_computed_tokens, Tensor! last_sampled_tokens, Tensor(a!)? output_bin_counts,"
    " Tensor sampled_tokens, Tensor num_sampled, Tensor num_rejected, Tensor? query_start_loc,"
    " Tensor! all_token_ids, Tensor! total_len) -> ()"
)
def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    scheduled = [0] * len(idx_mapping) if query_start_loc is None else query_start_loc.diff().tolist()
    for row, slot in enumerate(idx_mapping.tolist()):
        if slot < 0:
            continue
        for token in sampled_tokens[row, : int(num_sampled[row])].tolist():
            last_sampled_tokens[slot] = all_token_ids[slot, int(total_len[slot])] = token
            total_len[slot] += 1
            if output_bin_counts is not None:
                output_bin_counts[slot, token] += 1
        num_computed_tokens[slot] += scheduled[row] - int(num_rejected[row])


@operator(
    "(int num_tokens, Tensor query_start_loc, Tensor idx_mapping, Tensor num_computed_tokens, Tensor all_token_ids)"
    " -> Tensor"
)
def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, query_start_loc: Tensor, idx_mapping: Tensor, num_computed_tokens: Tensor, all_token_ids: Tensor
) -> Tensor:
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for slot, start, end in _requests(idx_mapping, query_start_loc):
        tokens = all_token_ids[slot, int(num_computed_tokens[slot]) + 1 :][: end - start]
        following[start : start + len(tokens)] = tokens
    return following
