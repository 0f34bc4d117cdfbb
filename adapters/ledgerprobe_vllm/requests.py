"""Notes requests in vLLM's scheduler, which alone knows when each arrived and how many of its tokens were kept.

With several GPUs the scheduler has a process of its own, and no probe. It is the same for both model runners.
"""

import time
from typing import Any

from ledgerprobe.adapter import Gaps, RequestNotes
from ledgerprobe_vllm.hook_table import REQUEST_HOOKS
from ledgerprobe_vllm.profile import PROFILE

_ABORTED = frozenset({"FINISHED_ABORTED", "FINISHED_ERROR", "FINISHED_IGNORED"})


def scheduler_name(config: Any) -> str | None:
    """What a scheduler and the first of its workers both know. It is None in the other workers."""
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    if parallel.rank % (ranks * getattr(parallel, "prefill_context_parallel_size", 1)):
        return None
    return f"{config.instance_id} {parallel.data_parallel_index}"


def follow_requests(scheduler: Any) -> None:
    gaps = Gaps(PROFILE.title)
    name = gaps.read("requests", lambda: scheduler_name(scheduler.vllm_config))
    notes = RequestNotes.from_environment(name) if name else None
    if notes is None:  # The worker has the same gap, or has no run, and says so.
        return
    gaps.report_to(notes.warn)
    if not gaps.add_hooks(notes.hooks, REQUEST_HOOKS, Requests(scheduler, notes, gaps), scheduler=scheduler):
        notes.close()  # With some of its events missing, a request's time would be put down to the wrong cause.


class Requests:
    def __init__(self, scheduler: Any, notes: RequestNotes, gaps: Gaps) -> None:
        self.with_prompt_left: set[str] = set()
        self.before_first_token: set[str] = set()  # of those whose whole prompt has been scheduled
        self._requests = gaps.attribute("requests", scheduler, "requests")
        self._notes = notes
        self._gaps = gaps

    def arrive(self, request: Any, *_args: Any, **_kwargs: Any) -> None:
        self.with_prompt_left.add(request.request_id)

    def after_schedule(self, scheduled: Any, *_args: Any, **_kwargs: Any) -> None:
        by_request, notes = scheduled.num_scheduled_tokens, self._notes
        with_prompts = by_request.keys() & self.with_prompt_left
        if not with_prompts:
            return
        notes.begin_batch(scheduled.total_num_scheduled_tokens)
        for request_id in with_prompts:
            request, tokens = self._requests[request_id], by_request[request_id]
            cached = request.num_computed_tokens - tokens  # The scheduler has already counted this step's.
            left = request.num_tokens - cached
            if tokens >= left:  # Any beyond the prompt are drafts.
                tokens = max(left, 0)
                self.with_prompt_left.remove(request_id)
                self.before_first_token.add(request_id)
            notes.note_prompt(request_id, request.num_prompt_tokens, cached, tokens, self._waited_ns(request))

    def after_output(self, *_args: Any, **_kwargs: Any) -> None:
        for request_id in tuple(self.before_first_token):
            if self._requests[request_id].num_output_tokens:
                self.before_first_token.remove(request_id)
                self._notes.note_first_token(request_id)

    def preempt(self, request: Any, *_args: Any, **_kwargs: Any) -> None:
        self.with_prompt_left.add(request.request_id)
        self._notes.note_preemption(request.request_id)

    def finish(self, request: Any, *_args: Any, **_kwargs: Any) -> None:
        request_id, outputs, notes = request.request_id, request.num_output_tokens, self._notes
        self.with_prompt_left.discard(request_id)
        if request_id in self.before_first_token:
            self.before_first_token.remove(request_id)
            if outputs:
                notes.note_first_token(request_id)
        aborted = self._was_aborted(request) if request.status._name_ in _ABORTED else False
        if not notes.note_finish(request_id, outputs, aborted):
            notes.note_unserved(request_id, request.num_prompt_tokens, self._waited_ns(request))
        if len(self._requests) == 1:  # It was the last, and `vllm serve` stops its engine by killing it.
            notes.write_soon()

    def close(self, *_args: Any, **_kwargs: Any) -> None:
        self._notes.close()

    def _was_aborted(self, request: Any) -> bool | None:
        """The server ends a request at a stop string by aborting it, which the scheduler cannot tell from a hang-up."""
        if request.status._name_ != "FINISHED_ABORTED" or not request.num_output_tokens:
            return True
        stop_strings = self._gaps.read("which requests have stop strings", lambda: list(request.sampling_params.stop))
        return True if stop_strings == [] else None

    def _waited_ns(self, request: Any) -> int | None:
        """The server stamps a request before it tokenises it."""
        arrived = self._gaps.attribute("each request's wait", request, "arrival_time")
        return int((time.time() - arrived) * 1e9) if arrived else None
