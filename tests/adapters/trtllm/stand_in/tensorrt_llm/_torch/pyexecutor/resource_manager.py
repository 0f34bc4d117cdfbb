from enum import Enum

import torch

DataType = Enum("DataType", "FLOAT HALF")


class KVCacheManager:
    def __init__(self, config, mapping, llm_args, blocks):
        self.dtype, self.kv_factor, self.head_dim = DataType.FLOAT, 2, config.head_dim
        self.tokens_per_block, self.blocks_in_primary_pool = 32, blocks
        self.max_seq_len = llm_args.max_seq_len
        self.max_attention_window_vec = llm_args.max_attention_window or [self.max_seq_len]
        self._shape = (2, self.max_seq_len, config.num_key_value_heads // mapping.tp_size, config.head_dim)
        self._pools = {}

    def pool(self, request, layer):
        return self._pools.setdefault((request, layer), torch.zeros(self._shape))

    def window(self, layer):
        return self.max_attention_window_vec[layer % len(self.max_attention_window_vec)]


class ResourceManager:
    def __init__(self, resource_managers):
        self.resource_managers = resource_managers
