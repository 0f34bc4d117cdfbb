"""Token sampling and logit constraints."""

import torch
from torch import Tensor

from .library import operator, refuse


@operator(
    "(Tensor logits, Tensor idx_mapping, Tensor temperature, Tensor seeds, Tensor positions, bool apply_temperature,"
    " bool is_drafting, bool use_fp64) -> Tensor"
)
def gumbel_sample_cpu(
    logits: Tensor,
    idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    refuse("sampling", drafting=is_drafting)
    sampled = logits.argmax(-1)
    for row, slot in enumerate(idx_mapping.tolist()):
        if row_temperature := float(temperature[slot]):
            # Noise depends on the seed and the position alone, so batching cannot change a request's tokens.
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))) % 2**63)
            noise = -torch.empty(logits.shape[1], dtype=torch.float64).exponential_(generator=generator).log()
            sampled[row] = (logits[row].double() / (row_temperature if apply_temperature else 1) + noise).argmax()
    return sampled


@operator(
    "(Tensor! logits, Tensor idx_mapping, Tensor positions, Tensor num_allowed, Tensor allowed_ids, Tensor num_biased,"
    " Tensor biased_ids, Tensor bias, Tensor min_lens, Tensor num_stop, Tensor may_restore, Tensor stop_ids,"
    " bool check_all_masked) -> ()"
)
def apply_logit_bias_cpu(
    logits: Tensor,
    idx_mapping: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    bias: Tensor,
    min_lens: Tensor,
    num_stop: Tensor,
    may_restore: Tensor,
    stop_ids: Tensor,
    check_all_masked: bool,
) -> None:
    for scores, slot, position in zip(logits, idx_mapping.tolist(), positions.tolist(), strict=True):
        if allowed := int(num_allowed[slot]):
            banned = torch.ones_like(scores, dtype=torch.bool)
            banned[allowed_ids[slot, :allowed]] = False
            scores.masked_fill_(banned, -torch.inf)
        biased = int(num_biased[slot])
        scores[biased_ids[slot, :biased]] += bias[slot, :biased]
        if position + 1 < min_lens[slot]:
            stops = stop_ids[slot, : int(num_stop[slot])]
            stop_scores = scores[stops]
            scores[stops] = -torch.inf
            if check_all_masked and may_restore[slot] and scores.max() == -torch.inf:
                scores[stops] = stop_scores
