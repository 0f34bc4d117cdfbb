import os
import threading

import torch

import tensorrt_llm.runtime.model_runner_cpp  # noqa: F401  another of the adapter's cues, while this is half loaded
from tensorrt_llm import OLD
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, ScheduledRequests
from tensorrt_llm.executor.worker import mpi_comm


class TorchSampler:
    @torch.inference_mode()
    def sample_async(self, batch, outputs):
        logits = outputs["logits"][: len(batch.all_requests())]
        if any(request.sampling_config.temperature for request in batch.all_requests()):
            return torch.multinomial(logits.softmax(-1), 1).flatten().tolist()
        return logits.argmax(-1).tolist()


class PyExecutor:
    def __init__(self, resource_manager, scheduler, model_engine, sampler, dist, disable_overlap_scheduler=False):
        self.resource_manager, self.model_engine, self.sampler, self.dist = (
            resource_manager,
            model_engine,
            sampler,
            dist,
        )
        self.llm_args = model_engine.llm_args
        self.disable_overlap_scheduler = disable_overlap_scheduler or dist.pp_size > 1
        self.requests, self.failed = [], set()
        self.is_warmup = True
        model_engine.warmup(resource_manager)
        self.is_warmup = False

    def enqueue_requests(self, requests):
        self.requests = [LlmRequest(number, **request) for number, request in enumerate(requests)]
        self._thread = threading.Thread(target=self._executor_loop, daemon=True)
        self._thread.start()
        return range(len(requests))

    def await_responses(self, ids):
        self._thread.join()
        return [self.requests[number].tokens[self.requests[number].py_prompt_len :] for number in ids]

    def shutdown(self):
        del self.model_engine

    def _schedule(self):
        batch, room = ScheduledRequests(), self.llm_args.max_num_tokens
        waiting = [r for r in self.requests if r.steps_scheduled < r.py_max_new_tokens and r not in self.failed]
        batch.generation_requests = [r for r in waiting if r.context_current_position == r.py_prompt_len]
        for request in waiting:
            request.context_chunk_size = min(request.py_prompt_len - request.context_current_position, room)
            room -= request.context_chunk_size
            batch.context_requests += [request] * bool(request.context_chunk_size)
        return batch

    def _executor_loop(self):
        """With overlap, a step's tokens reach their requests only after the next forward pass has been launched."""
        previous, new_tokens = [], None
        while (batch := self._schedule()).all_requests():
            outputs = getattr(self, _FORWARD)(batch, new_tokens)
            self._update_requests(previous)
            previous, new_tokens = [], None
            if outputs is None:
                self.failed.update(batch.all_requests())
                continue
            sampled = getattr(self, _SAMPLE)(batch, outputs) if self.dist.is_last_pp_rank() else None
            if self.dist.pp_size > 1:
                sampled = mpi_comm().bcast(sampled, root=self.dist.world_size - 1)
            for request, token in zip(batch.all_requests(), sampled, strict=True):
                request.context_current_position += request.context_chunk_size
                if request.context_current_position == request.py_prompt_len:
                    request.steps_scheduled += 1
                    previous.append((request, token))
            if self.disable_overlap_scheduler:
                self._update_requests(previous)
                previous = []
            else:
                new_tokens = sampled
        self._update_requests(previous)

    def _update_requests(self, sampled):
        for request, token in sampled:
            request.tokens.append(token)

    def _forward(self, scheduled_requests, new_tensors_device):
        try:
            return self.model_engine.forward(scheduled_requests, self.resource_manager, new_tensors_device)
        except RuntimeError:
            return None

    if OLD:

        def _forward_step(self, scheduled_requests, new_tensors_device=None, num_accepted_tokens_device=None):
            return self._forward(scheduled_requests, new_tensors_device)

    else:

        def _forward_step(self, scheduled_requests, new_tensors_device=None):
            return self._forward(scheduled_requests, new_tensors_device)

    def _sample_async(self, scheduled_batch, batch_outputs):
        return self.sampler.sample_async(scheduled_batch, batch_outputs)


def _renamed(method):
    """Some later version, in which the methods that TLLM_STAND_IN_RENAMES lists have other names."""
    if method not in os.environ.get("TLLM_STAND_IN_RENAMES", ""):
        return method
    setattr(PyExecutor, f"{method}_v2", vars(PyExecutor)[method])
    delattr(PyExecutor, method)
    return f"{method}_v2"


_FORWARD, _SAMPLE = _renamed("_forward_step"), _renamed("_sample_async")
