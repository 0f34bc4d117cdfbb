"""Keeps track of the requests that the worker holds, and of those in its last step."""

from itertools import repeat
from typing import Any

from ledgerprobe.ledger.step import contexts_of
from ledgerprobe.probe.steps.repeats import Repeats
from ledgerprobe_vllm.steps.sampling import SamplingOptions, options_of, variant_of
from ledgerprobe_vllm.steps.sizes import sizes_of

_UNKNOWN_REQUEST = SamplingOptions(frozenset({"unknown"}), frozenset(), 0, 0)


class HeldRequests:
    __slots__ = ("_ids", "_windows", "requests", "sampling")

    def __init__(self, windows: list[int]) -> None:
        self.requests: dict[str, Any] = {}  # each one's options, or after a glance its sampling parameters
        self.sampling = ""
        self._ids: list[str] | None = []  # None after a glance
        self._windows = windows

    def follow(self, scheduled: Any) -> bool:
        """Returns whether the step has the last one's requests."""
        known, ids, new = self.requests, scheduled.scheduled_cached_reqs.req_ids, scheduled.scheduled_new_reqs
        for request_id in scheduled.finished_req_ids:
            known.pop(request_id, None)
        if not scheduled.total_num_scheduled_tokens:
            return False
        if not new and ids == self._ids:
            return True
        if self._ids is None:
            known |= {name: options_of(params) for name, params in known.items() if type(params) is not SamplingOptions}
        self._ids = ids = list(ids)
        for request in new:
            known[request.req_id] = options_of(request.sampling_params)
            ids.append(request.req_id)
        self.sampling = variant_of(list(map(known.get, ids, repeat(_UNKNOWN_REQUEST))))
        return False

    def ids_among_others(self) -> list[str] | None:
        """None if the worker holds no other requests."""
        return None if self.requests.keys() == set(self._ids or ()) else self._ids

    def glance(self, scheduled: Any, repeats: Repeats) -> bool:
        """Most steps only decode and admit. Plain arithmetic on those costs a fraction of what `sizes_of` does."""
        known, running, self._ids = self.requests, scheduled.scheduled_cached_reqs, None
        for request_id in scheduled.finished_req_ids:
            known.pop(request_id, None)
        tokens, cached = scheduled.total_num_scheduled_tokens, running.num_computed_tokens
        requests = decodes = usual_tokens = len(cached)
        context = pairs = decodes and sum(cached) + decodes
        for request in scheduled.scheduled_new_reqs:
            known[request.req_id] = request.sampling_params
            added, before = scheduled.num_scheduled_tokens[request.req_id], request.num_computed_tokens
            requests, usual_tokens, context = requests + 1, usual_tokens + added, context + before + added
            pairs += added * before + added * (added + 1) // 2
        if tokens != usual_tokens or self._windows or 0 in running.num_output_tokens:
            phase, each_added, cached = sizes_of(scheduled)
            contexts = contexts_of(self._windows, each_added, cached)
        else:
            phase, contexts = "decode" if requests == decodes else "mixed" if decodes else "prefill", (context, pairs)
        repeats.original, repeats.until_ns = (repeats.count, (phase, tokens, requests), contexts, cached), 0
        if phase == "decode" and 0 < tokens == requests:
            repeats.until_ns, repeats.requests = repeats.glance_until_ns, requests
            repeats.only_ids = None if len(known) == requests else running.req_ids
        return True
