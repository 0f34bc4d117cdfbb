"""The places from which TensorRT-LLM calls kernels past the dispatcher, and what its own operators launch."""

from ledgerprobe.adapter import DeviceWork, OperatorCall

_PIPELINE = "tensorrt_llm._torch.distributed.communicator:PPCommNCCL"

CALLS = {
    # `trtllm::fp8_swap_ab_gemm` quantises its input in sight, and then calls one of these.
    **{f"tensorrt_llm.deep_gemm:{name}": "trtllm::deep_gemm" for name in ("fp8_gemm_nt", "fp8_gemm_ntt")},
    "tensorrt_llm.deep_gemm:fp8_m_grouped_gemm_nt_masked": "trtllm::masked_moe_gemm",
    "tensorrt_llm.quantization.utils.fp8_utils:silu_and_mul_masked_post_quant_fwd": "trtllm::masked_moe_swiglu",
    **{f"{_PIPELINE}.{name}": f"nccl::{name}" for name in ("send", "recv")},
}
# Under torch.compile, these make the buffers that attention and the all-reduce then fill.
ALLOCATING_OPERATORS = (
    "trtllm::create_attn_outputs",
    "trtllm::create_mla_outputs",
    "trtllm::create_userbuffers_tensor",
)


def _attention(_call: OperatorCall) -> DeviceWork:
    """Depending on the GPU and the phase, the cache is written by a kernel of its own, and offsets by another."""
    return DeviceWork(1, has_more=True)


def _experts(_call: OperatorCall) -> DeviceWork:
    """Two products, and whatever sorts and gathers for them."""
    return DeviceWork(2, has_more=True)


_EXPERT_FORMATS = ("fp8", "fp4", "fp8_fp4", "mxe4m3_mxe2m1", "e4m3_mxe2m1", "bf16_mxe2m1")
OPERATOR_KERNELS = {
    **dict.fromkeys(("trtllm::kv_write_attention", "trtllm::rope_kv_write_attention", "trtllm::attention"), _attention),
    **dict.fromkeys((f"trtllm::{name}_block_scale_moe_runner" for name in _EXPERT_FORMATS), _experts),
    "trtllm::fused_moe": _experts,
    # It clears the scale, finds it, and applies it.
    "tensorrt_llm::quantize_e4m3_per_tensor": lambda _call: DeviceWork(2, copies=1),
}
