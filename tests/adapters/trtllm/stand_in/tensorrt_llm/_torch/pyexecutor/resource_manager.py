from enum import Enum
from types import SimpleNamespace

import torch

DataType = Enum("DataType", "BF16 FP8")


class KVCacheManager:
    def __init__(self, config, llm_args, blocks):
        self.dtype, self.kv_factor = DataType.BF16, 1 if hasattr(config, "kv_lora_rank") else 2
        self.tokens_per_block, self.blocks_in_primary_pool, self.max_seq_len = 32, blocks, llm_args.max_seq_len
        self.block_offsets = torch.empty((1, 256, 2, 1024), dtype=torch.int32, device="cuda")  # for the largest batch
        self.max_attention_window_vec = llm_args.max_attention_window or [self.max_seq_len]
        self.mamba_layer_offsets = {layer: at for at, layer in enumerate(getattr(config, "mamba_layers", ()))}
        slots = (len(self.mamba_layer_offsets), blocks, config.hidden_size)
        self._conv, self._ssm = (torch.empty((*slots, size), dtype=torch.bfloat16, device="cuda") for size in (3, 16))

    def get_conv_states(self, layer_idx):
        return self._conv[self.mamba_layer_offsets[layer_idx]]

    def get_ssm_states(self, layer_idx):
        return self._ssm[self.mamba_layer_offsets[layer_idx]]


class KVCacheManagerV2(KVCacheManager):
    """Layers with one window share a pool, in which a block has a page for the keys and the values of each."""

    def __init__(self, config, llm_args, blocks):
        super().__init__(config, llm_args, blocks)
        windows = self.max_attention_window_vec
        pages = self.kv_factor * config.num_hidden_layers // len(windows)
        self.blocks_in_primary_pool = pages * blocks
        self.impl = SimpleNamespace(
            layer_grouping=[list(range(at, config.num_hidden_layers, len(windows))) for at in range(len(windows))],
            get_page_index_scale=lambda layer_id, data_role: pages,
            get_page_index_upper_bound=lambda layer_id, data_role: pages * blocks,
        )
