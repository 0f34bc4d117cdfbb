"""A step's phase and sizes, from the scheduler's output on the host."""

from itertools import compress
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
