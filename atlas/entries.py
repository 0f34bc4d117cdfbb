"""The models, engines and GPUs that the atlas holds."""

from dataclasses import replace

from atlas.starts import Start

TITLES = {
    "llama-3-8b": "Llama-3-8B",
    "llama-3-8b-fp8": "Llama-3-8B, FP8",
    "llama-3-70b": "Llama-3-70B",
    "llama-3-70b-fp8": "Llama-3-70B, FP8",
    "qwen3-8b": "Qwen3-8B",
    "qwen3-8b-fp8": "Qwen3-8B, block FP8",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
    "gpt-oss-20b": "gpt-oss-20b, MXFP4",
    "deepseek-v3": "DeepSeek-V3, block FP8",
    "qwen3.5-27b": "Qwen3.5-27B",
}
# These are no other model, but a way of serving one. Only vLLM is started for them, and they have no plan.
SET_UPS = {"deepseek-v3-mtp": "DeepSeek-V3, expert parallel, with MTP"}
EVERY_TITLE = TITLES | SET_UPS
_TP = {"deepseek-v3-mtp": 2, "llama-3-70b": 4, "llama-3-70b-fp8": 2}
_FEW_GRAPHS = "--cuda-graph-bs-decode 1 32 256 --cuda-graph-bs-prefill 2048 4096"
_ARGUMENTS = {
    # FlashInfer's experts, which are vLLM's choice on an H100, need a download.
    ("qwen3-30b-a3b", "vllm", "H100"): "--moe-backend triton",
    ("deepseek-v3", "vllm", "H100"): "--moe-backend triton",
    ("deepseek-v3-mtp", "vllm", "H100"): (
        "--moe-backend triton --enable-expert-parallel --max-model-len 8192 --cudagraph-capture-sizes 2 64 512 "
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1"
    ),
    # With the default of 1,024 vLLM does not start, as the whole model leaves too little room for their states.
    ("qwen3.5-27b", "vllm", "H100"): "--max-num-seqs 256",
    # DeepGEMM builds kernels for each graph's size, so these have graphs only of the sizes that the atlas shows.
    ("qwen3-8b-fp8", "sglang", "H100"): _FEW_GRAPHS,
    ("deepseek-v3", "sglang", "H100"): _FEW_GRAPHS,
    # FlashInfer's attention, which is SGLang's choice on an A100, reads back what a kernel has summed.
    ("llama-3-8b", "sglang", "A100"): "--attention-backend triton",
}


def entry(model: str, engine: str, gpu: str = "H100") -> Start:
    return Start(model, engine, gpu, _TP.get(model, 1), _ARGUMENTS.get((model, engine, gpu), ""))


ENTRIES = (
    *(entry(model, "vllm") for model in EVERY_TITLE),
    *(entry(model, "sglang") for model in TITLES if model != "qwen3.5-27b"),
    *(entry(model, "vllm", "A100") for model in ("llama-3-8b", "llama-3-8b-fp8", "qwen3-30b-a3b", "gpt-oss-20b")),
    entry("llama-3-8b", "sglang", "A100"),
)

# Dense, alternating and hybrid models, each also started with all of its layers.
AT_FULL_DEPTH = {
    scaled: replace(scaled, options="")
    for scaled in (
        *(entry(model, engine) for model in ("llama-3-8b", "gpt-oss-20b") for engine in ("vllm", "sglang")),
        # The whole model has room for no more requests, and both must run the same steps.
        Start("qwen3.5-27b", "vllm", arguments="--max-num-seqs 100 --no-enable-prefix-caching"),
    )
}
