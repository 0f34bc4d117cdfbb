"""Llama and Qwen3. As in the real ones, each layer applies the next one's first norm, through an alias."""

import torch
from torch import nn

import tensorrt_llm._torch.custom_ops  # noqa: F401
from tensorrt_llm._torch.attention_backend import TrtllmAttention
from tensorrt_llm.executor.worker import mpi_comm

ops = torch.ops.trtllm


class RMSNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))


class Attention(nn.Module):
    def __init__(self, config, layer_idx, ranks):
        super().__init__()
        heads, kv_heads, size = (
            config.num_attention_heads // ranks,
            config.num_key_value_heads // ranks,
            config.head_dim,
        )
        self.rope_fusion = config.model_type != "qwen3"
        self.qkv_proj = nn.Linear(config.hidden_size, (heads + 2 * kv_heads) * size, bias=False)
        self.o_proj = nn.Linear(heads * size, config.hidden_size, bias=False)
        self.attn = TrtllmAttention(layer_idx, heads, size, kv_heads, self.rope_fusion)
        if not self.rope_fusion:
            self.q_norm, self.k_norm = RMSNorm(size), RMSNorm(size)

    def forward(self, x, position_ids, metadata):
        qkv, backend = self.qkv_proj(x), self.attn
        if not self.rope_fusion:
            weights = self.q_norm.weight, self.k_norm.weight
            ops.fused_qk_norm_rope(qkv, backend.num_heads, backend.num_kv_heads, *weights, position_ids)
        return self.o_proj(backend.forward(qkv, None, None, metadata))


class GatedMLP(nn.Module):
    def __init__(self, config, ranks):
        super().__init__()
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size // ranks, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size // ranks, config.hidden_size, bias=False)

    def forward(self, x):
        return self.down_proj(ops.flashinfer_silu_and_mul(self.gate_up_proj(x)))


class DecoderLayer(nn.Module):
    def __init__(self, config, layer_idx, ranks):
        super().__init__()
        self.self_attn, self.mlp = Attention(config, layer_idx, ranks), GatedMLP(config, ranks)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(config.hidden_size), RMSNorm(config.hidden_size)
        self.workspace = torch.zeros(4096) if ranks > 1 else None

    def _close(self, x, residual, norm):
        if self.workspace is not None:
            return ops.allreduce(x, residual, norm.weight, self.workspace)
        ops.flashinfer_fused_add_rmsnorm(x, residual, norm.weight)
        return x, residual

    def forward(self, x, residual, position_ids, metadata):
        if residual is None:
            x, residual = ops.flashinfer_rmsnorm(x, self.input_layernorm.weight), x
        x, residual = self._close(self.self_attn(x, position_ids, metadata), residual, self.post_attention_layernorm)
        if self.next_layer_layernorm is None:
            return self.mlp(x) + residual, None
        return self._close(self.mlp(x), residual, self.next_layer_layernorm)


class LlamaForCausalLM(nn.Module):
    def __init__(self, config, mapping):
        super().__init__()
        torch.manual_seed(0)
        self.config, self.mapping = config, mapping
        self.model = model = nn.Module()
        count = config.num_hidden_layers // mapping.pp_size
        self.own = range(mapping.pp_rank * count, (mapping.pp_rank + 1) * count)
        model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        model.layers = nn.ModuleList(
            DecoderLayer(config, n, mapping.tp_size) if n in self.own else nn.Identity()
            for n in range(config.num_hidden_layers)
        )
        model.norm = RMSNorm(config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        for n in self.own[:-1]:
            model.layers[n].next_layer_layernorm = model.layers[n + 1].input_layernorm
            model.layers[n].next_attn = model.layers[n + 1].self_attn
        model.layers[self.own[-1]].next_layer_layernorm = model.norm if mapping.is_last_pp_rank() else None

    def forward(self, attn_metadata, input_ids, position_ids, return_context_logits=False):
        mapping, residual = self.mapping, None
        if mapping.pp_rank:
            x = torch.from_numpy(mpi_comm().recv(source=mapping.rank - 1))
        else:
            x = self.model.embed_tokens(input_ids)
        for n in self.own:
            x, residual = self.model.layers[n](x, residual, position_ids, attn_metadata)
        if not mapping.is_last_pp_rank():
            return mpi_comm().send(x.numpy(), dest=mapping.rank + 1)
        last_tokens = torch.cumsum(attn_metadata.seq_lens_cuda, 0) - 1
        return self.lm_head(x[last_tokens]).float()
