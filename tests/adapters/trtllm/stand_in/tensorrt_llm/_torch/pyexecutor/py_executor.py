import threading

import torch

import tensorrt_llm.runtime.model_runner_cpp  # noqa: F401  This cues the adapter while the module is half loaded.
from tensorrt_llm._torch.pyexecutor.scheduler import LlmRequest, ScheduledRequests, schedule
from tensorrt_llm.bindings.kernels import mark


@torch.compile(dynamic=True, fullgraph=True)
def _probabilities(logits, temperature):
    return (logits / temperature).softmax(-1)


class ModelDrafter:
    def __init__(self, draft_model_engine, drafts):
        self.draft_model_engine, self._drafts = draft_model_engine, drafts

    def prepare_draft_tokens(self, scheduled_requests, resource_manager=None):
        batch = scheduled_requests
        for _ in range(self._drafts):
            self.draft_model_engine.forward(batch, resource_manager)["logits"].argmax(-1)
            batch = ScheduledRequests([], [*batch.context_requests, *batch.generation_requests])


class PyExecutor:
    def __init__(self, resource_manager, scheduler, model_engine, sampler, dist, drafter=None):
        self.resource_manager, self.model_engine, self.dist, self.drafter = (
            resource_manager,
            model_engine,
            dist,
            drafter,
        )
        self.llm_args, self.execution_stream, self.is_warmup = model_engine.llm_args, torch.cuda.Stream(), True
        self.disable_overlap_scheduler = self.llm_args.disable_overlap_scheduler or dist.pp_size > 1
        for engine in (model_engine, drafter.draft_model_engine) if drafter else (model_engine,):
            engine.warmup(resource_manager)
        self.is_warmup = False

    def generate(self, requests):
        self.active_requests = [LlmRequest(number, **request) for number, request in enumerate(requests)]
        (thread := threading.Thread(target=self._event_loop_wrapper, daemon=True)).start()
        thread.join()
        assert not self.active_requests, "the loop has failed"

    def shutdown(self):
        del self.model_engine

    def _next_batch(self):
        for request in self.active_requests:
            request.py_draft_tokens = [0] * getattr(self.llm_args.speculative_config, "max_draft_len", 0)
            if request.paused_after == request.sampled:
                self._terminate_request(request)
                request.pause()
        return schedule([r for r in self.active_requests if r.sampled < r.new_tokens], self.llm_args.max_num_tokens)

    def _event_loop_wrapper(self):
        """With overlap, a step's tokens reach their requests only after the next forward pass has been launched."""
        previous, new_tokens = [], None
        while any(batch := self._next_batch()):
            mark("step", "prompt" if batch.context_requests else "decode")
            if self.drafter:
                self.drafter.prepare_draft_tokens(batch, self.resource_manager)
            outputs, scheduled = getattr(self, FORWARD)(batch, new_tokens), [*batch[0], *batch[1]]
            self._handle_responses(previous)
            previous, new_tokens = [], None
            if outputs is None:
                self._finish(scheduled)
                continue
            if self.dist.pp_rank == self.dist.pp_size - 1:
                new_tokens = getattr(self, SAMPLE)(batch, outputs)
            for at, request in enumerate(scheduled):
                request.py_batch_idx = at
                request.context_current_position += request.context_chunk_size
                if request.context_current_position == request.py_prompt_len:
                    request.sampled += 1
                    previous.append(request)
            if self.disable_overlap_scheduler:
                self._handle_responses(previous)
                previous, new_tokens = [], None
        self._handle_responses(previous)

    def _forward_step(self, scheduled_requests, new_tensors_device=None):
        try:
            with torch.cuda.stream(self.execution_stream):
                return self.model_engine.forward(scheduled_requests, self.resource_manager, new_tensors_device)
        except MemoryError:
            return None
        finally:
            torch.cuda.current_stream().wait_stream(self.execution_stream)

    @torch.inference_mode()
    def _sample_async(self, scheduled_batch, batch_outputs):
        logits, requests = batch_outputs["logits"], [*scheduled_batch[0], *scheduled_batch[1]]
        if temperature := max(request.temperature or 0 for request in requests):
            logits = _probabilities(logits, temperature).div_(torch.empty_like(logits).exponential_())
        return logits.argmax(-1).to("cpu", non_blocking=True)

    def _update_requests(self, sampled):
        for request in sampled:
            request.max_beam_num_tokens += 1

    def _handle_responses(self, sampled):
        self._update_requests(sampled)
        self._finish([r for r in sampled if r.max_beam_num_tokens == r.py_orig_prompt_len + r.new_tokens])

    def _finish(self, requests):
        for request in requests:
            request.is_finished = True
            self._terminate_request(request)
            self.active_requests.remove(request)

    def _terminate_request(self, request):
        """The real one frees the request's cache."""


FORWARD, SAMPLE = "_forward_step", "_sample_async"  # A test changes these, as a later release might.
