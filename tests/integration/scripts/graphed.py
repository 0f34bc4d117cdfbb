"""Puts vLLM's own graph wrappers around its model on a CPU, over the stand-in graph class."""

import sys
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

import torch
from vllm.compilation import breakable_cudagraph, cuda_graph
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.utils import torch_utils
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker

sys.path.append(str(Path(__file__).parents[2]))
from stand_in_cuda import StandInStream, stand_in_graphs

SIZES = (1, 2, 3)
_FOR_GOOD = ExitStack()


def weak_reference(tensor):
    """As vLLM's operator does, a new storage at the same address."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    held = tensor.untyped_storage()
    skipped = tensor.data_ptr() - held.data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, held.nbytes() - skipped)
    _FOR_GOOD.callback(lambda: tensor)  # the graph's pool
    with torch._C._DisableTorchDispatch():
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _install(wrapper_class, mode):
    _FOR_GOOD.enter_context(stand_in_graphs())
    torch_utils.weak_ref_tensor = breakable_cudagraph.weak_ref_tensor = weak_reference
    for module in (cuda_graph, breakable_cudagraph):
        module.capture_pool, module.current_stream = lambda *_: nullcontext(), lambda: None
    type(current_platform).get_global_graph_pool = lambda _: None
    torch.accelerator.empty_cache = lambda: None
    set_context, warm_up, captured = (
        standalone_model_runner.set_forward_context,
        CPUWorker.compile_or_warm_up_model,
        set(),
    )

    def set_context_with_graphs(*args, num_tokens, **kwargs):
        chosen = mode if num_tokens in captured else CUDAGraphMode.NONE
        return set_context(*args, num_tokens=num_tokens, cudagraph_runtime_mode=chosen, **kwargs)

    def capture_model(runner):
        model = runner.model
        runner.model, runner.get_model = wrapper_class(model, runner.vllm_config, runtime_mode=mode), lambda: model
        captured.update(SIZES)
        with StandInStream():
            for size in SIZES:
                runner._dummy_run(size, uniform_decode=True)

    def capture_and_warm_up(worker):
        worker.model_runner.capture_model()
        return warm_up(worker)

    standalone_model_runner.set_forward_context = set_context_with_graphs
    standalone_model_runner.StandaloneCPUModelRunner.capture_model = capture_model
    CPUWorker.compile_or_warm_up_model = capture_and_warm_up


full = partial(_install, cuda_graph.CUDAGraphWrapper, CUDAGraphMode.FULL)
breakable = partial(_install, breakable_cudagraph.BreakableCUDAGraphWrapper, CUDAGraphMode.PIECEWISE)
