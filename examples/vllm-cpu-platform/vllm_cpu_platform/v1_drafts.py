"""Speculative decoding on vLLM 0.32's V1 model runner: greedy, and one token a step from a draft model."""

from itertools import pairwise

import torch
from torch import Tensor

from .library import operator, refuse


@operator(
    "(Tensor! output, Tensor cu_num_drafts, Tensor drafts, Tensor target_argmax, Tensor bonus, Tensor? is_greedy,"
    " int max_drafts) -> ()"
)
def rejection_greedy_sample_kernel_impl(
    output: Tensor,
    cu_num_drafts: Tensor,
    drafts: Tensor,
    target_argmax: Tensor,
    bonus: Tensor,
    is_greedy: Tensor | None,
    max_drafts: int,
) -> None:
    refuse("draft verification", random_sampling=is_greedy is not None)
    for row, (start, end) in enumerate(pairwise([0, *cu_num_drafts.tolist()])):
        agreed = int((drafts[start:end] == target_argmax[start:end]).cumprod(0).sum())
        output[row, : agreed + 1] = torch.cat([target_argmax[start:end], bonus[row].view(1)])[: agreed + 1]


@operator(
    "(Tensor sampled, Tensor discarded, Tensor backup, Tensor! next_tokens, Tensor! counts, int vocab_size, int width,"
    " int requests) -> ()"
)
def eagle_prepare_next_token_padded_kernel_impl(
    sampled: Tensor,
    discarded: Tensor,
    backup: Tensor,
    next_tokens: Tensor,
    counts: Tensor,
    vocab_size: int,
    width: int,
    requests: int,
) -> None:
    for row, tokens in enumerate(sampled[:requests].tolist()):
        accepted = [] if discarded[row] else [token for token in tokens if 0 <= token < vocab_size]
        next_tokens[row] = accepted[-1] if accepted else backup[row]
        counts[row] = len(accepted)


@operator(
    "(Tensor cu_num_drafts, Tensor counts, Tensor query_start_loc, Tensor! rows_to_sample, Tensor! rejected,"
    " int requests) -> ()"
)
def eagle_prepare_inputs_padded_kernel_impl(
    cu_num_drafts: Tensor,
    counts: Tensor,
    query_start_loc: Tensor,
    rows_to_sample: Tensor,
    rejected: Tensor,
    requests: int,
) -> None:
    drafts = cu_num_drafts[:requests].diff(prepend=cu_num_drafts.new_zeros(1))
    rejected[:requests] = (drafts + 1 - counts[:requests]) * (drafts > 0)
    rows_to_sample[:requests] = query_start_loc[1 : requests + 1] - 1 - rejected[:requests]


@operator(
    "(Tensor tokens, Tensor positions, Tensor next_tokens, Tensor! out_tokens, Tensor! out_positions,"
    " Tensor! out_rejected, Tensor! out_masked, Tensor! out_new_rows, Tensor! out_hidden_rows, Tensor query_start_loc,"
    " Tensor query_end_loc, int padding_token, int mask_token, int total, int new_slots, bool shift) -> ()"
)
def copy_and_expand_eagle_inputs_kernel_impl(
    tokens: Tensor,
    positions: Tensor,
    next_tokens: Tensor,
    out_tokens: Tensor,
    out_positions: Tensor,
    out_rejected: Tensor,
    out_masked: Tensor,
    out_new_rows: Tensor,
    out_hidden_rows: Tensor,
    query_start_loc: Tensor,
    query_end_loc: Tensor,
    padding_token: int,
    mask_token: int,
    total: int,
    new_slots: int,
    shift: bool,
) -> None:
    """The drafter's batch: each request's accepted tokens, then its new token, then padding where drafts failed."""
    refuse("the drafter's inputs", parallel_drafting=shift or new_slots != 1)
    for row, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        kept = int(query_end_loc[row]) + 1 - start
        first, new, stop = start + row, start + row + kept, end + row + 1
        out_tokens[first:new] = tokens[start : start + kept]
        out_tokens[new] = next_tokens[row]
        out_positions[first : new + 1] = positions[start] + torch.arange(kept + 1)
        out_tokens[new + 1 : stop], out_positions[new + 1 : stop] = padding_token, 0
        out_rejected[first:stop] = torch.arange(first, stop) > new
        out_masked[first:stop] = False
        out_new_rows[row] = new
