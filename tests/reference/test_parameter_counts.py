"""The reference ledger's weights, against the models that transformers builds from the same configs."""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from helpers import checked_json, ledgerprobe

CORPUS_CONFIGS = sorted(Path(os.environ.get("LEDGERPROBE_CORPUS", "unset")).glob("configs/*.json"))
# Every supported type that the corpus lacks, with its class's own sizes, and the options that add biases.
CLASSES = [
    *("gemma", "gemma2", "gemma3_text", "glm4_moe", "gpt2", "granite", "mistral", "phi3", "qwen2", "qwen2_moe"),
    *("qwen3_5_moe_text", "qwen3_next", "smollm3"),
]
OPTIONS = [
    {"model_type": "deepseek_v2", "num_experts_per_tok": 6, "q_lora_rank": None},
    {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True},
]


def built_parameters(config):
    settings = {name: value for name, value in config.get("text_config", config).items() if "quant" not in name}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    # The routers' correction is in the checkpoint, although transformers keeps it as a buffer.
    corrections = (buffer for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias"))
    tables = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    only_gathered = sum(table.numel() for table in tables if table is not model.lm_head.weight)
    return sum(tensor.numel() for tensor in (*model.parameters(), *corrections)), only_gathered


def check(path):
    parameters, only_gathered = built_parameters(json.loads(path.read_text()))
    options = ("--batch", 100_000, "--context", 1, "--weight-dtype", "bfloat16", "--by", "term", "--format", "json")
    document = checked_json(ledgerprobe("budget", path, *options).stdout, "budget")
    assert document["budget"]["parameters"] == parameters
    assert document["budget"]["memory"]["weight_bytes"] == 2 * parameters
    # So large a batch reads every expert.
    read = sum(row["weight_bytes"] for row in document["rows"] if row["terms"] != ["embedding"])
    assert read == 2 * (parameters - only_gathered)


@pytest.mark.parametrize("path", CORPUS_CONFIGS, ids=lambda path: path.stem)
def test_a_published_models_weights_are_all_counted(path):
    check(path)


@pytest.mark.parametrize("options", [*({"model_type": name} for name in CLASSES), *OPTIONS], ids=str)
def test_every_architectures_weights_are_all_counted(options, tmp_path):
    AutoConfig.for_model(**options).save_pretrained(tmp_path)
    check(tmp_path / "config.json")
