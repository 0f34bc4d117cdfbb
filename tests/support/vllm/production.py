"""Set-ups that production adds to a dense model on one replica, each with the traffic that shows it."""

import json

from tests.support.engine_cases import parametrisers
from tests.support.vllm.cases import CASES, DEEPSEEK_V3, LLAMA_8B, QWEN3_8B, QWEN3_30B_A3B, Case

VOCABULARY = 49152
LLAMA = LLAMA_8B | {"vocab_size": VOCABULARY}
EAGLE_3 = LLAMA | {"architectures": ["Eagle3LlamaForCausalLM"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
EXPERTS = QWEN3_30B_A3B | {"num_hidden_layers": 2, "vocab_size": VOCABULARY}
DEEPSEEK = DEEPSEEK_V3 | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "vocab_size": VOCABULARY}
VISION_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
QWEN3_VL = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "tie_word_embeddings": False,
    **{f"{name}_token_id": VOCABULARY + at for at, name in enumerate(("vision_start", "vision_end", "image", "video"))},
    "text_config": {name: value for name, value in QWEN3_8B.items() if name != "architectures"}
    | {
        "model_type": "qwen3_vl_text",
        "num_hidden_layers": 2,
        "vocab_size": VOCABULARY + 128,
        "rope_parameters": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {
        "depth": 3,
        "deepstack_visual_indexes": [1],
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "out_hidden_size": 4096,
        "patch_size": 16,
    },
}
MINI_LM = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "num_hidden_layers": 2,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "vocab_size": 30522,
}
NEMOTRON_H = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "dtype": "bfloat16",
    "layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"],
    "max_position_embeddings": 8192,
}
FALCON_H1 = {
    "architectures": ["FalconH1ForCausalLM"],
    "model_type": "falcon_h1",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
}
GRANITE = LLAMA | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "residual_multiplier": 0.22,
    "embedding_multiplier": 12.0,
    "logits_scaling": 16.0,
}


def _write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def write_tokenizer(folder, special=(), size=1000):
    """Each word is a token's number."""
    words = {str(number): number for number in range(size)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": size + at, "content": text, **flags} for at, text in enumerate(special)],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "0"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "0", "eos_token": "2"},
    }
    _write(folder, files)


def write_image_files(folder):
    sizes = {"size": {"longest_edge": 1024 * 1024, "shortest_edge": 256 * 256}, "patch_size": 16}
    common = sizes | {"processor_class": "Qwen3VLProcessor"}
    files = {
        "preprocessor_config.json": common | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": common | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    _write(folder, files)
    write_tokenizer(folder, VISION_TOKENS, VOCABULARY)


def _connector(name, **settings):
    transfer = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}
    # The example cannot load a prompt that it stored in chunks, so every step has room for whole prompts.
    return {"kv_transfer_config": transfer, "enable_prefix_caching": False, "max_num_batched_tokens": 8192}


PRODUCTION = {
    "expert-parallel": Case(
        EXPERTS,
        {"moe_backend": "triton", "data_parallel_size": 2, "enable_expert_parallel": True},
        "H100:2",
        {"VLLM_ENABLE_V1_MULTIPROCESSING": 1, "VLLM_WORKER_MULTIPROC_METHOD": "fork"},
        workload="uneven_replicas",
    ),
    "connector": Case(LLAMA, _connector("ExampleConnector", shared_storage_path="stored-caches"), workload="twice"),
    "offloading": Case(LLAMA, _connector("OffloadingConnector", cpu_bytes_to_use=2**28), workload="twice"),
    "mtp": Case(
        DEEPSEEK,
        {"moe_backend": "triton", "speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
        workload="one_at_a_time",
    ),
    "eagle3": Case(
        LLAMA,
        {"speculative_config": {"method": "eagle3", "model": "drafter", "num_speculative_tokens": 3}},
        drafter=EAGLE_3,
    ),
    "images": Case(
        QWEN3_VL,
        {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 2, "video": 0}},
        workload="images",
        write_files=write_image_files,
    ),
    "embedding": Case(
        MINI_LM,
        {"runner": "pooling", "max_model_len": 512, "skip_tokenizer_init": False},
        workload="embeddings",
        write_files=write_tokenizer,
    ),
    "nemotron-h": Case(NEMOTRON_H),
    "falcon-h1": Case(FALCON_H1),
    "granite": Case(GRANITE),
}
EVERY_CASE = CASES | PRODUCTION
_, for_production = parametrisers(PRODUCTION, in_every_test_run=())
