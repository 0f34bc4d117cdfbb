"""The engine settings that bear on each kind of finding."""

from collections.abc import Mapping
from typing import NamedTuple


class _Remedy(NamedTuple):
    text: str
    unless: tuple[str, str] | None = None  # a recorded setting which shows that it is in force already


def _pass(name: str, remark: str = "") -> _Remedy:
    return _Remedy(f"-cc.pass_config.{name}=true{remark}", (f"fusion.{name}", "True"))


_COMPILE = _Remedy("drop --enforce-eager, so that torch.compile fuses it", ("enforce_eager", "False"))

# By engine, then by cause. The first that is not in force is named.
_REMEDIES: dict[str, dict[str, list[_Remedy]]] = {
    "vllm": {
        "no_graphs": [
            _Remedy(
                "drop --enforce-eager; --max-cudagraph-capture-size must hold the step", ("enforce_eager", "False")
            ),
            _Remedy("-cc.cudagraph_mode=FULL_AND_PIECEWISE", ("cudagraph_mode", "FULL_AND_PIECEWISE")),
            _Remedy("raise --max-cudagraph-capture-size to hold the step"),
        ],
        "host": [_Remedy("--async-scheduling", ("async_scheduling", "True"))],
        "norm": [_COMPILE, _Remedy("-cc.custom_ops+=+rms_norm")],
        "residual": [_COMPILE],
        "uncommon_function": [_COMPILE],
        "activation": [_COMPILE, _Remedy("-cc.custom_ops+=+silu_and_mul")],
        "rope": [_COMPILE, _Remedy("-cc.custom_ops+=+rotary_embedding")],
        "qk_norm": [_COMPILE, _pass("enable_qk_norm_rope_fusion")],
        "kv_write": [_pass("fuse_rope_kvcache", ", on ROCm only")],
        "sorting_sampler": [_Remedy("VLLM_USE_FLASHINFER_SAMPLER=1, for requests without a seed")],
        "separate_quant": [_COMPILE, _pass("fuse_norm_quant"), _pass("fuse_act_quant")],
        "separate_all_reduce": [_pass("fuse_allreduce_rms", ", without --enforce-eager")],
        "padding": [_Remedy("--cudagraph-capture-sizes, with the batch sizes that you serve")],
    },
    "sglang": {
        "no_graphs": [_Remedy("drop --disable-cuda-graph; --cuda-graph-max-bs must hold the batch")],
        "host": [_Remedy("drop --disable-overlap-schedule, if it is set")],
        "qk_norm": [_Remedy("--enable-fused-qk-norm-rope, where the model and the GPU support it")],
        "sorting_sampler": [_Remedy("--sampling-backend flashinfer")],
        "separate_all_reduce": [_Remedy("--enable-flashinfer-allreduce-fusion")],
        "padding": [_Remedy("--cuda-graph-bs, with the batch sizes that you serve")],
    },
    "trtllm": {
        "no_graphs": [_Remedy("cuda_graph_config, with batch sizes that hold the step")],
        "host": [_Remedy("disable_overlap_scheduler: false", ("disable_overlap_scheduler", "False"))],
        "padding": [_Remedy("cuda_graph_config.batch_sizes, with the batch sizes that you serve")],
    },
    "trtllm-build": {
        "separate_quant": [_Remedy("trtllm-build --norm_quant_fusion enable", ("fusion.norm_quant_fusion", "True"))],
        "separate_all_reduce": [_Remedy("trtllm-build --reduce_fusion enable", ("fusion.reduce_fusion", "True"))],
    },
    "pytorch": {
        "no_graphs": [_Remedy('torch.compile(model, mode="reduce-overhead")')],
        **{
            cause: [_Remedy("torch.compile(model)")]
            for cause in ("norm", "residual", "activation", "uncommon_function", "rope", "qk_norm")
        },
        "softmax": [_Remedy("torch.nn.functional.scaled_dot_product_attention")],
    },
}


def remedy(engine: str, cause: str, settings: Mapping[str, str]) -> str | None:
    is_built = settings.get("backend") == "tensorrt"
    for text, unless in _REMEDIES.get("trtllm-build" if is_built else engine, {}).get(cause, ()):
        if unless is None or settings.get(unless[0]) != unless[1]:
            return text
    return None
