"""A small Llama-shaped model that decodes one step on fixed tensors, so that a graph can capture it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HIDDEN, HEADS, INTERMEDIATE, VOCABULARY, LAYERS = 1024, 8, 2816, 4096, 4
BATCH, CONTEXT = 4, 64
_HEAD_SIZE = HIDDEN // HEADS


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(HIDDEN))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


class DecoderLayer(nn.Module):
    def __init__(self, batch: int) -> None:
        super().__init__()
        self.input_norm, self.mlp_norm = Norm(), Norm()
        self.qkv_proj, self.o_proj = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate_up_proj = nn.Linear(HIDDEN, 2 * INTERMEDIATE, bias=False)
        self.down_proj = nn.Linear(INTERMEDIATE, HIDDEN, bias=False)
        self.register_buffer("kv_cache", torch.zeros(2, batch, HEADS, CONTEXT, _HEAD_SIZE))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(self.input_norm(x)).view(-1, 3, HEADS, 1, _HEAD_SIZE).unbind(1)
        q, k = (t * cos + torch.cat([-t[..., _HEAD_SIZE // 2 :], t[..., : _HEAD_SIZE // 2]], -1) * sin for t in (q, k))
        keys, values = self.kv_cache[0], self.kv_cache[1]
        keys[:, :, -1:], values[:, :, -1:] = k, v
        x = x + self.o_proj(functional.scaled_dot_product_attention(q, keys, values).reshape(-1, HIDDEN))
        gate, up = self.gate_up_proj(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down_proj(functional.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, batch: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(DecoderLayer(batch) for _ in range(LAYERS))
        self.norm, self.lm_head = Norm(), nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.register_buffer("rope_cos", torch.ones(_HEAD_SIZE))
        self.register_buffer("rope_sin", torch.zeros(_HEAD_SIZE))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.rope_cos, self.rope_sin)
        return self.lm_head(self.norm(x))
