"""Operators under their real names, with the operands that matter. Those of `trtllm_kernel` are the real ones."""

# fmt: off
import flashinfer
import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorrt_llm import OLD, deep_gemm
from tensorrt_llm.bindings.kernels import launch

FP8, ops = torch.float8_e4m3fn, torch.ops.trtllm
attention_layers, current = {}, {}  # A compiled graph reaches its layer and the batch through these.


def native(name, schema, kernels, results=lambda *_: None):
    """An operator that is C++ in the real one."""

    def run(*args):
        launch(*kernels.split())
        return results(*args)

    torch.library.define(name if "::" in name else f"trtllm::{name}", schema)
    torch.library.impl(name if "::" in name else f"trtllm::{name}", "CUDA", run)


def new(like, *shape, dtype=torch.bfloat16):
    return like.new_empty(shape, dtype=dtype)


if OLD:  # `trtllm_kernel` has no build for this torch. Its GEMMs reach the same cuBLAS through PyTorch.
    native("fp8_quantize_1x128", "(Tensor input) -> (Tensor, Tensor)", "scale_1x128_kernel",
           lambda x: (new(x, *x.shape, dtype=FP8), new(x, -(-x.shape[1] // 128), len(x), dtype=torch.float32)))
    native("tensorrt_llm::quantize_e4m3_per_tensor", "(Tensor input) -> (Tensor, Tensor)",
           "memset computeFP8QuantizeScale scaleMatrix", lambda x: (new(x, *x.shape, dtype=FP8), new(x, 1, 1)))
    cublas_mm = lambda a, b, *_: torch.mm(a, b)  # noqa: E731
    cublas_scaled_mm = lambda a, b, of_a, of_b, _, dtype: torch._scaled_mm(a, b, of_a, of_b, out_dtype=dtype)  # noqa: E731
else:
    import trtllm_kernel  # noqa: F401

    cublas_mm, cublas_scaled_mm = ops.cublas_mm, ops.cublas_scaled_mm

native("fused_qk_norm_rope", "(Tensor(a!) qkv, Tensor q_weight, Tensor k_weight, Tensor position_ids) -> ()",
       "fusedQKNormRopeKernel")
native("allreduce", "(Tensor input, Tensor residual, Tensor norm_weight, Tensor workspace) -> Tensor[]",
       "allreduce_fusion_kernel_oneshot_lamport", lambda x, *_: [torch.empty_like(x), torch.empty_like(x)])
native("fp4_quantize", "(Tensor input, Tensor globalScale) -> (Tensor, Tensor)", "quantize_with_block_size",
       lambda x, _: (new(x, len(x), x.shape[1] // 2, dtype=torch.uint8), new(x, x.numel() // 16, dtype=torch.uint8)))
native("nvfp4_gemm", "(Tensor act_fp4, Tensor weight, Tensor act_sf, Tensor weight_scale, Tensor alpha) -> Tensor",
       "nvfp4_gemm_kernel", lambda x, weight, *_: new(x, len(x), len(weight)))
native("fp8_block_scale_moe_runner",
       "(Tensor routing_logits, Tensor hidden_states, Tensor hidden_states_scale, Tensor gemm1_weights,"
       " Tensor gemm1_weights_scale, Tensor gemm2_weights, Tensor gemm2_weights_scale) -> Tensor",
       "routingMainKernel bmm_E4m3_t128x8 activationDeepSeekKernel bmm_Bfloat16_t128x8 finalizeKernel",
       lambda _, x, *__: new(x, *x.shape))
native("renorm_moe_routing_op", "(Tensor router_logits, int topk) -> (Tensor, Tensor)", "customMoeRoutingKernel",
       lambda x, topk: (new(x, len(x), topk, dtype=torch.int32), new(x, len(x), topk, dtype=torch.float32)))
native("moe_permute_op", "(Tensor input, Tensor token_selected_experts, Tensor(a!) workspace) -> Tensor",
       "expandInputRowsKernel", lambda x, _, workspace: new(x, len(workspace), dtype=torch.int32))
native("moe_finalize_scale_op", "(Tensor workspace, Tensor token_final_scales) -> Tensor", "finalizeMoeRoutingKernel",
       lambda rows, scales: new(rows, len(scales), rows.shape[-1]))
_TABLES = "Tensor latent_cache, Tensor rotary_cos_sin, Tensor kv_cache_block_offsets"
native("mla_rope_generation", f"(Tensor(a!) fused_q, Tensor(a!) q_pe, {_TABLES}) -> ()", "applyMLARopeAndAssignQKV")
# The real one changes `q` and the cache, and has this schema all the same.
native("mla_rope_append_paged_kv_assign_q", f"(Tensor q, {_TABLES}) -> ()", "applyMLARopeAppendPagedKVAssignQ")
native("load_paged_kv_cache_for_mla", "(int tokens, Tensor kv_cache_block_offsets, int[] sizes) -> Tensor[]",
       "loadPagedKVCacheForMLAKernel", lambda tokens, like, sizes: [new(like, tokens, size) for size in sizes])
native("causal_conv1d_update", "(Tensor(a!) x, Tensor(b!) conv_state, Tensor weight, Tensor indices) -> ()",
       "causal_conv1d_update_kernel")
native("selective_state_update", "(Tensor(a!) state, Tensor x, Tensor A, Tensor indices) -> Tensor",
       "selective_state_update_kernel", lambda _, x, *__: torch.empty_like(x))


def operator(*mutated, fake=lambda *_: None):
    """An operator that is Python in the real one too."""

    def define(function):
        torch.library.custom_op(f"trtllm::{function.__name__}", function, mutates_args=mutated).register_fake(fake)

    return define


@operator(fake=lambda x, *_: torch.empty_like(x))
def flashinfer_rmsnorm(input: Tensor, weight: Tensor) -> Tensor:
    return flashinfer.norm.rmsnorm(input, weight)


@operator("input", "residual")
def flashinfer_fused_add_rmsnorm(input: Tensor, residual: Tensor, weight: Tensor) -> None:
    flashinfer.norm.fused_add_rmsnorm(input, residual, weight)


@triton.jit
def silu_and_mul_kernel(o_ptr, x_ptr, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    gate = tl.load(x_ptr + 2 * row * width + at, at < width).to(tl.float32)
    up = tl.load(x_ptr + (2 * row + 1) * width + at, at < width)
    tl.store(o_ptr + row * width + at, gate * tl.sigmoid(gate) * up, at < width)


@operator(fake=lambda x: new(x, x.shape[0], x.shape[1] // 2))
def silu_and_mul(x: Tensor) -> Tensor:
    output = new(x, len(x), x.shape[1] // 2)
    silu_and_mul_kernel[(len(x),)](output, x, output.shape[1], 512)
    return output


@operator()
def fp8_swap_ab_gemm(input: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    quantised, output = ops.fp8_quantize_1x128(input), new(input, len(input), len(weight))
    deep_gemm.fp8_gemm_nt(quantised, (weight, weight_scale), output, disable_ue8m0_cast=True)
    return output


@operator("out")
def bmm_out(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.bmm(a, b, out=out)


@operator(fake=lambda q, layer_idx: [attention_layers[layer_idx].create_output(q)])
def create_attn_outputs(q: Tensor, layer_idx: str) -> list[Tensor]:
    return [attention_layers[layer_idx].create_output(q)]


@operator("output")
def attn_custom_op_inplace(q: Tensor, layer_idx: str, output: Tensor) -> None:
    attention_layers[layer_idx].forward(q, None, None, current["attn_metadata"], output=output)
