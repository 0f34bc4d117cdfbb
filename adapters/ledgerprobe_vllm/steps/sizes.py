"""A step's phase and sizes, from the scheduler's output on the host."""

from itertools import chain, compress
from typing import Any

from ledgerprobe.ledger.step import Phase, phase_of


def sizes_of(scheduled: Any) -> tuple[Phase, list[int] | None, list[int]]:
    """As `Probe.begin_step` takes them."""
    running, new = scheduled.scheduled_cached_reqs, scheduled.scheduled_new_reqs
    ids, outputs = running.req_ids, running.num_output_tokens
    if not new and scheduled.total_num_scheduled_tokens == len(ids) and 0 not in outputs:
        return "decode", None, running.num_computed_tokens
    tokens = list(map(scheduled.num_scheduled_tokens.__getitem__, ids + [request.req_id for request in new]))
    if drafts := scheduled.scheduled_spec_decode_tokens:
        decodes = sum(
            given > 0 and count <= 1 + len(drafts.get(request_id, ()))
            for request_id, count, given in zip(ids, tokens, outputs, strict=False)
        )
    else:
        decodes = list(compress(tokens, outputs)).count(1)
    cached = running.num_computed_tokens + [request.num_computed_tokens for request in new]
    return phase_of(len(tokens) - decodes, decodes), tokens, cached


def admission_size(request: Any) -> tuple[int, ...]:
    """The lengths of what the runner stores of a new request."""
    if not (params := request.sampling_params):
        return len(request.prefill_token_ids), 0
    biased = len(params.allowed_token_ids or ()) + len(params.logit_bias or ())
    return len(request.prefill_token_ids), biased, len(params.all_stop_token_ids)


def new_blocks(scheduled: Any) -> dict[str, int]:
    """The rows of the block tables that grow, and the blocks that they gain."""
    running = filter(None, scheduled.scheduled_cached_reqs.new_block_ids)
    gains = [
        len(ids) for groups in chain(running, (r.block_ids for r in scheduled.scheduled_new_reqs)) for ids in groups
    ]
    return {"rows": len(gains) - gains.count(0), "gained": sum(gains)}


def draft_tokens(scheduled: Any) -> int:
    return sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
