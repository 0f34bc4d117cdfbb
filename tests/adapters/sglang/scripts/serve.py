"""serve.py ENGINE_JSON BUSY_REQUESTS [TRACES]: stock SGLang serves with the model in the working directory.

The workload is a short fixed one, or else that many requests to a busy server. With TRACES, SGLang's own
profiler watches it and writes to that directory.
"""

import asyncio
import json
import random
import sys
from pathlib import Path

import sglang
import step_marks  # noqa: F401  (each scheduler imports this file again, and so gets the marks)

DEFAULTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "context_length": 4096,
    "max_running_requests": 8,
    "chunked_prefill_size": 2048,
    "cuda_graph_max_bs_prefill": 128,
    "sampling_backend": "pytorch",  # nvcc takes minutes to build FlashInfer's sampler
    "host": "127.0.0.1",
    "log_level": "info",
    "watchdog_timeout": 3000,
}
GREEDY = {"temperature": 0}
# Prompt lengths, new tokens and sampling, as vLLM's tests have them. The longest is cut in two. A prompt's tokens
# follow from its length, so the last batch finds one of its prompts in the radix cache.
WORKLOAD = [
    ([10], 9, GREEDY),
    ([100], 9, GREEDY),
    ([30, 40, 50], 24, GREEDY),
    ([20, 3000], 12, GREEDY),
    ([700, 5], 6, {"temperature": 0.8, "top_p": 0.9, "logprobs": 2}),
    ([100, 60], 6, GREEDY),
]
BUSY = {"max_running_requests": 32, "chunked_prefill_size": 512, "max_total_tokens": 8000}  # so that it evicts
MIXED_SAMPLING = [
    *[GREEDY] * 20,
    *[{"temperature": 0.7, "top_p": 0.9}] * 3,
    {"temperature": 1, "top_k": 40},
    {"temperature": 0.7, "frequency_penalty": 0.5},
    {"temperature": 0, "logprobs": 2},
]


def options(new_tokens, sampling):
    params = {"max_new_tokens": new_tokens, "ignore_eos": True, **sampling}
    logprobs = params.pop("logprobs", 0)
    return {"sampling_params": params, "return_logprob": bool(logprobs), "top_logprobs_num": logprobs}


def answer(asked, result):
    meta = result["meta_info"]
    return {"asked": asked, "given": len(result["output_ids"])} | {
        name: meta[name] for name in ("prompt_tokens", "cached_tokens")
    }


def serve(engine):
    answers = []
    for lengths, new_tokens, sampling in WORKLOAD:
        prompts = [[3 + (7 * at + length) % 900 for at in range(length)] for length in lengths]
        answers += [
            answer(new_tokens, each) for each in engine.generate(input_ids=prompts, **options(new_tokens, sampling))
        ]
    return answers


async def serve_busily(engine, requests):
    """Requests come and go. Some share a prefix, and some are cut into chunks."""
    choose, prefix, answers = random.Random(0), list(range(3, 203)), []

    async def client(turns):
        for _ in turns:
            length = choose.randrange(600, 1500) if choose.random() < 0.02 else choose.randrange(5, 80)
            prompt = prefix * (choose.random() < 0.3) + choose.choices(range(3, 900), k=length)
            sampling, new_tokens = choose.choice(MIXED_SAMPLING), choose.randrange(5, 80)
            answers.append(
                answer(new_tokens, await engine.async_generate(input_ids=prompt, **options(new_tokens, sampling)))
            )

    for clients, share in ((32, 0.8), (12, 0.15), (3, 0.05)):
        turns = iter(range(round(share * requests)))
        await asyncio.gather(*(client(turns) for _ in range(clients)))
    return answers


if __name__ == "__main__":
    busy_requests, traces = int(sys.argv[2]), sys.argv[3:]
    engine = sglang.Engine(model_path="model", **DEFAULTS | (BUSY if busy_requests else {}) | json.loads(sys.argv[1]))
    if traces:
        engine.start_profile(output_dir=traces[0], with_stack=False, record_shapes=True)
    engine.collective_rpc("mark", text="serving")
    answers = engine.loop.run_until_complete(serve_busily(engine, busy_requests)) if busy_requests else serve(engine)
    engine.collective_rpc("mark", text="served")
    if traces:
        engine.stop_profile()
    engine.shutdown()
    Path("results.json").write_text(json.dumps(answers))
