"""The SGLang engines that run on the emulated GPU. Their models are those that vLLM's tests run."""

from tests.support.engine_cases import parametrisers
from tests.support.vllm.cases import DEEPSEEK_V3, GPT_OSS_20B, LLAMA_8B, QWEN3_8B, QWEN3_30B_A3B, Case
from tests.support.vllm.production import EAGLE_3, LLAMA, VOCABULARY

NO_GRAPHS = {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}

CASES = {
    "dense": Case(LLAMA_8B),
    "experts": Case(QWEN3_30B_A3B),
    "tensor-parallel": Case(LLAMA_8B, {"tp_size": 2}, "H100:2"),
    "eager": Case(LLAMA_8B, NO_GRAPHS | {"disable_overlap_schedule": True}),
    "full-prefill": Case(LLAMA_8B, {"cuda_graph_backend_prefill": "full"}),
    "mixed-chunks": Case(LLAMA_8B, {"enable_mixed_chunk": True, "page_size": 16}),
    "fp8": Case(QWEN3_8B, {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
    "gpt-oss": Case(GPT_OSS_20B),
    "latent": Case(DEEPSEEK_V3 | {"moe_layer_freq": 1}),
}
IN_EVERY_TEST_RUN = ("dense",)
fresh_start, for_cases = parametrisers(CASES, IN_EVERY_TEST_RUN)

SPECULATION = {
    "speculative_algorithm": "EAGLE3",
    "speculative_draft_model_path": "drafter",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
QWEN3_NEXT = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "num_experts": 32,
    "vocab_size": VOCABULARY,
}
PRODUCTION = {
    "eagle3": Case(
        LLAMA | {"num_hidden_layers": 8}, SPECULATION, drafter=EAGLE_3 | {"architectures": ["LlamaForCausalLMEagle3"]}
    ),
    # Its radix cache plans the checkpoints of states from numbers that a kernel works out.
    "hybrid": Case(QWEN3_NEXT, {"disable_radix_cache": True}),
}
EVERY_CASE = CASES | PRODUCTION
_, for_production = parametrisers(PRODUCTION, in_every_test_run=())
