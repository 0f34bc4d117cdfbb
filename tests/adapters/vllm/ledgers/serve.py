"""serve.py ENGINE_JSON BUSY_STEPS: stock vLLM serves with the model in the working directory.

The workload is a short fixed one, or else that many steps of a busy server.
"""

import json
import random
import resource
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry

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
GREEDY = {"temperature": 0}
# Prompt lengths, new tokens and sampling. The first prompt fits a graph, and the longest is cut in two.
WORKLOAD = [
    ([10], 9, GREEDY),
    ([100], 9, GREEDY),
    ([30, 40, 50], 24, GREEDY),
    ([20, 3000], 12, GREEDY),
    ([700, 5], 6, {"temperature": 0.8, "top_p": 0.9, "logprobs": 2}),
]
BUSY = {"max_num_seqs": 32, "max_num_batched_tokens": 512}
MIXED_SAMPLING = [
    *[GREEDY] * 20,
    *[{"temperature": 0.7, "top_p": 0.9}] * 3,
    {"temperature": 1, "top_k": 40},
    {"temperature": 0.7, "frequency_penalty": 0.5},
    {"temperature": 0, "logprobs": 2},
]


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


def serve(llm, lora):
    answers = []
    for lengths, new_tokens, sampling in WORKLOAD:
        prompts = [{"prompt_token_ids": [3 + (7 * at + length) % 900 for at in range(length)]} for length in lengths]
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False, **sampling)
        results = llm.generate(prompts, params, use_tqdm=False, lora_request=lora)
        answers += [(new_tokens, len(result.outputs[0].token_ids)) for result in results]
    return answers


def serve_twice(llm):
    """A KV connector stores these prompts the first time, and loads them the second."""
    prompts = [{"prompt_token_ids": [3 + number] * 600} for number in range(12)]
    for _ in range(2):
        llm.generate(prompts, SamplingParams(max_tokens=4, ignore_eos=True, detokenize=False, **GREEDY), use_tqdm=False)
    return []


def serve_busily(engine, lora, steps):
    """Requests come and go. Some share a prefix, some are cut into chunks, and some use the adapter."""
    choose, prefix, arrivals = random.Random(0), list(range(3, 203)), 0
    for step in range(steps):
        load = (32, 32, 12, 3)[step // 100 % 4]
        for _ in range(load - engine.get_num_unfinished_requests()):
            length = choose.randrange(600, 1500) if choose.random() < 0.02 else choose.randrange(5, 80)
            prompt = prefix * (choose.random() < 0.3) + choose.choices(range(3, 900), k=length)
            sampling, new_tokens = choose.choice(MIXED_SAMPLING), choose.randrange(5, 80)
            params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False, **sampling)
            arrivals += 1
            own_lora = lora if choose.random() < 0.3 else None
            engine.add_request(str(arrivals), {"prompt_token_ids": prompt}, params, lora_request=own_lora)
        engine.step()
    while engine.has_unfinished_requests():
        engine.step()
    return []


if __name__ == "__main__":
    busy_steps = int(sys.argv[2])
    arguments = DEFAULTS | (BUSY if busy_steps else {}) | json.loads(sys.argv[1])
    llm = LLM("model", **arguments)
    lora = adapter(arguments["max_lora_rank"]) if arguments.get("enable_lora") else None
    if lora:
        llm.llm_engine.add_lora(lora)
    if "profiler_config" in arguments:
        llm.start_profile()
    llm.collective_rpc("mark", args=("serving",))
    if busy_steps:
        answers = serve_busily(llm.llm_engine, lora, busy_steps)
    else:
        answers = serve_twice(llm) if "kv_transfer_config" in arguments else serve(llm, lora)
    llm.collective_rpc("mark", args=("served",))
    if "profiler_config" in arguments:
        llm.stop_profile()
    llm.llm_engine.engine_core.shutdown()
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path("results.json").write_text(json.dumps({"asked_and_given": answers, "peak_bytes": peak_bytes}))
