"""A step's phase and sizes, from the scheduler's output on the host."""

from itertools import compress
from typing import Any

from ledgerprobe.adapter import Phase, phase_of

BLOCK_CHANGES = ("zeroed", "copied", "rows", "gained")


def sizes_of(scheduled: Any) -> tuple[Phase, list[int], list[int]]:
    """As `Probe.begin_step` takes them. New requests come first, so running ones that add one token need no count."""
    running, by_request = scheduled.scheduled_cached_reqs, scheduled.num_scheduled_tokens
    ids, outputs, cached = running.req_ids, running.num_output_tokens, running.num_computed_tokens
    tokens = []
    if new := scheduled.scheduled_new_reqs:
        tokens = [by_request[request.req_id] for request in new]
        cached = [request.num_computed_tokens for request in new] + cached
    if scheduled.total_num_scheduled_tokens == sum(tokens) + len(ids) and all(outputs):
        return phase_of(len(new), len(ids)), tokens, cached
    of_running = list(map(by_request.__getitem__, ids))
    if drafts := scheduled.scheduled_spec_decode_tokens:
        decodes = sum(
            given > 0 and count <= 1 + len(drafts.get(request_id, ()))
            for request_id, count, given in zip(ids, of_running, outputs, strict=True)
        )
    else:
        decodes = list(compress(of_running, outputs)).count(1)
    return phase_of(len(cached) - decodes, decodes), tokens + of_running, cached


def admission_size(request: Any) -> tuple[int, ...]:
    """The lengths of what the runner stores of a new request."""
    if not (params := request.sampling_params):
        return len(request.prefill_token_ids), 0
    biased = len(params.allowed_token_ids or ()) + len(params.logit_bias or ())
    return len(request.prefill_token_ids), biased, len(params.all_stop_token_ids)


def block_changes(scheduled: Any, with_tables: bool) -> tuple[int, ...]:
    """The blocks that are zeroed and copied. Then the rows of the block tables that grow, and the blocks they gain."""
    sizes = (len(scheduled.new_block_ids_to_zero or ()), len(scheduled.kv_cache_block_copies or ()))
    if not with_tables:
        return sizes
    rows = gained = 0
    for groups in filter(None, scheduled.scheduled_cached_reqs.new_block_ids):
        for ids in filter(None, groups):
            rows, gained = rows + 1, gained + len(ids)
    for request in scheduled.scheduled_new_reqs:
        for ids in filter(None, request.block_ids):
            rows, gained = rows + 1, gained + len(ids)
    return (*sizes, rows, gained)
