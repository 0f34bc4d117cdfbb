"""Marks the executor's steps, and the model's passes in them. A graph needs no mark, as it identifies itself."""

from typing import Any

from ledgerprobe.adapter import Phase, Probe, phase_of
from ledgerprobe_trtllm.requests import Requests


class Steps:
    """Sizes come from the scheduled requests, on the host."""

    def __init__(self, probe: Probe, engine: Any, requests: Requests | None, samples: bool) -> None:
        """One process may hold several engines. Of a pipeline's stages, only the last `samples`."""
        self._probe, self._engine, self._requests, self._samples = probe, engine, requests, samples
        self._phase: Phase = "unknown"
        self._rows = self._tokens = 0
        self._in_step = self._in_capture = self._is_drafting = self._continues_prompt = False

    def begin(self, executor: Any, scheduled_requests: Any, new_tensors_device: Any = None, *_: Any, **__: Any) -> None:
        if executor.model_engine is not self._engine:
            return
        if executor.is_warmup:
            self.drop()  # The drafter may have begun a step.
            return
        if not self._is_drafting:
            self._begin_step(scheduled_requests, overlaps=new_tensors_device is not None)
        self._is_drafting = False
        self._probe.segment("input_prep")
        if self._requests and scheduled_requests.context_requests:
            self._requests.note_prompts(scheduled_requests.context_requests)

    def _begin_step(self, scheduled: Any, overlaps: bool) -> None:
        prompts, running = scheduled.context_requests, scheduled.generation_requests
        tokens = [request.context_chunk_size for request in prompts]
        cached = [request.context_current_position for request in prompts]
        self._continues_prompt = any(cached)  # Latent attention then loads the earlier part from its cache.
        for request in running:
            # Under the overlap scheduler the last step's tokens are still on the device, and not yet in the request.
            # The engine then supposes that all of its drafts were accepted, and so do we.
            is_pending = overlaps and request.py_batch_idx is not None and not request.is_dummy
            added = 1 + len(getattr(request, "py_draft_tokens", None) or ())
            held = request.max_beam_num_tokens - 1 - getattr(request, "py_num_compressed_tokens", 0)
            beams = getattr(request, "py_beam_width", 1)
            tokens += [added] * beams
            cached += [held + added if is_pending else held] * beams
        self._in_step, self._rows, self._tokens = True, len(tokens), sum(tokens)
        # With data-parallel attention, an idle rank runs a made-up request to keep in step with the others.
        if all(request.is_dummy for request in (*prompts, *running)):
            self._phase = "unknown"
            self._probe.begin_idle_step()
        else:
            self._phase = phase_of(len(prompts), len(running))
            self._probe.begin_step(self._phase, tokens, cached)

    def begin_encoding_batch(self, inputs: dict[str, Any], *_args: Any, **_kwargs: Any) -> None:
        self._begin_encoding([int(length) for length in inputs["seq_lens"]])

    def begin_encoding_requests(self, items: list[Any]) -> None:
        lengths = []
        for item in items:
            lengths += [item.request.num_input_tokens] * (1 + len(item.child_req_ids or ()))
        self._begin_encoding(lengths)

    def _begin_encoding(self, lengths: list[int]) -> None:
        self._in_step, self._phase = True, "prefill"
        self._probe.begin_step("prefill", lengths, [0] * len(lengths))
        self._probe.segment("input_prep")

    def before_model(self, *_args: Any, input_ids: Any = None, multimodal_params: Any = None, **_kwargs: Any) -> None:
        """The head is part of the pass, since a graph holds both."""
        if not self._in_step or self._in_capture:
            return
        if input_ids is not None:
            self._probe.pad_to(input_ids.shape[-1])
        if multimodal_params and self._phase != "decode":
            self._probe.segment("forward", None)  # An encoder's work follows its pictures, so it is always observed.
        else:
            self._probe.segment("forward", (self._phase, "continued" if self._continues_prompt else ""))

    def before_drafts(self, scheduled_requests: Any = None, *_args: Any, **kwargs: Any) -> None:
        """The drafter runs before the executor's forward pass, so here its step begins."""
        self._begin_step(scheduled_requests or kwargs["scheduled_batch"], overlaps=False)
        self._is_drafting = True
        self.go_on_drafting()

    def before_draft_pass(self, *_args: Any, input_ids: Any, **_kwargs: Any) -> None:
        if self._is_drafting and not self._in_capture:
            self._probe.draft_from(None)
            self._probe.segment("draft", self._phase, (len(input_ids), self._rows, self._tokens))

    def go_on_drafting(self, *_args: Any, **_kwargs: Any) -> None:
        """A pass that is a graph adds one token to each request, whatever its padding."""
        if self._is_drafting and not self._in_capture:
            self._probe.draft_from(self._rows)
            self._probe.segment("draft", None)

    def before_capture(self, *_args: Any, **_kwargs: Any) -> None:
        """Up to 1.2 this can happen during a step, and its trial passes are not that step's forward."""
        self._in_capture = True
        self._probe.pause()
        self._probe.begin_capture()

    def after_capture(self, *_args: Any, **_kwargs: Any) -> None:
        self._in_capture = False
        self._probe.end_capture()
        self._probe.segment("draft" if self._is_drafting else "input_prep", None)

    def after_forward(self, *_args: Any, **_kwargs: Any) -> None:
        if self._samples and self._in_step:
            self._probe.segment("input_prep")
        else:
            self.end()

    def before_sampling(self, *_args: Any, **_kwargs: Any) -> None:
        self._probe.segment("sampler")

    def end(self, *_args: Any, **_kwargs: Any) -> None:
        if self._in_step:
            self._in_step = False
            self._probe.end_step()
            if self._samples:  # The executor's thread runs nothing but its loop. An encoder's is the caller's.
                self._probe.between_steps()

    def leave_thread(self, _result: None, executor: Any) -> None:
        if executor.model_engine is self._engine:
            self._probe.pause()

    def drop(self, *_args: Any, **_kwargs: Any) -> None:
        if self._in_step:
            self._in_step = self._is_drafting = False
            self._probe.drop_step()
