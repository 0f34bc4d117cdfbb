"""Operators under their real names. Their arithmetic is hidden from the dispatcher, as a CUDA kernel's is."""

from functools import wraps

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tensorrt_llm.executor.worker import mpi_comm


def kernel(function):
    @wraps(function)
    def hidden(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return hidden


def operator(schema):
    def define(function):
        name = f"trtllm::{function.__name__}"
        torch.library.define(name, schema)
        torch.library.impl(name, "CPU", kernel(function))

    return define


def _norm(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def rotate(x, positions):
    """`x` is [tokens, heads, size]."""
    half = x.shape[-1] // 2
    angles = positions.view(-1, 1, 1) * 1e4 ** (-torch.arange(half) / half)
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


@operator("(Tensor input, Tensor weight) -> Tensor")
def flashinfer_rmsnorm(input, weight):
    return _norm(input, weight)


@operator("(Tensor(a!) input, Tensor(b!) residual, Tensor weight) -> ()")
def flashinfer_fused_add_rmsnorm(input, residual, weight):
    input.copy_(_norm(residual.add_(input), weight))


@operator("(Tensor x) -> Tensor")
def flashinfer_silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@operator(
    "(Tensor(a!) qkv, int num_heads_q, int num_heads_k, Tensor q_weight, Tensor k_weight, Tensor position_ids) -> ()"
)
def fused_qk_norm_rope(qkv, num_heads_q, num_heads_k, q_weight, k_weight, position_ids):
    q, k, _ = qkv.view(len(qkv), -1, len(q_weight)).split([num_heads_q, num_heads_k, num_heads_k], 1)
    q.copy_(rotate(_norm(q, q_weight), position_ids))
    k.copy_(rotate(_norm(k, k_weight), position_ids))


@operator("(Tensor input, Tensor residual, Tensor norm_weight, Tensor workspace) -> Tensor[]")
def allreduce(input, residual, norm_weight, workspace):
    summed = residual + torch.from_numpy(mpi_comm().allreduce(input.numpy()))
    return [_norm(summed, norm_weight), summed]
