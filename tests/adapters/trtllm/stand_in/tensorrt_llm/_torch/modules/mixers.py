"""The three ways in which a layer mixes tokens."""

import torch
from torch import nn

from tensorrt_llm._torch.attention_backend import TrtllmAttention
from tensorrt_llm._torch.custom_ops import attention_layers, ops
from tensorrt_llm._torch.modules.basic import Linear, RMSNorm, weight


class Attention(nn.Module):
    def __init__(self, config, layer_idx, ranks):
        super().__init__()
        heads, kv_heads, size = (
            config.num_attention_heads // ranks,
            config.num_key_value_heads // ranks,
            config.head_dim,
        )
        self.rope_fusion, self.layer_idx_str = "qwen3" not in config.model_type, str(len(attention_layers))
        self.qkv_proj = Linear(config.hidden_size, (heads + 2 * kv_heads) * size, config)
        self.o_proj = Linear(heads * size, config.hidden_size, config)
        self.attn = attention_layers[self.layer_idx_str] = TrtllmAttention(layer_idx, heads, size, kv_heads)
        if not self.rope_fusion:
            self.q_norm, self.k_norm = RMSNorm(size), RMSNorm(size)

    def forward(self, x, position_ids, metadata):
        qkv = self.qkv_proj(x)
        if not self.rope_fusion:
            ops.fused_qk_norm_rope(qkv, self.q_norm.weight, self.k_norm.weight, position_ids)
        if not torch.compiler.is_compiling():
            return self.o_proj(self.attn.forward(qkv, None, None, metadata))
        (output,) = ops.create_attn_outputs(qkv, self.layer_idx_str)
        ops.attn_custom_op_inplace(qkv, self.layer_idx_str, output)
        return self.o_proj(output)


class MLA(nn.Module):
    """Prompts go through `mha` with whole keys, and decoding through `mqa` in the latent space."""

    def __init__(self, config, layer_idx, _ranks):
        super().__init__()
        heads, queries, latent = config.num_attention_heads, config.q_lora_rank, config.kv_lora_rank
        plain, rotated, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.kv_lora_rank, self.rope_fusion, self.sizes = latent, True, (heads, queries, plain, rotated, value)
        self.kv_a_proj_with_mqa = Linear(config.hidden_size, queries + latent + rotated)
        self.q_a_layernorm, self.kv_a_layernorm = RMSNorm(queries), RMSNorm(latent)
        self.q_b_proj, self.kv_b_proj = (
            Linear(queries, heads * (plain + rotated)),
            Linear(latent, heads * (plain + value)),
        )
        self.o_proj = Linear(heads * value, config.hidden_size)
        self.k_b_proj_trans = weight(heads, latent, plain)  # The keys' part is a copy, and the values' a view.
        self.v_b_proj = nn.Parameter(self.kv_b_proj.weight[heads * plain :].view(heads, value, latent), False)
        self.mha = TrtllmAttention(layer_idx, heads, plain + rotated, heads, v_head_dim=value)
        self.mqa = TrtllmAttention(layer_idx, heads, latent + rotated, 1, v_head_dim=latent)

    def forward(self, x, position_ids, metadata):
        (heads, queries, plain, rotated, value), latent = self.sizes, self.kv_lora_rank
        q, compressed, k_pe = self.kv_a_proj_with_mqa(x).split([queries, latent, rotated], -1)
        q, compressed = self.q_a_layernorm(q), self.kv_a_layernorm(compressed)
        latent_cache = torch.concat([compressed, k_pe], -1)
        q, output, by_head = self.q_b_proj(q), self.mha.create_output(x), (len(x), heads, -1)
        if metadata.num_contexts:
            if metadata.num_cached:
                self.mha.mla_rope_append_paged_kv_assign_q(q, latent_cache, metadata)
                tokens, latent_cache = metadata.num_cached + len(q), None
                compressed, _ = ops.load_paged_kv_cache_for_mla(tokens, metadata.block_offsets, [latent, rotated])
            k, v = self.kv_b_proj(compressed).split([heads * plain, heads * value], -1)
            return self.o_proj(self.mha.forward(q, k, v, metadata, output=output, latent_cache=latent_cache))
        q_nope, q_pe = q.view(by_head).split([plain, rotated], -1)
        fused_q = q.new_empty((len(q), heads, latent + rotated))
        ops.bmm_out(q_nope.transpose(0, 1), self.k_b_proj_trans.mT, fused_q[..., :latent].transpose(0, 1))
        self.mqa.mla_rope_generation(fused_q, q_pe, latent_cache, metadata)
        mixed = self.mqa.forward(fused_q.view(len(q), -1), None, None, metadata, latent_cache=latent_cache, q_pe=q_pe)
        ops.bmm_out(mixed.view(by_head).transpose(0, 1), self.v_b_proj.mT, output.view(by_head).transpose(0, 1))
        return self.o_proj(output)


class Mamba2Mixer(nn.Module):
    def __init__(self, config, layer_idx, _ranks):
        super().__init__()
        size, self.layer_idx = config.hidden_size, layer_idx
        self.in_proj, self.conv1d, self.out_proj, self.A = (
            Linear(size, size),
            Linear(4, size),
            Linear(size, size),
            weight(size),
        )

    def forward(self, x, position_ids, metadata):
        manager, x = metadata.kv_cache_manager, self.in_proj(x)
        ops.causal_conv1d_update(x, manager.get_conv_states(self.layer_idx), self.conv1d.weight, metadata.seq_lens_cuda)
        states = manager.get_ssm_states(self.layer_idx)
        return self.out_proj(ops.selective_state_update(states, x, self.A, metadata.seq_lens_cuda))
