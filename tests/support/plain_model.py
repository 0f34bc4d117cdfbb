"""A small Llama-shaped model in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

from ledgerprobe import Probe

torch.set_num_threads(1)  # a second thread only waits, at these sizes

HIDDEN, INTERMEDIATE, VOCAB, LAYERS = 32, 80, 100, 3
LAYER_WEIGHT_BYTES = 4 * (4 * HIDDEN * HIDDEN + 3 * HIDDEN * INTERMEDIATE + 2 * HIDDEN)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(HIDDEN))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Block(nn.Module):
    def __init__(self, intermediate):
        super().__init__()
        self.norm1, self.norm2 = Norm(), Norm()
        self.qkv_proj, self.o_proj = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate_up_proj = nn.Linear(HIDDEN, 2 * intermediate, bias=False)
        self.down_proj = nn.Linear(intermediate, HIDDEN, bias=False)

    def forward(self, x):
        q, k, v = self.qkv_proj(self.norm1(x)).unsqueeze(0).chunk(3, -1)
        x = x + self.o_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True)[0])
        gate, up = self.gate_up_proj(self.norm2(x)).chunk(2, -1)
        return x + self.down_proj(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, intermediate=INTERMEDIATE):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.layers = nn.Sequential(*(Block(intermediate) for _ in range(LAYERS)))
        self.lm_head = nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.layers(self.embed(tokens)))


def record(run, lengths, model=None, decode_batches=(), **options):
    """A prefill step for each length, then a decode step for each batch size."""
    model = model or Decoder()
    steps = [([length], [0]) for length in lengths] + [([1] * batch, [10] * batch) for batch in decode_batches]
    with Probe(model, run, **options) as probe, torch.inference_mode():
        for tokens, cached in steps:
            ids = torch.arange(sum(tokens))
            with probe.step(tokens, cached):
                model(ids)
    return run
