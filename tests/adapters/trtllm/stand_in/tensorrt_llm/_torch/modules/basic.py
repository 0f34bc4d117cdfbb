"""The norm, the embedding and the projections."""

import torch
from torch import nn

from tensorrt_llm._torch.custom_ops import FP8, cublas_scaled_mm, ops


def weight(*shape, dtype=None):
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def in_fp8_blocks(*shape):
    """A weight, and a scale for each block of 128 by 128."""
    return weight(*shape, dtype=FP8), weight(*shape[:-2], *(-(-n // 128) for n in shape[-2:]), dtype=torch.float32)


class RMSNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = weight(size)

    def forward(self, x):
        return ops.flashinfer_rmsnorm(x, self.weight)


class Linear(nn.Module):
    def __init__(self, inputs, outputs, config=None):
        super().__init__()
        self.algorithm = getattr(config, "quantization_config", {}).get("quant_algo")
        if self.algorithm == "FP8_BLOCK_SCALES":
            self.weight, self.weight_scale = in_fp8_blocks(outputs, inputs)
        elif self.algorithm == "FP8":
            self.weight, self.weight_scale = weight(outputs, inputs, dtype=FP8), weight(1, dtype=torch.float32)
        elif self.algorithm == "NVFP4":
            self.weight = weight(outputs, inputs // 2, dtype=torch.uint8)
            self.weight_scale = weight(outputs * inputs // 16, dtype=torch.uint8)
            self.input_scale, self.alpha = weight(1, dtype=torch.float32), weight(1, dtype=torch.float32)
        else:
            self.weight = weight(outputs, inputs)

    def forward(self, x):
        if self.algorithm == "FP8_BLOCK_SCALES":
            return ops.fp8_swap_ab_gemm(x, self.weight, self.weight_scale)
        if self.algorithm == "FP8":
            quantised, scale = torch.ops.tensorrt_llm.quantize_e4m3_per_tensor(x)
            return cublas_scaled_mm(quantised, self.weight.t(), scale.float().view(1), self.weight_scale, None, x.dtype)
        if self.algorithm == "NVFP4":
            packed, scales = ops.fp4_quantize(x, self.input_scale)
            return ops.nvfp4_gemm(packed, self.weight, scales, self.weight_scale, self.alpha)
        return nn.functional.linear(x, self.weight)


@torch.compile(dynamic=True, fullgraph=True)
def _own_tokens(ids, held):
    is_own = (ids >= 0) & (ids < held)
    return is_own * ids, ~is_own.unsqueeze(-1)


class Embedding(nn.Embedding):
    """It masks the tokens that other ranks hold, even on one rank."""

    def forward(self, ids):
        own, is_foreign = _own_tokens(ids, self.num_embeddings)
        return super().forward(own).masked_fill_(is_foreign, 0)
