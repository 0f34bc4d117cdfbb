"""The places from which vLLM calls kernel libraries past the dispatcher."""

_FLASHINFER = "vllm.v1.attention.backends.flashinfer"
_DEEP_GEMM = "vllm.utils.deep_gemm"
_EXPERTS = "vllm.model_executor.layers.fused_moe.experts"
_NCCL = "vllm.distributed.device_communicators.pynccl:PyNcclCommunicator"
_COLLECTIVES = (
    "all_reduce", "all_gather", "all_gatherv", "reduce_scatter", "reduce_scatterv", "all_to_all_single", "send", "recv",
)  # fmt: skip

CALLS = [
    (f"{_FLASHINFER}:trtllm_batch_decode_with_kv_cache", "flashinfer::trtllm_decode_attention"),
    (f"{_FLASHINFER}:trtllm_batch_context_with_kv_cache", "flashinfer::trtllm_prefill_attention"),
    (f"{_EXPERTS}.flashinfer_cutedsl_sm90_moe:flashinfer_cute_dsl_fused_moe_bf16", "flashinfer::cute_fused_moe"),
    (f"{_EXPERTS}.flashinfer_cutlass_moe:flashinfer_cutlass_fused_moe", "flashinfer::cutlass_fused_moe"),
    ("vllm.vllm_flash_attn.cute.interface:_flash_attn_fwd", "cute::flash_attention"),
    (f"{_DEEP_GEMM}:_fp8_gemm_nt_impl", "deep_gemm::fp8_gemm_nt"),
    (f"{_DEEP_GEMM}:_grouped_impl", "deep_gemm::grouped_moe_gemm"),
    (f"{_DEEP_GEMM}:_grouped_masked_impl", "deep_gemm::masked_moe_gemm"),
    (f"{_DEEP_GEMM}:_grouped_fp4_impl", "deep_gemm::grouped_fp4_moe_gemm"),
    *((f"{_NCCL}.{name}", f"nccl::{name}") for name in _COLLECTIVES),
]

# LoRA's Triton kernels take the adapters' weights by address.
TABLE_OPERATORS = {
    f"vllm::{name}"
    for name in ("lora_shrink", "lora_expand", "fused_moe_lora", "fused_moe_lora_shrink", "fused_moe_lora_expand")
}
