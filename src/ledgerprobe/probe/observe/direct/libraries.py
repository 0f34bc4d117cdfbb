"""Entry points of kernel libraries that are called past the dispatcher. They have no schema, so names must do."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from ledgerprobe.ledger.program import Access
from ledgerprobe.probe.observe.signatures import Described, Signature, signature
from ledgerprobe.probe.observe.tensors import fresh_results

_WRITTEN = re.compile(r"(out|output|moe_output|o|d|lse)(_tensor|_state)?$")

# "module:attribute", and the launch's name. A profile adds the places to which its engine imports them by name.
CALLS = {
    "flashinfer.decode:BatchDecodeWithPagedKVCacheWrapper.run": "flashinfer::paged_decode_attention",
    "flashinfer.decode:trtllm_batch_decode_with_kv_cache": "flashinfer::trtllm_decode_attention",
    "flashinfer.decode:xqa_batch_decode_with_kv_cache": "flashinfer::xqa_decode_attention",
    "flashinfer.prefill:BatchPrefillWithPagedKVCacheWrapper.run": "flashinfer::paged_prefill_attention",
    "flashinfer.prefill:BatchPrefillWithRaggedKVCacheWrapper.run": "flashinfer::ragged_prefill_attention",
    "flashinfer.prefill:trtllm_batch_context_with_kv_cache": "flashinfer::trtllm_prefill_attention",
    "flashinfer.prefill:trtllm_ragged_attention_deepseek": "flashinfer::trtllm_ragged_attention",
    **{
        f"flashinfer.fused_moe:trtllm_{kind}_moe": f"flashinfer::trtllm_{kind}_moe"
        for precision in ("bf16", "fp8_block_scale", "fp4_block_scale")
        for kind in (precision, f"{precision}_routed")
    },
    "flashinfer.gdn_prefill:chunk_gated_delta_rule": "flashinfer::chunk_gated_delta_rule",
    # Engines import FlashInfer's norms by name, but those look up their CuTe kernels at each call.
    **{
        f"flashinfer.norm:{name}_cute": f"flashinfer::{name}"
        for name in (
            "rmsnorm",
            "qk_rmsnorm",
            "rmsnorm_quant",
            "fused_add_rmsnorm",
            "fused_add_rmsnorm_quant",
            "layernorm",
        )
    },
    **{
        f"flashinfer.sampling:{name}": f"flashinfer::{name}"
        for name in ("top_k_sampling_from_probs", "top_p_sampling_from_probs", "top_k_top_p_sampling_from_logits")
    },
}


def launch(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Described:
    values = (*args, *kwargs.values())
    # A native function's parameters have no names. Products take their output after their two inputs.
    writes_third = not _parameters(function) and len(args) > 2 and not fresh_results(values, result)
    return _signature(name, function, len(args), tuple(kwargs), writes_third), values


@cache
def _signature(
    name: str, function: Callable[..., Any], positional: int, keywords: tuple[str, ...], writes_third: bool
) -> Signature:
    known = _parameters(function)
    names = [*(known[at] if at < len(known) else f"arg{at}" for at in range(positional)), *keywords]
    parameters = [(parameter, _access(name, parameter), False) for parameter in names]
    if writes_third and all(access == "read" for _, access, _ in parameters):
        parameters[2] = ("arg2", "write", False)
    return signature(name, "library", None, tuple(parameters))


def _access(name: str, parameter: str) -> Access:
    if "fused_add" in name and (parameter == "residual" or (parameter == "input" and "quant" not in name)):
        return "mutate"
    return "write" if _WRITTEN.match(parameter) or name.endswith("::recv") else "read"


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL)
