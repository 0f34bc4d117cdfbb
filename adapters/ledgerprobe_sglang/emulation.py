"""Gives SGLang what it needs in place of results on the emulated GPU, where no kernel runs."""

import ctypes
import traceback
from functools import partial
from typing import Any

from cuda.bindings import driver, runtime

from ledgerprobe.adapter import Hooks, prepare_emulated_process, say


def prepare_scheduler(scheduler: Any) -> None:
    """This changes the engine, with or without the probe."""
    prepare_emulated_process()
    # SGLang's graphs make these two calls into a statically linked runtime, which cannot start here.
    runtime.cudaStreamGetCaptureInfo = _capture_status
    runtime.cudaGraphUpload = lambda _graph, _stream: (runtime.cudaError_t.cudaSuccess,)
    hooks = Hooks()
    hooks.add(scheduler, "run_event_loop", partial(_make_up_tokens, scheduler))

    for method in ("init_all_cuda_graphs", "run_batch"):
        hooks.add(scheduler, method, on_error=_name_remedy)
    hooks.add(scheduler, "init_model_worker", _prepare_fused_all_reduce)

    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod

    # This compares the cache's scales with 0, for which the device would need a kernel.
    to_host, back = partial(_move_scales, "cpu"), lambda _, *args: _move_scales("cuda", *args)
    hooks.add(BaseKVCacheMethod, "process_weights_after_loading", to_host, back)


def _prepare_fused_all_reduce(*_args: Any, **_kwargs: Any) -> None:
    """SGLang silently does without FlashInfer's all-reduce if that cannot set itself up.

    It opens CUDA's runtime by its path, and sends its handles through NCCL, which moves nothing here.
    """
    from flashinfer.comm import cuda_ipc
    from sglang.srt.layers.flashinfer_comm_fusion import _TorchDistBackend
    from torch import distributed

    def allgather(backend: Any, data: object) -> list[object]:
        gathered: list[object] = [None] * backend.Get_size()
        distributed.all_gather_object(gathered, data, group=backend._cpu_group)
        return gathered

    if _TorchDistBackend:
        _TorchDistBackend.allgather = allgather
    cuda_ipc.cudart._library = cuda_ipc.CudaRTLibrary("libcuda.so.1")


def _name_remedy(error: BaseException) -> None:
    """FlashInfer plans its attention from sums that a kernel has made."""
    if "flashinfer_backend" in "".join(traceback.format_exception(error)):
        say("FlashInfer's attention cannot run on the emulated GPU; to do without, use --attention-backend triton")


def _move_scales(device: str, _method: Any, layer: Any) -> None:
    for scale in (layer.k_scale, layer.v_scale):
        scale.data = scale.data.to(device)


def _capture_status(stream: int) -> tuple[Any, ...]:
    error, status, *rest = driver.cuStreamGetCaptureInfo(stream)
    return runtime.cudaError_t(error.value), runtime.cudaStreamCaptureStatus(status.value), *rest


def _make_up_tokens(scheduler: Any) -> None:
    """What is copied back is whatever the memory last held, and SGLang aborts a request whose token is no token."""
    # In every common vocabulary this is an ordinary word piece, which stops nothing.
    token = scheduler.model_config.vocab_size // 16

    def fill(sampled: Any, logits: Any, *_args: Any, **_kwargs: Any) -> None:
        for ids in (sampled, *(logits.next_token_top_logprobs_idx or ())):
            _fill(ids, token)

    Hooks().add(scheduler.tp_worker.model_runner, "sample", after=fill)

    def accept_half(result: Any, batch: Any, *_args: Any, **_kwargs: Any) -> None:
        """A request accepts the first half of its drafts, rounded up."""
        accepted = 1 + scheduler.draft_worker.speculative_num_draft_tokens // 2
        _fill(result.next_token_ids, token)
        _fill(result.accept_lens, accepted)
        _write(result.new_seq_lens, [request.seqlen - 1 + accepted for request in batch.reqs])

    if getattr(scheduler, "draft_worker", None):
        Hooks().add(scheduler.draft_worker, "verify", after=accept_half)


def _fill(ids: Any, token: int) -> None:
    if hasattr(ids, "data_ptr"):
        _write(ids, [token] * ids.numel())


def _write(tensor: Any, numbers: list[int]) -> None:
    """The emulated GPU's memory is the host's."""
    data = b"".join(number.to_bytes(tensor.element_size(), "little") for number in numbers)
    ctypes.memmove(tensor.data_ptr(), data, min(len(data), tensor.nbytes))
