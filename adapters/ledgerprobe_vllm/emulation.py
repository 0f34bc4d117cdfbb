"""Gives vLLM what it needs in place of results on the emulated GPU, where no kernel runs."""

import ctypes
import sys
from typing import Any

import numpy
import torch

from ledgerprobe.adapter import Hooks, prepare_emulated_process, say
from ledgerprobe_vllm.emulator_remedies import remedy_for


def prepare_worker(worker: Any) -> None:
    """This changes the engine, with or without the probe."""
    prepare_emulated_process()
    worker.vllm_config.compilation_config.cache_dir = ""
    hooks, tokens = Hooks(), _MadeUpTokens(worker)
    hooks.add(worker, "sample_tokens", tokens.note_batch, tokens.fill)
    for method in ("load_model", "determine_available_memory", "initialize_from_config", "compile_or_warm_up_model"):
        hooks.add(worker, method, on_error=_name_remedy)
    # One set of hooks takes each method once, and `load_model` is already among those above.
    Hooks().add(worker, "load_model", _size_repeats_on_host, _size_repeats_on_device)
    if worker.vllm_config.lora_config:
        from vllm.lora.ops.triton_ops import lora_kernel_metadata

        lora_kernel_metadata.torch = _TorchWithAdapterCounts()


def _name_remedy(error: BaseException) -> None:
    if not (remedy := remedy_for(error)):
        return
    if hasattr(error, "add_note"):  # from Python 3.11; it ends the traceback, where the user will look
        error.add_note(f"ledgerprobe: {remedy}")
    else:
        say(remedy)


def _size_repeats_on_host(*_args: Any, **_kwargs: Any) -> None:
    """Marlin repeats a checkpoint's scales by counts that it has uploaded, and the device would sum them."""
    repeat = torch.Tensor.repeat_interleave

    def sized(tensor: Any, repeats: Any, *args: Any, **options: Any) -> Any:
        if torch.is_tensor(repeats) and repeats.is_cuda and repeats.numel() > 1:
            options.setdefault("output_size", int(_on_host(repeats).sum()))
        return repeat(tensor, repeats, *args, **options)

    torch.Tensor.repeat_interleave = sized


def _size_repeats_on_device(*_args: Any, **_kwargs: Any) -> None:
    del torch.Tensor.repeat_interleave  # which leaves the inherited one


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


class _MadeUpTokens:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._batch: Any = None
        # In every common vocabulary this is an ordinary word piece, which stops nothing.
        self._token = worker.model_config.get_vocab_size() // 16

    def note_batch(self, *_args: Any, **_kwargs: Any) -> None:
        self._batch = getattr(getattr(self._worker.model_runner, "execute_model_state", None), "input_batch", None)

    def fill(self, output: Any, *_args: Any, **_kwargs: Any) -> None:
        batch, self._batch = self._batch, None
        if hasattr(output, "num_sampled_tokens_np"):  # the V1 runner counts on the host, and needs none of this
            _fill(output, batch, self._token)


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
