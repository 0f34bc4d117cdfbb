"""Each architecture of the zoo, by its `model_type`, with the settings that differ from transformers' defaults."""

_UNCHANGED = (
    "apertus", "cohere", "cohere2", "ernie4_5_moe", "exaone4", "falcon", "falcon_h1", "gemma", "gemma2", "gemma3_text",
    "glm4", "gpt2", "gpt_neox", "granite", "granitemoe", "llama", "mamba2", "minicpm3", "mistral", "mixtral",
    "nemotron_h", "olmo2", "olmoe", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "starcoder2",
)  # fmt: skip
CHANGES = {name: {} for name in _UNCHANGED} | {
    "bloom": {"hidden_size": 1024, "n_head": 16, "n_layer": 24},  # The default has heads of 8.
    "deepseek_v3": {"n_routed_experts": 32},  # The default's first layers overfill one GPU.
    "glm4_moe": {"head_dim": 128},  # vLLM needs these two, which the default configs leave out.
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "nemotron": {"num_key_value_heads": 8},  # The default has none.
}
