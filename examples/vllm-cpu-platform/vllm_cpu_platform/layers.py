"""Operators inside a model's layers: RoPE, activations, experts and 4-bit products."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .library import operator, refuse

_gelu_tanh = partial(F.gelu, approximate="tanh")
_GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": _gelu_tanh}


def _gated(gate_and_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return _GATES[activation](gate) * up


def _define_activation(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @operator("(Tensor! out, Tensor input) -> ()", name)
    def activation(out: Tensor, x: Tensor) -> None:
        out.copy_(function(x))


def _define_absent(name: str) -> None:
    @operator("(Tensor! out, Tensor input) -> ()", name)
    def absent(*_operands: Tensor) -> None:
        raise NotImplementedError(f"vllm-cpu-platform has no {name}")


_define_activation("gelu_new", _gelu_tanh)
_define_activation("gelu_fast", _gelu_tanh)
_define_activation("gelu_quick", lambda x: x * torch.sigmoid(1.702 * x))
for _gate in _GATES:
    _define_activation(f"{_gate}_and_mul", partial(_gated, activation=_gate))

# vLLM's compiler passes look these up by name. No CPU model calls them.
for _name in (
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_static_fp8_quant",
    "silu_and_mul_quant",
):
    _define_absent(_name)


@operator(
    "(Tensor positions, Tensor! query, Tensor(a!)? key, int head_size, Tensor cos_sin_cache, bool is_neox,"
    " int rope_dim_offset=0, bool inverse=False) -> ()"
)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    refuse("RoPE", an_offset=rope_dim_offset, inversion=inverse)
    cos, sin = cos_sin_cache[positions.flatten()].unsqueeze(1).chunk(2, dim=-1)
    for projection in (query,) if key is None else (query, key):
        rotated = projection.view(len(cos), -1, head_size)[..., : cos_sin_cache.shape[1]]
        first, second = rotated.chunk(2, dim=-1) if is_neox else (rotated[..., 0::2], rotated[..., 1::2])
        new_first = first * cos - second * sin
        second.copy_(second * cos + first * sin)
        first.copy_(new_first)


@operator("(Tensor weight, Tensor! output, str isa) -> ()")
def prepack_moe_weight(weight: Tensor, output: Tensor, isa: str) -> None:
    output.copy_(weight)


@operator(
    "(Tensor! out, Tensor input, Tensor w13, Tensor w2, Tensor? w13_bias, Tensor? w2_bias, Tensor topk_weights,"
    " Tensor topk_ids, bool skip_weighted, str act, str isa) -> ()"
)
def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    skip_weighted: bool,
    act: str,
    isa: str,
) -> None:
    refuse("the expert operator", **{act: act not in _GATES})
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        hidden = _gated(F.linear(x[tokens], w13[expert], None if w13_bias is None else w13_bias[expert]), act)
        result = F.linear(hidden, w2[expert], None if w2_bias is None else w2_bias[expert]).float()
        total.index_add_(0, tokens, result if skip_weighted else result * topk_weights[tokens, choices, None])
    out.copy_(total)


@operator(
    "(Tensor input, Tensor q_weight, Tensor! out, Tensor scales, Tensor? zeros, Tensor? bias, int pack_factor,"
    " str isa_hint) -> ()"
)
def cpu_gemm_wna16(
    x: Tensor,
    q_weight: Tensor,
    out: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    pack_factor: int,
    isa_hint: str,
) -> None:
    """A product with symmetric 4-bit weights, stored as [outputs / 16, inputs, two words of eight values]."""
    refuse("the 4-bit product", zero_points=zeros is not None, other_widths=pack_factor != 8)
    inputs = x.shape[1]
    words = q_weight.view(-1, inputs, 2).transpose(0, 1)
    levels = ((words.unsqueeze(-1) >> torch.arange(0, 32, 4)) & 15).reshape(inputs, -1)
    product = x.float() @ ((levels - 8) * scales.float().repeat_interleave(inputs // len(scales), dim=0))
    out.copy_(product if bias is None else product + bias)
