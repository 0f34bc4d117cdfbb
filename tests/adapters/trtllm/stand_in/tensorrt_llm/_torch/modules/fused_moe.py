"""Experts in FP8, on the two backends that give no operator both the choices and the weights."""

from types import SimpleNamespace

import torch
from torch import nn

from tensorrt_llm import deep_gemm
from tensorrt_llm._torch.custom_ops import FP8, cublas_mm, new, ops
from tensorrt_llm._torch.modules.basic import Linear, in_fp8_blocks
from tensorrt_llm.quantization.utils import fp8_utils


class MixtureOfExperts(nn.Module):
    def __init__(self, config, backend):
        super().__init__()
        experts, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.gate, self.experts, self.backend_name = Linear(hidden, experts), nn.Module(), backend
        self.experts.backend = own = nn.Module()  # ConfigurableMoE leaves the weights to its backend.
        own.num_experts, own.hidden_size, own.intermediate_size = experts, hidden, width
        own.routing_method = SimpleNamespace(experts_per_token=config.num_experts_per_tok)
        own.tp_size = own.ep_size = own.parallel_size = 1
        own.w3_w1_weight, own.w3_w1_weight_scaling_factor = in_fp8_blocks(experts, 2 * width, hidden)
        own.w2_weight, own.w2_weight_scaling_factor = in_fp8_blocks(experts, hidden, width)

    def forward(self, x):
        own, logits = self.experts.backend, cublas_mm(x, self.gate.weight.t(), None, x.dtype)
        up, down = (own.w3_w1_weight, own.w3_w1_weight_scaling_factor), (own.w2_weight, own.w2_weight_scaling_factor)
        if self.backend_name == "TRTLLM":
            return ops.fp8_block_scale_moe_runner(logits, *ops.fp8_quantize_1x128(x), *up, *down)

        def workspace(width, dtype=x.dtype):
            return new(x, own.num_experts, 128, width, dtype=dtype)

        chosen, final_scales = ops.renorm_moe_routing_op(logits, own.routing_method.experts_per_token)
        rows, scales = workspace(own.hidden_size, FP8), workspace(1, torch.float32)
        h1, h2 = workspace(2 * own.intermediate_size), workspace(own.intermediate_size, FP8)
        masked_m, h3 = ops.moe_permute_op(x, chosen, rows), workspace(own.hidden_size)
        deep_gemm.fp8_m_grouped_gemm_nt_masked((rows, scales), up, h1, masked_m, 1, disable_ue8m0_cast=True)
        fp8_utils.silu_and_mul_masked_post_quant_fwd(output=h2, output_scale=scales, input=h1, masked_m=masked_m)
        deep_gemm.fp8_m_grouped_gemm_nt_masked((h2, scales), down, h3, masked_m, 1, disable_ue8m0_cast=True)
        return ops.moe_finalize_scale_op(h3, final_scales)
