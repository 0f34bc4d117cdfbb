"""serve.py ENGINE_JSON WORKLOAD: stock vLLM serves with the model in the working directory.

The workload is one of workloads.py by its name, or else a number of steps of a busy server.
"""

import asyncio
import json
import resource
import sys
from pathlib import Path

import torch
import workloads
from safetensors.torch import save_file
from vllm import LLM, AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry
from vllm.v1.engine.async_llm import AsyncLLM

# vLLM would import the architecture in a new process first, which takes ten seconds.
registry._run_in_subprocess = lambda function: function()

DEFAULTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_seqs": 8,  # which makes the largest graph one of 16 tokens, or 64 with drafts
    "max_num_batched_tokens": 2048,
    "worker_extension_cls": "step_marks.StepMarks",
}
BUSY = {"max_num_seqs": 32, "max_num_batched_tokens": 512}


def adapter(rank):
    config = json.loads(Path("model/config.json").read_text())
    Path("adapter").mkdir(exist_ok=True)
    settings = {"r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))
    shapes = {"A": (rank, config["hidden_size"]), "B": (config["hidden_size"], rank)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": torch.ones(shape)
        for layer in range(config["num_hidden_layers"])
        for side, shape in shapes.items()
    }
    save_file(tensors, "adapter/adapter_model.safetensors")
    return LoRARequest("adapter", 1, "adapter")


def serve(arguments, workload):
    llm = LLM("model", **arguments)
    lora = adapter(arguments["max_lora_rank"]) if arguments.get("enable_lora") else None
    if lora:
        llm.llm_engine.add_lora(lora)
    if "profiler_config" in arguments:
        llm.start_profile()
    llm.collective_rpc("mark", args=("serving",))
    if workload.isdecimal():
        answers = workloads.busy(llm.llm_engine, lora, int(workload))
    else:
        answers = getattr(workloads, workload)(llm, lora)
    llm.collective_rpc("mark", args=("served",))
    if "profiler_config" in arguments:
        llm.stop_profile()
    llm.llm_engine.engine_core.shutdown()
    return answers


async def serve_on_replicas(arguments, workload):
    """`LLM` has only one."""
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs("model", **arguments))
    await engine.collective_rpc("mark", args=("serving",))
    answers = await getattr(workloads, workload)(engine)
    await engine.wait_for_requests_to_drain()
    await engine.collective_rpc("mark", args=("served",))
    engine.shutdown(timeout=60)
    return answers


if __name__ == "__main__":
    workload = sys.argv[2]
    arguments = DEFAULTS | (BUSY if workload.isdecimal() else {}) | json.loads(sys.argv[1])
    if "data_parallel_size" in arguments:
        answers = asyncio.run(serve_on_replicas(arguments, workload))
    else:
        answers = serve(arguments, workload)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path("results.json").write_text(json.dumps({"asked_and_given": answers, "peak_bytes": peak_bytes}))
