from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tensorrt_llm import OLD
from tensorrt_llm._torch.pyexecutor.llm_request import dummy_batch

_DEVICE = ThreadPoolExecutor(1)


class CUDAGraph:
    """A replay runs no code that the calling thread can see. Here it runs the pass again on another."""

    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        self.output = _DEVICE.submit(torch.inference_mode()(self.work)).result()


torch.cuda.CUDAGraph = CUDAGraph


class KeyType(NamedTuple):
    batch_size: int
    draft_len: int
    is_first_draft: bool


class CUDAGraphRunner:
    WARMUP_STEPS = 2 if OLD else 1

    def __init__(self, config):
        self.supported_batch_sizes = config.batch_sizes if config else []
        self.padding_enabled = bool(config and config.enable_padding)
        self.graphs, self.inputs = {}, {}

    @contextmanager
    def pad_batch(self, batch):
        size = len(batch.generation_requests)
        if self.padding_enabled and not batch.context_requests:
            padded = next((n for n in self.supported_batch_sizes if n >= size), size)
            batch.generation_requests += dummy_batch(padded - size)
        try:
            yield batch
        finally:
            del batch.generation_requests[size:]

    def key_for(self, batch):
        key = (len(batch.generation_requests), 0, False)
        if not batch.context_requests and key[0] in self.supported_batch_sizes:
            return key if OLD else KeyType(*key)
        return None

    def capture(self, key, forward_fn, initial_inputs, enable_spec_decode=False, postprocess_fn=None):
        inputs = self.inputs[key] = dict(initial_inputs)
        for _ in range(self.WARMUP_STEPS):
            forward_fn(inputs)
        graph = self.graphs[key] = torch.cuda.CUDAGraph()
        graph.capture_begin()
        forward_fn(inputs)
        graph.capture_end()
        graph.work = lambda: forward_fn(inputs)

    def replay(self, key, current_inputs):
        inputs = self.inputs[key]
        for name in ("input_ids", "position_ids"):
            inputs[name].copy_(current_inputs[name])
        inputs["attn_metadata"] = current_inputs["attn_metadata"]
        self.graphs[key].replay()
        return self.graphs[key].output
