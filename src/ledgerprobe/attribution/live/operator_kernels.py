"""What an operator launches outside a graph, where the driver cannot list it.

Most launch one kernel. The exceptions here follow PyTorch 2.14, and an engine's profile has those of its own operators.
Tests hold them against the emulated GPU's log. A product counts as one kernel, although cuBLAS may add a second to
sum a split.
"""

from collections.abc import Callable, Sequence
from functools import cache

from ledgerprobe.attribution.rules import operators as rules
from ledgerprobe.engines import DeviceWork, OperatorCall, installed_profiles
from ledgerprobe.ledger.model import Model
from ledgerprobe.ledger.program import Extent, Launch

_LONGEST_SORT_IN_ONE_BLOCK = 4096
_TOP_K_IN_MANY_BLOCKS_FROM = 20_000


def _casts_whole_numbers(call: OperatorCall) -> bool:
    return call.operands[0].dtype != call.operands[-1].dtype and "float" not in call.operands[0].dtype


def _row_length(call: OperatorCall) -> int:
    return (1, *call.extents[0].shape)[-1]


def _deep_gemm(call: OperatorCall) -> DeviceWork:
    """It first lays the input's scales out again, unless their rows already make whole 16-byte units."""
    return DeviceWork(1 + (call.extents[0].shape[0] % 4 > 0))


def _sum(call: OperatorCall) -> DeviceWork:
    return DeviceWork(1 + _casts_whole_numbers(call))


def _sort(call: OperatorCall) -> DeviceWork:
    return DeviceWork(1 + (_row_length(call) > 1), 3, has_more=_row_length(call) > _LONGEST_SORT_IN_ONE_BLOCK)


def _top_k(call: OperatorCall) -> DeviceWork:
    """Over a vocabulary, a radix search of three kernels for each byte of a value, and then a sort."""
    if _row_length(call) < _TOP_K_IN_MANY_BLOCKS_FROM:
        return DeviceWork(1, has_more=True)
    return DeviceWork(7 + 3 * call.operands[0].item_bytes + (call.extents[-1].shape[-1] > 1), 2)


def _cumulative_sum(call: OperatorCall) -> DeviceWork:
    return DeviceWork(_casts_whole_numbers(call) + (2 if _row_length(call) == call.extents[0].elements else 1))


def _all_or_any(call: OperatorCall) -> DeviceWork:
    return DeviceWork(0, 1) if call.extents[0].elements == 1 else DeviceWork(1)


def _where(call: OperatorCall) -> DeviceWork:
    """Each scalar is first made a tensor."""
    return DeviceWork(1 + (not call.given("self")) + (not call.given("other")))


def _several(_call: OperatorCall) -> DeviceWork:
    return DeviceWork(1, has_more=True)


_BY_OPERATOR: dict[str, Callable[[OperatorCall], DeviceWork]] = {
    "flashinfer::chunk_gated_delta_rule": _several,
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


@cache
def _with_those_of_engines() -> dict[str, Callable[[OperatorCall], DeviceWork]]:
    return _BY_OPERATOR | {name: rule for each in installed_profiles() for name, rule in each.operator_kernels.items()}


def work_of(launch: Launch, extents: Sequence[Extent], model: Model) -> DeviceWork:
    if launch.kind == "copy":
        return DeviceWork(0, 1)
    if launch.name.startswith("flashinfer::") and launch.name.endswith("_moe"):
        return DeviceWork(2, has_more=True)  # two products, and whatever sorts and gathers for them
    if rules.is_quantising_product(launch.name):
        return DeviceWork(2)
    rule = _with_those_of_engines().get(launch.name) if launch.operands else None
    experts = model.experts[0].experts if model.experts else 0
    return rule(OperatorCall(launch.operands, extents, experts)) if rule else DeviceWork(1)
