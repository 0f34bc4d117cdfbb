"""The engines that run on the emulated GPU: a few layers each, with the sizes of a public model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support.engine_cases import parametrisers

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 3,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
QWEN3_8B = LLAMA_8B | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "intermediate_size": 12288,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN3_30B_A3B = QWEN3_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 128,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "vocab_size": 201088,
    "quantization_config": {"quant_method": "mxfp4"},
}
# In 16 bits and with a quarter of its experts, so that it fits one GPU.
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "vocab_size": 129280,
    "max_position_embeddings": 8192,
}
QWEN3_5_27B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "text_config": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "mamba_ssm_dtype": "float32",
        "vocab_size": 248320,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
EAGLE_DRAFTER = LLAMA_8B | {"num_hidden_layers": 1}
LORA_RANK = 16
DRAFT_TOKENS = 3


@dataclass
class Case:
    config: dict
    engine: dict = field(default_factory=dict)
    gpus: str = "H100"
    env: dict = field(default_factory=dict)
    workload: str = "mixed"  # a function of tests/adapters/vllm/ledgers/workloads.py
    drafter: dict = field(default_factory=lambda: EAGLE_DRAFTER)
    write_files: Callable | None = None  # into the model's folder, beside its config


CASES = {
    "dense": Case(LLAMA_8B),
    "fp8": Case(QWEN3_8B, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "block-fp8": Case(QWEN3_8B | {"quantization_config": BLOCK_FP8}, env={"VLLM_DEEP_GEMM_WARMUP": "skip"}),
    "experts": Case(QWEN3_30B_A3B, {"moe_backend": "triton"}),
    "gpt-oss": Case(GPT_OSS_20B, {"max_cudagraph_capture_size": 16}),
    "latent": Case(DEEPSEEK_V3, {"moe_backend": "triton"}),
    "hybrid": Case(QWEN3_5_27B, {"language_model_only": True}),
    "tensor-parallel": Case(
        LLAMA_8B,
        {"tensor_parallel_size": 2, "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}}},
        "H100:2",
        {"VLLM_ALLREDUCE_USE_FLASHINFER": "0"},
    ),
    "eager": Case(LLAMA_8B, {"enforce_eager": True}),
    "breakable": Case(LLAMA_8B, env={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}),
    "a100": Case(LLAMA_8B, gpus="A100"),
    "l40s": Case(LLAMA_8B, gpus="L40S"),
    "b200": Case(LLAMA_8B, {"attention_backend": "TRITON_ATTN", "max_cudagraph_capture_size": 16}, "B200"),
    # FlashInfer builds these two with nvcc, in several minutes each.
    "default-sampler": Case(LLAMA_8B, env={"VLLM_USE_FLASHINFER_SAMPLER": "1"}),
    "default-all-reduce": Case(LLAMA_8B, {"tensor_parallel_size": 2}, "H100:2"),
    "lora": Case(LLAMA_8B, {"enable_lora": True, "max_lora_rank": LORA_RANK}),
    "drafts": Case(
        LLAMA_8B,
        {"speculative_config": {"method": "eagle", "model": "drafter", "num_speculative_tokens": DRAFT_TOKENS}},
    ),
}
IN_EVERY_TEST_RUN = ("dense", "experts", "drafts")
fresh_start, for_cases = parametrisers(CASES, IN_EVERY_TEST_RUN)
