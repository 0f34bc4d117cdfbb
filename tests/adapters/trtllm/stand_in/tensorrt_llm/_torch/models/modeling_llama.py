"""One decoder, with the parts that its config asks for. Each layer applies the next one's first norm, by an alias."""

from itertools import pairwise

import torch
from torch import nn

from tensorrt_llm._torch.custom_ops import current, ops
from tensorrt_llm._torch.distributed.communicator import PPCommNCCL
from tensorrt_llm._torch.modules.basic import Embedding, Linear, RMSNorm
from tensorrt_llm._torch.modules.fused_moe import MixtureOfExperts
from tensorrt_llm._torch.modules.mixers import MLA, Attention, Mamba2Mixer


class GatedMLP(nn.Module):
    def __init__(self, config, ranks):
        super().__init__()
        self.gate_up_proj = Linear(config.hidden_size, 2 * config.intermediate_size // ranks, config)
        self.down_proj = Linear(config.intermediate_size // ranks, config.hidden_size, config)

    def forward(self, x):
        return self.down_proj(ops.silu_and_mul(self.gate_up_proj(x)))


class DecoderLayer(nn.Module):
    def __init__(self, config, number, args):
        super().__init__()
        ranks, mixer = args.tensor_parallel_size, MLA if hasattr(config, "kv_lora_rank") else Attention
        self.self_attn = (Mamba2Mixer if number in getattr(config, "mamba_layers", ()) else mixer)(
            config, number, ranks
        )
        has_experts = hasattr(config, "num_experts")
        self.mlp = MixtureOfExperts(config, args.moe_config.backend) if has_experts else GatedMLP(config, ranks)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(config.hidden_size), RMSNorm(config.hidden_size)
        self.workspace = torch.zeros(4096) if ranks > 1 else None

    def _close(self, x, residual, norm):
        if self.workspace is not None:
            return ops.allreduce(x, residual, norm.weight, self.workspace)
        ops.flashinfer_fused_add_rmsnorm(x, residual, norm.weight)
        return x, residual

    def forward(self, x, residual, position_ids, metadata):
        if residual is None:
            x, residual = self.input_layernorm(x), x
        x, residual = self._close(self.self_attn(x, position_ids, metadata), residual, self.post_attention_layernorm)
        return self._close(self.mlp(x), residual, self.next_layer_layernorm)


class LlamaModel(nn.Module):
    def __init__(self, config, mapping, args):
        super().__init__()
        layers, count = range(config.num_hidden_layers), config.num_hidden_layers // mapping.pp_size
        self.own, self.pp_comm = layers[mapping.pp_rank * count :][:count], PPCommNCCL()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(config, number, args) for number in layers)
        self.norm = RMSNorm(config.hidden_size)
        # Other stages' modules stay, without their weights. A stage keeps the first norm of the next, and applies it.
        kept = self.norm if self.own.stop == len(layers) else self.layers[self.own.stop].input_layernorm
        others = [self.norm, *(self.layers[number] for number in layers if number not in self.own)]
        for module in nn.ModuleList([*others, self.embed_tokens] if self.own.start else others).modules():
            if module is not kept:
                module._parameters.clear()
        for layer, following in pairwise(self.layers):
            layer.next_layer_layernorm, layer.next_attn = following.input_layernorm, following.self_attn
        self.layers[-1].next_layer_layernorm = self.norm

    def forward(self, attn_metadata, input_ids, position_ids):
        if self.own.start:
            x, residual = (
                input_ids.new_empty((len(input_ids), self.embed_tokens.embedding_dim), dtype=torch.bfloat16)
                for _ in range(2)
            )
            self.pp_comm.recv(x)
            self.pp_comm.recv(residual)
        else:
            x, residual = self.embed_tokens(input_ids), None
        for number in self.own:
            x, residual = self.layers[number](x, residual, position_ids, attn_metadata)
        if not self.norm._parameters:
            self.pp_comm.send(x)
            self.pp_comm.send(residual)
        return x


class LlamaForCausalLM(nn.Module):
    def __init__(self, config, mapping, args):
        super().__init__()
        self.config, self.model, self.drafts = config, LlamaModel(config, mapping, args), 0
        self.lm_head = Linear(config.hidden_size, config.vocab_size) if self.model.norm._parameters else None
        if getattr(args.speculative_config, "decoding_type", None) == "MTP":
            layer, self.drafts = (
                DecoderLayer(config, config.num_hidden_layers, args),
                args.speculative_config.max_draft_len,
            )
            layer.eh_proj, layer.shared_head_norm = (
                Linear(2 * config.hidden_size, config.hidden_size),
                RMSNorm(config.hidden_size),
            )
            layer.next_layer_layernorm, self.draft_model = layer.shared_head_norm, nn.Module()
            self.draft_model.mtp_layers = nn.ModuleList([layer])
            self.model.layers.append(layer)

    def forward(self, attn_metadata, input_ids, position_ids):
        current["attn_metadata"] = attn_metadata
        x = self.model(attn_metadata, input_ids, position_ids)
        if self.lm_head is None:
            return x
        last_tokens = torch.cumsum(attn_metadata.seq_lens_cuda, 0) - 1
        logits = self.lm_head(x[last_tokens]).float()
        # MTP drafts inside the model's own pass and graph: first from every token, and then from one of each request.
        for number in range(self.drafts):
            (layer,) = self.draft_model.mtp_layers
            x = layer.eh_proj(torch.concat([self.model.embed_tokens(input_ids), x], -1))
            x, _ = layer(x, None, position_ids, attn_metadata)
            x = x if number else x[last_tokens]
            input_ids = self.lm_head(x).argmax(-1).int()
        return logits
