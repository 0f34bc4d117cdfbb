"""The front end. As in the real one, the model runs in MPI-spawned workers, even for one rank."""

import os
import sys
from types import SimpleNamespace

from tensorrt_llm.executor.worker import worker_main

_DEFAULTS = {
    "backend": "pytorch",
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "max_num_tokens": 32,
    "max_seq_len": 128,
    "cuda_graph_config": {"batch_sizes": [1, 4], "enable_padding": True},
    "speculative_config": None,
    "encode_only": False,
    "sizes_warmed_up": None,  # This one is the stand-in's own.
    "torch_compile_config": None,
    "disable_overlap_scheduler": False,
    "enable_autotuner": True,
    "attn_backend": "TRTLLM",
    "moe_config": {"backend": "CUTLASS"},
    "max_attention_window": None,
}


class LLM:
    def __init__(self, model, **arguments):
        given = {
            name: SimpleNamespace(**v) if isinstance(v, dict) else v for name, v in (_DEFAULTS | arguments).items()
        }
        self.args = SimpleNamespace(model=model, **given)

    def generate(self, requests):
        if os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1":
            return worker_main(self.args, requests)
        from mpi4py.futures import MPIPoolExecutor

        ranks = self.args.tensor_parallel_size * self.args.pipeline_parallel_size
        passed_on = {name: value for name, value in os.environ.items() if name.startswith(("TRTLLM", "TLLM"))}
        with MPIPoolExecutor(max_workers=ranks, path=sys.path, env=passed_on) as pool:
            futures = [pool.submit(worker_main, self.args, requests) for _ in range(ranks)]
            return [future.result() for future in futures][-1]
