"""What an operator launches outside a graph, where the driver cannot list it.

Most launch one kernel. The exceptions here follow PyTorch 2.14 and vLLM 0.35, and tests hold them against the emulated
GPU's log. A product counts as one kernel, although cuBLAS may add a second to sum a split.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ledgerprobe.attribution.rules import operators as rules
from ledgerprobe.ledger.model import Model
from ledgerprobe.ledger.program import Extent, Launch, Operand

_LONGEST_SORT_IN_ONE_BLOCK = 4096
_TOP_K_IN_MANY_BLOCKS_FROM = 20_000
_ALWAYS_ONE_SHOT_BYTES = 128 << 10


class DeviceWork(NamedTuple):
    kernels: int
    copies: int = 0
    has_more: bool = False  # how many more depends on what the operands do not show


class _Call(NamedTuple):
    operands: Sequence[Operand]
    extents: Sequence[Extent]
    experts: int  # the model's

    def given(self, argument: str) -> list[Extent]:
        return [e for o, e in zip(self.operands, self.extents, strict=True) if o.argument == argument]

    @property
    def casts_whole_numbers(self) -> bool:
        return self.operands[0].dtype != self.operands[-1].dtype and "float" not in self.operands[0].dtype

    @property
    def row_length(self) -> int:
        return (1, *self.extents[0].shape)[-1]


def _flash_attention_3(call: _Call) -> DeviceWork:
    """It plans its tiles unless it is given a plan. Then it combines its splits, or else resets the given plan."""
    is_split = len(call.given("result")) > 2
    return DeviceWork(2 if call.given("scheduler_metadata") else 2 + is_split)


def _flash_attention_2(call: _Call) -> DeviceWork:
    """In decode it regroups Q and the output by KV head, and splits if the context is long."""
    requests = [extent.shape[0] - 1 for extent in call.given("cu_seqlens_q")]
    return DeviceWork(1, has_more=requests == [call.extents[0].shape[0]])


def _align_experts(call: _Call) -> DeviceWork:
    """One kernel counts and sorts a small batch's choices among few experts."""
    return DeviceWork(1 if call.extents[0].elements < 1024 and 0 < call.experts <= 64 else 2)


def _fused_all_reduce(call: _Call) -> DeviceWork:
    """FlashInfer reduces a larger batch in two shots, which on NVSwitch leaves the norm to a second kernel."""
    return DeviceWork(1, has_more=call.extents[0].elements * call.operands[0].item_bytes > _ALWAYS_ONE_SHOT_BYTES)


def _custom_all_reduce(_call: _Call) -> DeviceWork:
    """Outside a graph it first copies its input to a buffer that the ranks share."""
    return DeviceWork(1, 1)


def _deep_gemm(call: _Call) -> DeviceWork:
    """It first lays the input's scales out again, unless their rows already make whole 16-byte units."""
    return DeviceWork(1 + (call.extents[0].shape[0] % 4 > 0))


def _sum(call: _Call) -> DeviceWork:
    return DeviceWork(1 + call.casts_whole_numbers)


def _sort(call: _Call) -> DeviceWork:
    return DeviceWork(1 + (call.row_length > 1), 3, has_more=call.row_length > _LONGEST_SORT_IN_ONE_BLOCK)


def _top_k(call: _Call) -> DeviceWork:
    """Over a vocabulary, a radix search of three kernels for each byte of a value, and then a sort."""
    if call.row_length < _TOP_K_IN_MANY_BLOCKS_FROM:
        return DeviceWork(1, has_more=True)
    return DeviceWork(7 + 3 * call.operands[0].item_bytes + (call.extents[-1].shape[-1] > 1), 2)


def _cumulative_sum(call: _Call) -> DeviceWork:
    return DeviceWork(call.casts_whole_numbers + (2 if call.row_length == call.extents[0].elements else 1))


def _all_or_any(call: _Call) -> DeviceWork:
    return DeviceWork(0, 1) if call.extents[0].elements == 1 else DeviceWork(1)


def _where(call: _Call) -> DeviceWork:
    """Each scalar is first made a tensor."""
    return DeviceWork(1 + (not call.given("self")) + (not call.given("other")))


def _several(_call: _Call) -> DeviceWork:
    return DeviceWork(1, has_more=True)


_BY_OPERATOR: dict[str, Callable[[_Call], DeviceWork]] = {
    "_vllm_fa3_C::fwd": _flash_attention_3,
    "_vllm_fa2_C::varlen_fwd": _flash_attention_2,
    "_moe_C::moe_align_block_size": _align_experts,
    "flashinfer::chunk_gated_delta_rule": _several,
    "vllm::flashinfer_trtllm_fused_allreduce_norm": _fused_all_reduce,
    "_C_custom_ar::all_reduce": _custom_all_reduce,
    "deep_gemm::fp8_gemm_nt": _deep_gemm,
    "aten::sum": _sum,
    "aten::sort": _sort,
    "aten::argsort": _sort,
    "aten::topk": _top_k,
    "aten::cumsum": _cumulative_sum,
    "aten::all": _all_or_any,
    "aten::any": _all_or_any,
    "aten::where": _where,
    **dict.fromkeys((f"aten::{name}" for name in ("_unique2", "nonzero", "bincount", "multinomial")), _several),
}


def work_of(launch: Launch, extents: Sequence[Extent], model: Model) -> DeviceWork:
    if launch.kind == "copy":
        return DeviceWork(0, 1)
    if launch.name.startswith("flashinfer::") and launch.name.endswith("_moe"):
        return DeviceWork(2, has_more=True)  # two products, and whatever sorts and gathers for them
    if rules.is_quantising_product(launch.name):
        return DeviceWork(2)
    rule = _BY_OPERATOR.get(launch.name) if launch.operands else None
    experts = model.experts[0].experts if model.experts else 0
    return rule(_Call(launch.operands, extents, experts)) if rule else DeviceWork(1)
