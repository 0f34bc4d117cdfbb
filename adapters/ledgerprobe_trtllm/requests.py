"""Notes what happens to the executor's requests. It reads their lengths, and never their tokens."""

from typing import Any

from ledgerprobe.adapter import Gaps, Probe


class Requests:
    def __init__(self, probe: Probe, gaps: Gaps, engine: Any) -> None:
        self._probe, self._gaps, self._engine = probe, gaps, engine
        self._in_prefill: dict[int, Any] = {}  # by id, until their first token has reached the host

    def note_prompts(self, requests: list[Any]) -> None:
        self._gaps.read("its requests", lambda: self._note_prompts(requests))

    def _note_prompts(self, requests: list[Any]) -> None:
        for request in requests:
            if not request.is_dummy:
                sizes = (request.py_orig_prompt_len, request.context_current_position, request.context_chunk_size)
                self._probe.note_prompt(request.py_request_id, *sizes)
                self._in_prefill[request.py_request_id] = request

    def note_first_tokens(self, *_args: Any, **_kwargs: Any) -> None:
        for number, request in list(self._in_prefill.items()):
            if _output_tokens(request):
                self._probe.note_first_token(number)
                del self._in_prefill[number]

    def note_end(self, executor: Any, request: Any, *_args: Any, **_kwargs: Any) -> None:
        if executor.model_engine is self._engine:
            self._gaps.read("its requests' ends", lambda: self._note_end(request))

    def _note_end(self, request: Any) -> None:
        """The executor frees a request that it preempts as it does one that has finished."""
        self._in_prefill.pop(request.py_request_id, None)
        if request.is_finished:
            was_cancelled = getattr(request, "is_finished_due_to_cancellation", False)
            self._probe.note_finish(request.py_request_id, _output_tokens(request), was_cancelled)
        else:
            self._probe.note_preemption(request.py_request_id)


def _output_tokens(request: Any) -> int:
    return int(request.max_beam_num_tokens - request.py_orig_prompt_len)
