"""Notes SGLang's requests. A step that only decodes comes nowhere near this."""

from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from ledgerprobe.adapter import Gaps, Probe

_FACT = "some of its requests"
_HEALTH_CHECK = "HEALTH_CHECK"  # begins the ids of the requests that the server sends to itself


class Requests:
    """What is read of a request goes through `Gaps`, so that a failure costs nothing of the ledger."""

    def __init__(self, probe: Probe, gaps: Gaps, generates: bool) -> None:
        self.has_every_hook = False
        self._probe = probe
        self._gaps = gaps
        self._generates = generates
        # SGLang tells a request's events to its statistics, which do not know whose they are.
        self._by_statistics: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def note_prompts(self, batch: Any) -> None:
        self._gaps.read(_FACT, lambda: self._note_prompts(batch))

    def first_token(self, statistics: Any, *_args: Any, **_kwargs: Any) -> None:
        request = self._by_statistics.get(id(statistics))
        if request and self._generates:
            self._probe.note_first_token(request.rid)

    def preempt(self, request: Any, *_args: Any, **_kwargs: Any) -> None:
        self._gaps.read(_FACT, lambda: self._probe.note_preemption(request.rid))

    def finish(self, statistics: Any, *_args: Any, **_kwargs: Any) -> None:
        request = self._by_statistics.pop(id(statistics), None)
        if request:
            reason = self._gaps.attribute("which requests were aborted", request, "finished_reason")
            self._probe.note_finish(request.rid, self._outputs(request), type(reason).__name__ == "FINISH_ABORT")

    def abort(self, _message: Any, request: Any, *_args: Any, **_kwargs: Any) -> None:
        """For one that is in no batch, as it is waiting or has been preempted."""
        if self.has_every_hook:
            self._gaps.read(_FACT, lambda: self._abort(request))

    def _note_prompts(self, batch: Any) -> None:
        if batch.forward_mode.is_prebuilt():  # Its prompts were run elsewhere.
            sizes = [(len(request.origin_input_ids), 0) for request in batch.reqs]
        else:  # Those that only decode come last.
            prompts = len(batch.reqs) - len(batch.decoding_reqs or ())
            sizes = list(zip(batch.prefix_lens[:prompts], batch.extend_lens, strict=False))
        for request, (cached, tokens) in zip(batch.reqs, sizes, strict=False):
            if not (request.rid.startswith(_HEALTH_CHECK) or request.finished()):
                self._by_statistics[id(request.time_stats)] = request
                prompt = len(request.origin_input_ids)
                self._probe.note_prompt(request.rid, prompt, cached, tokens, self._waited_ns(request))

    def _abort(self, request: Any) -> None:
        self._by_statistics.pop(id(request.time_stats), None)
        if not self._probe.note_finish(request.rid, self._outputs(request), aborted=True):
            self._probe.note_unserved(request.rid, len(request.origin_input_ids), self._waited_ns(request))

    def _outputs(self, request: Any) -> int | None:
        """Drafts may have been accepted beyond the stop. A model that only pools is given a made-up token."""
        kept = self._gaps.attribute("each request's output length", request, "output_ids_through_stop")
        if kept is None:
            return None
        return len(kept) if self._generates else 0

    def _waited_ns(self, request: Any) -> int | None:
        received = self._gaps.attribute("each request's wait", request.time_stats, "scheduler_recv_time")
        return int((perf_counter() - received) * 1e9) if received else None
