"""Gives vLLM what it needs in place of results on the emulated GPU, where no kernel runs."""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy
import torch

from ledgerprobe.probe import settings
from ledgerprobe.probe.patches import Patches
from ledgerprobe_vllm.remedies import remedy_for


def prepare_worker(worker: Any) -> None:
    """This changes the engine, with or without the probe."""
    # A script may have named its own caches since the launcher named ours.
    os.environ.update(json.loads(os.environ[settings.EMULATOR_CACHES]))
    worker.vllm_config.compilation_config.cache_dir = ""
    # cuDNN links CUDA's runtime statically, and so cannot start. Encoders then take PyTorch's own kernels.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    Patches().wrap(worker, "sample_tokens", lambda sample_tokens: _with_tokens(worker, sample_tokens))
    for method in ("load_model", "determine_available_memory", "initialize_from_config", "compile_or_warm_up_model"):
        Patches().wrap(worker, method, _with_remedy)
    if worker.vllm_config.lora_config:
        from vllm.lora.ops.triton_ops import lora_kernel_metadata

        lora_kernel_metadata.torch = _TorchWithAdapterCounts()
    if worker.parallel_config.world_size > 1:
        from cuda.bindings import runtime

        # FlashInfer's all-reduce makes this one call into a statically linked runtime, which cannot start here.
        runtime.cudaSetDevice = lambda device: (torch.cuda.set_device(device) or runtime.cudaError_t.cudaSuccess,)


def _with_remedy(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def start(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if remedy := remedy_for(error):
                raise RuntimeError(f"ledgerprobe: {remedy}") from error
            raise

    return start


class _TorchWithAdapterCounts:
    """LoRA asks the device which adapters a batch uses. Its table was uploaded, so the host can work that out."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def all(is_without_adapter: Any) -> Any:
        result = torch.all(is_without_adapter)
        _on_host(result)[:] = (_on_host(sys._getframe(1).f_locals["token_lora_mapping"]) == -1).all()
        return result

    @staticmethod
    def unique(adapters: Any, **_options: Any) -> Any:
        """Its own kernels cannot be launched, as it sizes its result by what they count."""
        found = numpy.unique(_on_host(adapters), return_counts=True)
        return [torch.from_numpy(column).to(adapters.device) for column in found]


def _on_host(tensor: Any) -> Any:
    """The emulated GPU's memory is the host's."""
    memory = (ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr())
    return numpy.frombuffer(memory, str(tensor.dtype).removeprefix("torch."))


def _with_tokens(worker: Any, sample_tokens: Callable[..., Any]) -> Callable[..., Any]:
    # In every common vocabulary this is an ordinary word piece, which stops nothing.
    token = worker.model_config.get_vocab_size() // 16

    @wraps(sample_tokens)
    def sample(grammar_output: Any) -> Any:
        batch = getattr(getattr(worker.model_runner, "execute_model_state", None), "input_batch", None)
        output = sample_tokens(grammar_output)
        if hasattr(output, "num_sampled_tokens_np"):  # the V1 runner counts on the host, and needs none of this
            _fill(output, batch, token)
        return output

    return sample


def _fill(output: Any, batch: Any, token: int) -> None:
    """A request samples once its prompt is done, and accepts the first half of its drafts, rounded up."""
    requests = batch.num_reqs
    drafts = 0 if batch.num_draft_tokens_per_req is None else batch.num_draft_tokens_per_req
    prompt_done = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
    output.num_sampled_tokens_np[:requests] = prompt_done * (1 + (drafts + 1) // 2)
    output.sampled_token_ids[:] = token
    for name in ("num_drafted_tokens_per_req_np", "num_verified_tokens_per_req_np"):
        if (counts := getattr(output, name, None)) is not None:
            counts[:requests] = drafts
    # What was copied back is whatever the memory last held, and the detokeniser would look those ids up.
    for table in filter(None, (output.logprobs_tensors, *output.prompt_logprobs_dict.values())):
        table.logprob_token_ids.numpy()[:] = token
        table.logprobs.numpy()[:] = 0
        table.selected_token_ranks.numpy()[:] = 1
