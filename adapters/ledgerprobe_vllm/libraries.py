"""The places from which vLLM calls kernel libraries past the dispatcher, and what its own operators launch."""

from ledgerprobe.adapter import DeviceWork, OperatorCall

_ALWAYS_ONE_SHOT_BYTES = 128 << 10
_NCCL = "vllm.distributed.device_communicators.pynccl:PyNcclCommunicator"
_COLLECTIVES = (
    "all_reduce", "all_gather", "all_gatherv", "reduce_scatter", "reduce_scatterv", "all_to_all_single", "send", "recv",
)  # fmt: skip

CALLS = {
    # A kernel that FlashAttention 4 loads from its disk cache is a bare native function, which cannot be watched.
    "vllm.vllm_flash_attn.cute.interface:_flash_attn_fwd": "cute::flash_attention",
    # This product is seen without an entry too. Its own name says that DeepGEMM lays vLLM's scales out again.
    "vllm.utils.deep_gemm:_fp8_gemm_nt_impl": "deep_gemm::fp8_gemm_nt",
    **{f"{_NCCL}.{name}": f"nccl::{name}" for name in _COLLECTIVES},
}

# LoRA's Triton kernels take the adapters' weights by address.
TABLE_OPERATORS = {
    f"vllm::{name}"
    for name in ("lora_shrink", "lora_expand", "fused_moe_lora", "fused_moe_lora_shrink", "fused_moe_lora_expand")
}

# Offloading hands this tables of addresses on the host.
ADDRESS_COPIES = {"_C_cache_ops::swap_blocks_batch"}


def _flash_attention_3(call: OperatorCall) -> DeviceWork:
    """It plans its tiles unless it is given a plan. Then it combines its splits, or else resets the given plan."""
    is_split = len(call.given("result")) > 2
    return DeviceWork(2 if call.given("scheduler_metadata") else 2 + is_split)


def _flash_attention_2(call: OperatorCall) -> DeviceWork:
    """In decode it regroups Q and the output by KV head, and splits if the context is long."""
    requests = [extent.shape[0] - 1 for extent in call.given("cu_seqlens_q")]
    return DeviceWork(1, has_more=requests == [call.extents[0].shape[0]])


def _align_experts(call: OperatorCall) -> DeviceWork:
    """One kernel counts and sorts a small batch's choices among few experts."""
    return DeviceWork(1 if call.extents[0].elements < 1024 and 0 < call.experts <= 64 else 2)


def _fused_all_reduce(call: OperatorCall) -> DeviceWork:
    """FlashInfer reduces a larger batch in two shots, which on NVSwitch leaves the norm to a second kernel."""
    return DeviceWork(1, has_more=call.extents[0].elements * call.operands[0].item_bytes > _ALWAYS_ONE_SHOT_BYTES)


def _custom_all_reduce(_call: OperatorCall) -> DeviceWork:
    """Outside a graph it first copies its input to a buffer that the ranks share."""
    return DeviceWork(1, 1)


# These follow vLLM 0.35. Tests hold them against the emulated GPU's log.
OPERATOR_KERNELS = {
    "_vllm_fa3_C::fwd": _flash_attention_3,
    "_vllm_fa2_C::varlen_fwd": _flash_attention_2,
    "_moe_C::moe_align_block_size": _align_experts,
    "vllm::flashinfer_trtllm_fused_allreduce_norm": _fused_all_reduce,
    "_C_custom_ar::all_reduce": _custom_all_reduce,
}
