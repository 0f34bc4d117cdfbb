"""What the adapter hooks, for `ledgerprobe doctor`. Each has the places where one version or another keeps it."""

ENGINE = "tensorrt_llm"

_PACKAGE = "tensorrt_llm._torch.pyexecutor"
_GRAPHS = f"{_PACKAGE}.cuda_graph_runner:CUDAGraphRunner"

HOOKS: dict[str, tuple[str, ...]] = {
    "steps": (f"{_PACKAGE}.py_executor:PyExecutor._forward_step",),
    "sampler": (f"{_PACKAGE}.py_executor:PyExecutor._sample_async",),
    "forward": (
        f"{_PACKAGE}.engine.model_call:ModelCaller",
        f"{_PACKAGE}.model_engine:PyTorchModelEngine.model_forward",
    ),
    "graph capture": (f"{_GRAPHS}.capture",),
    "graph replay": (f"{_GRAPHS}.replay",),
}
