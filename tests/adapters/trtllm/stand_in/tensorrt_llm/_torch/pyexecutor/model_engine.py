import json
from pathlib import Path
from types import SimpleNamespace

import torch

from tensorrt_llm._torch.models.modeling_llama import LlamaForCausalLM
from tensorrt_llm._torch.pyexecutor.cuda_graph_runner import CUDAGraphRunner
from tensorrt_llm._torch.pyexecutor.scheduler import LlmRequest, ScheduledRequests

FAILING_CHUNK = 31  # A chunk of this length fails before the model is reached.


class PyTorchModelEngine:
    def __init__(self, model_path, mapping, llm_args, drafts=0):
        config = SimpleNamespace(**json.loads(Path(model_path, "config.json").read_text()))
        self.mapping, self.llm_args, self._drafts = mapping, llm_args, drafts
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("cuda"):
            self.model = LlamaForCausalLM(config, mapping, llm_args)
            self.cuda_graph_runner = CUDAGraphRunner(llm_args.cuda_graph_config)
            self._ids, self._positions, self._lengths = (torch.zeros(64, dtype=torch.int32) for _ in range(3))
        torch.set_default_dtype(torch.float32)
        if llm_args.torch_compile_config:  # By default its backend does without Inductor.
            self.model.model = torch.compile(self.model.model, backend="eager", fullgraph=True, dynamic=True)

    def warmup(self, resource_manager):
        for length in (8, 1):
            self.forward(ScheduledRequests([LlmRequest(-1, length, chunk=length)], []), resource_manager)
        self.cuda_graph_runner.graphs.clear()
        # 1.2 captures a size that warm-up passed over when traffic first meets it.
        for size in self.cuda_graph_runner.supported_batch_sizes[: self.llm_args.sizes_warmed_up]:
            self.forward(ScheduledRequests([], [LlmRequest(-1, 2)] * size), resource_manager)

    def prepare_inputs(self, lengths, contexts=(), manager=None, new_tensors_device=None):
        ids, positions, seq_lens = (
            self._ids[: sum(lengths)],
            self._positions[: sum(lengths)],
            self._lengths[: len(lengths)],
        )
        for tensor, values in ((ids, [0] * len(ids)), (positions, range(len(ids))), (seq_lens, lengths)):
            tensor.copy_(torch.tensor(values, dtype=torch.int32, pin_memory=True), non_blocking=True)
        if new_tensors_device is not None:  # The last step's tokens have not reached the host.
            positions.add_(1)
        metadata = SimpleNamespace(
            seq_lens_cuda=seq_lens,
            num_contexts=len(contexts),
            num_cached=sum(request.context_current_position for request in contexts),
            kv_cache_manager=manager,
            block_offsets=manager and manager.block_offsets,
        )
        return {"attn_metadata": metadata, "input_ids": ids, "position_ids": positions}

    @torch.inference_mode()
    def forward(self, scheduled_requests, resource_manager, new_tensors_device=None):
        runner, contexts = self.cuda_graph_runner, scheduled_requests.context_requests
        key, chunks = runner.padded_size(scheduled_requests), [request.context_chunk_size for request in contexts]
        lengths = chunks + [1 + self._drafts] * (key or len(scheduled_requests.generation_requests))
        manager = resource_manager.resource_managers["kv_cache_manager"]
        inputs = self.prepare_inputs(lengths, contexts, manager, new_tensors_device)
        if FAILING_CHUNK in chunks:
            raise MemoryError
        if key is None:
            return {"logits": self.model.forward(**inputs)}
        if key not in runner.graphs:
            runner.capture(key, lambda given: self.model.forward(**given), inputs)
        return {"logits": runner.replay(key, inputs)}

    @torch.inference_mode()
    def encode(self, lengths):
        return self.model.forward(**self.prepare_inputs(lengths, [LlmRequest(-1, n) for n in lengths]))
