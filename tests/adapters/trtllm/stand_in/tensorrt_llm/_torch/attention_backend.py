import torch

from tensorrt_llm.bindings.kernels import launch


class TrtllmAttention:
    """This is no module. Its kernels find the cache by a pointer on the host."""

    def __init__(self, layer_idx, num_heads, head_dim, num_kv_heads, v_head_dim=None):
        self.layer_idx, self.num_heads, self.head_dim, self.num_kv_heads = layer_idx, num_heads, head_dim, num_kv_heads
        self.is_mla_enable, self.v_head_dim, self.sparse_params = v_head_dim is not None, v_head_dim or head_dim, None
        self.rotary_cos_sin = torch.zeros(1, 1 << 16)

    def create_output(self, q):
        return q.new_empty((q.shape[0], self.num_heads * self.v_head_dim))

    def forward(self, q, k, v, metadata, output=None, **kwargs):
        if metadata.kv_cache_manager and not self.is_mla_enable:
            launch("applyBiasRopeUpdateKVCacheV2")
        launch("fmha_v2_flash_attention" if metadata.num_contexts else "kernel_mha")
        return self.create_output(q) if output is None else output

    def mla_rope_generation(self, fused_q, q_pe, latent_cache, metadata):
        torch.ops.trtllm.mla_rope_generation(fused_q, q_pe, latent_cache, self.rotary_cos_sin, metadata.block_offsets)

    def mla_rope_append_paged_kv_assign_q(self, q, latent_cache, metadata):
        torch.ops.trtllm.mla_rope_append_paged_kv_assign_q(q, latent_cache, self.rotary_cos_sin, metadata.block_offsets)
