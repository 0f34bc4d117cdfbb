"""What the adapter hooks, for `ledgerprobe doctor`. Each has the places where one version or another keeps it."""

ENGINE = "vllm"

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_RUNNERS = (
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
)
_WORKER_METHODS = ("load_model", "compile_or_warm_up_model", "execute_model", "sample_tokens", "execute_dummy_batch")

HOOKS: dict[str, tuple[str, ...]] = {
    **{method: (f"{_WORKER}.{method}",) for method in _WORKER_METHODS},
    "forward context": ("vllm.forward_context:override_forward_context",),
    "graph capture": tuple(f"{runner}.capture_model" for runner in _RUNNERS),
    "full graphs": ("vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.run_fullgraph",),
    "cache loads": ("vllm.compilation.decorators:_try_load_aot_compiled_fn",),
    "compiles": ("vllm.compilation.decorators:monitor_torch_compile",),
}
