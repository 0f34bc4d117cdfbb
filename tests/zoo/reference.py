"""A model's matrices by term, from transformers' own model on the meta device and the classes of its modules."""

import re
from collections import Counter
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# The innermost module that matches decides.
_TERMS_BY_CLASS = {
    "Experts": "moe",
    "Router|Gating": "routing",
    "MLP|Mlp|FeedForward": "mlp_proj",
    "Attention|Mixer|Mamba.*Layer|ShortConv|DeltaNet": "attn_proj",
    "Moe|MoE": "routing",
    "DecoderLayer": "mlp_proj",
}


class Reference(NamedTuple):
    matrices: Counter  # the elements that one token is multiplied by
    others: Counter  # those of the same modules' biases and scales
    width: int


def reference_of(folder):
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    reference, modules = Reference(Counter(), Counter(), config.hidden_size), dict(model.named_modules())
    for name, parameter in (*model.base_model.named_parameters(model.base_model_prefix), *_biases_in_buffers(model)):
        path = name.split(".")
        owners = [type(modules[".".join(path[:end])]).__name__ for end in range(len(path) - 1, 0, -1)]
        term = next(
            (term for owner in owners for kind, term in _TERMS_BY_CLASS.items() if re.search(kind, owner)), None
        )
        if term is None or not any(map(str.isdecimal, path)) or re.search("Norm|Conv1d$", owners[0]):
            continue
        elements = parameter.numel()
        if term == "moe":
            elements = elements // len(parameter) * _experts_per_token(config)
        is_matrix = sum(length > 1 for length in parameter.shape) > (2 if term == "moe" else 1)
        (reference.matrices if is_matrix or name.endswith("gate.weight") else reference.others)[term] += elements
    rows, width = model.get_output_embeddings().weight.shape
    reference.matrices["lm_head"] = -(-rows // 64) * 64 * width  # vLLM pads the vocabulary.
    reference.others["lm_head"] = rows + 64
    return reference


def _biases_in_buffers(model):
    return [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("bias") and buffer.dim() == 1]


def _experts_per_token(config):
    return getattr(config, "num_experts_per_tok", None) or config.moe_k
