"""What an operator launches outside a graph, until a timed step has seen it on the device.

Most launch one kernel. The exceptions here are those that a model's passes need, as of PyTorch 2.14, and an engine's
profile has those of its own operators. Tests hold them against the emulated GPU's log. A product counts as one kernel,
although cuBLAS may add a memset, and a second kernel to sum a split.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest

from ledgerprobe.engines import DeviceWork, OperatorCall, installed_profiles
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.store.records.model import Model
from ledgerprobe.store.records.program import Extent, ObservedLaunch

# These choose their kernels by size, so each counts as one, and as a lower bound.
_SEVERAL = ("sort", "argsort", "topk", "multinomial", "_unique2", "nonzero", "bincount")


def _casts_whole_numbers(call: OperatorCall) -> bool:
    return call.operands[0].dtype != call.operands[-1].dtype and "float" not in call.operands[0].dtype


def _deep_gemm(call: OperatorCall) -> DeviceWork:
    """It first lays the input's scales out again, unless their rows already make whole 16-byte units."""
    return DeviceWork(1 + (call.extents[0].shape[0] % 4 > 0))


def _sum(call: OperatorCall) -> DeviceWork:
    return DeviceWork(1 + _casts_whole_numbers(call))


def _concatenation(call: OperatorCall) -> DeviceWork:
    """One vector is copied. Those of several dtypes are copied or cast one by one."""
    parts = [o.dtype for o in call.operands if o.argument == "tensors"]
    if any(len(each.shape) > 1 for each in call.given("tensors")) or (len(parts) > 1 and len(set(parts)) == 1):
        return DeviceWork(1)
    copies = parts.count(call.operands[-1].dtype)
    return DeviceWork(len(parts) - copies, copies)


def _stacking(call: OperatorCall) -> DeviceWork:
    return DeviceWork(0, 1) if len(call.given("tensors")) == 1 else DeviceWork(1)


def _indexing(call: OperatorCall) -> DeviceWork:
    """Each 32-bit index is first cast to 64 bits, and one that is broadcast against another is written out."""
    casts = sum((each.argument, each.dtype) == ("indices", "int32") for each in call.operands)
    shapes = [each.shape for each in call.given("indices")]
    broadcast = math.prod(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))
    return DeviceWork(1 + casts + sum(math.prod(shape) < broadcast for shape in shapes))


def _padding(call: OperatorCall) -> DeviceWork:
    """A fill, then a copy, which takes a kernel if it leaves gaps."""
    source, target = call.extents[0].shape, call.extents[-1].shape
    return DeviceWork(1, 1) if source[1:] == target[1:] else DeviceWork(2)


def _cumulative_sum(call: OperatorCall) -> DeviceWork:
    is_one_row = (1, *call.extents[0].shape)[-1] == call.extents[0].elements
    return DeviceWork(_casts_whole_numbers(call) + 1 + is_one_row)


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
    "aten::index": _indexing,
    "aten::index_put_": _indexing,
    "aten::cat": _concatenation,
    "aten::stack": _stacking,
    "aten::constant_pad_nd": _padding,
    "aten::pad": _padding,
    "aten::cumsum": _cumulative_sum,
    "aten::all": _all_or_any,
    "aten::any": _all_or_any,
    "aten::where": _where,
    **dict.fromkeys((f"aten::{name}" for name in _SEVERAL), _several),
}


@cache
def _with_those_of_engines() -> dict[str, Callable[[OperatorCall], DeviceWork]]:
    return _BY_OPERATOR | {name: rule for each in installed_profiles() for name, rule in each.operator_kernels.items()}


def work_of(launch: ObservedLaunch, extents: Sequence[Extent], model: Model) -> DeviceWork:
    if launch.kind in ("copy", "transfer"):
        return DeviceWork(0, int(launch.kind == "copy"))
    if launch.name.startswith("flashinfer::") and launch.name.endswith("_moe"):
        return DeviceWork(2, has_more=True)  # two products, and whatever sorts and gathers for them
    if rules.is_quantising_product(launch.name):
        return DeviceWork(2)
    rule = _with_those_of_engines().get(launch.name) if launch.operands else None
    experts = model.experts[0].experts if model.experts else 0
    return rule(OperatorCall(launch.operands, extents, experts)) if rule else DeviceWork(1)
