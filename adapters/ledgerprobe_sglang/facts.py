"""Reads a scheduler's place, caches and settings from SGLang. Any of these may fail on a release that lacks a name."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from ledgerprobe.adapter import CacheLayer, ExpertLayer, Gaps, drafter_name, flatten

# Where other engines have the same setting, a run gives it their name, so that a diff puts the two side by side.
_SETTINGS = {
    "max_num_batched_tokens": "chunked_prefill_size",
    "block_size": "page_size",
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "data_parallel_size": "dp_size",
    "torch_compile": "enable_torch_compile",
    "cache_dtype": "kv_cache_dtype",
    **{
        name: name
        for name in (
            "sampling_backend",
            "moe_runner_backend",
            "enable_mixed_chunk",
            "attn_dp_size",
            "ep_size",
        )
    },
}


class PooledCache(NamedTuple):
    layer: CacheLayer
    tensors: list[torch.Tensor]


def _named(module: str, name: str) -> Any:
    """Imported at its use, so that a name which has moved costs one fact."""
    return getattr(import_module(f"sglang.srt.{module}"), name)


def setting(name: str) -> Any:
    """As SGLang resolved it. `ServerArgs` has only what the user gave."""
    return _named("runtime_context", "get_context")().config_leaf(name)


def rank_and_world_size() -> tuple[int, int]:
    """Ranks are numbered across data-parallel replicas."""
    parallel = _named("runtime_context", "get_parallel")()
    in_replica, replicas = parallel.tp_size * parallel.pp_size, parallel.dp_size
    # Under data-parallel attention there is one replica, whose ranks have `dp_rank`s of their own.
    replica = (parallel.dp_rank or 0) // parallel.attn_dp_size if replicas > 1 else 0
    return replica * in_replica + parallel.pp_rank * parallel.tp_size + parallel.tp_rank, replicas * in_replica


def leads_replica() -> bool:
    """Every rank of a replica has a scheduler, and they all hold the same requests."""
    parallel = _named("runtime_context", "get_parallel")()
    return not (parallel.attn_tp_rank or parallel.attn_cp_rank or parallel.pp_rank)


def request_classes() -> dict[str, Any]:
    return {
        "request": _named("managers.schedule_batch", "Req"),
        "statistics": _named("observability.req_time_stats", "SchedulerReqTimeStats"),
    }


def draft_runners(scheduler: Any) -> list[Any]:
    """There are none without speculation, and none for drafts that are looked up."""
    drafter = draft_worker(scheduler)
    if drafter is None:
        return []
    return list(drafter.draft_runners) if hasattr(drafter, "draft_runners") else [drafter.model_runner]


def draft_worker(scheduler: Any) -> Any:
    return getattr(scheduler.draft_worker, "draft_worker", None)


def all_caches(runner: Any, drafters: list[Any]) -> list[PooledCache]:
    caches = list(_pooled_caches(runner))
    for number, drafter in enumerate(drafters):
        caches += _pooled_caches(drafter, drafter_name(number))
    return caches


def _pooled_caches(runner: Any, prefix: str = "") -> Iterator[PooledCache]:
    """The cache is one pool, in which a module's `layer_id` finds its part."""
    attention, taken = _named("layers.radix_attention", "RadixAttention"), set()
    for name, module in runner.model.named_modules(prefix=prefix):
        # Latent attention has several modules for one cache. The first is the one that decodes.
        if isinstance(module, attention) and module.layer_id not in taken:
            taken.add(module.layer_id)
            yield _attention_cache(name, module, runner)
        elif _is_recurrent(module):
            # A Mamba mixer does not know its layer, but its name has the number.
            number = module.layer_id if hasattr(module, "layer_id") else int(re.findall(r"\.(\d+)\.", name)[0])
            state = runner.req_to_token_pool.mamba2_layer_cache(number)
            tensors = [*state.conv, state.temporal]
            yield PooledCache(CacheLayer(name, bytes_per_request=sum(each[0].nbytes for each in tensors)), tensors)


def _is_recurrent(module: Any) -> bool:
    is_mamba = type(module).__name__ == "MambaMixer2"
    return is_mamba or isinstance(module, _named("layers.radix_linear_attention", "RadixLinearAttention"))


def _attention_cache(name: str, module: Any, runner: Any) -> PooledCache:
    keys, values = runner.token_to_kv_pool.get_kv_buffer(module.layer_id)
    is_latent = runner.use_mla_backend  # its values are a part of its keys
    head_bytes = module.qk_head_dim * keys.element_size() + (not is_latent) * module.v_head_dim * values.element_size()
    layer = CacheLayer(
        name,
        bytes_per_token=module.tp_k_head_num * head_bytes,
        window=module.sliding_window_size + 1 if module.sliding_window_size > 0 else None,  # less the token itself
        heads=module.tp_q_head_num,
        kv_heads=module.tp_k_head_num,
        key_size=module.qk_head_dim,
        value_size=module.v_head_dim,
    )
    return PooledCache(layer, [keys, values])


def expert_layers(model: torch.nn.Module) -> Iterator[ExpertLayer]:
    for name, module in model.named_modules():
        if (config := getattr(module, "moe_runner_config", None)) and hasattr(module, "num_local_experts"):
            yield ExpertLayer(
                name,
                experts=module.num_experts,
                held_experts=module.num_local_experts,
                per_token=module.top_k,
                hidden=module.hidden_size_unpadded,
                width=config.intermediate_size_per_partition,
                gated=config.is_gated,
                shared=getattr(module, "num_fused_shared_experts", 0),
                replicas=attention_replicas(),
            )


def attention_replicas() -> int:
    return int(_named("runtime_context", "get_parallel")().attn_dp_size)


def swizzled_weights(model: torch.nn.Module) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """MXFP4 experts that were laid out for `triton_kernels` are kept by their module's `quant_method`."""
    for name, module in model.named_modules():
        method, weights = getattr(module, "quant_method", None), dict[str, torch.Tensor]()
        for stack in ("w13", "w2"):
            if (matrices := getattr(method, f"{stack}_weight_triton_tensor", None)) is not None:
                scales = getattr(method, f"{stack}_precision_config").b_mx_scale
                weights |= {f"{stack}_weight": matrices.storage.data, f"{stack}_swizzled_scale": scales.storage.data}
        yield name, weights


def heads(model: torch.nn.Module) -> list[Any]:
    head = _named("layers.logits_processor", "LogitsProcessor")
    return [module for module in model.modules() if isinstance(module, head)]


def prefill_graphs(runner: Any) -> Any:
    """Without them, SGLang leaves its eager runner in their place."""
    graphs = runner.prefill_cuda_graph_runner
    return None if graphs is runner.eager_runner else graphs


def forward_stream(scheduler: Any) -> Any:
    """None where the model runs on the scheduler's own."""
    return scheduler.forward_stream if _overlaps() else None


def _overlaps() -> bool:
    return not setting("disable_overlap_schedule")


def engine_settings(scheduler: Any, gaps: Gaps) -> dict[str, str]:
    runner = scheduler.tp_worker.model_runner
    readers: dict[str, Callable[[], Any]] = {
        "dtype": lambda: runner.model_config.dtype,
        "quantization": lambda: runner.model_config.quantization,
        # Prefill's comes first, and then decode's.
        "attention_backend": lambda: "/".join(dict.fromkeys(_named("runtime_context", "attention_backends")())),
        "max_model_len": lambda: runner.model_config.context_len,
        "max_num_seqs": lambda: scheduler.max_running_requests,
        "enable_prefix_caching": lambda: not setting("disable_radix_cache"),
        "overlap_scheduler": _overlaps,
        "fusion.qk_norm_rope": lambda: bool(setting("enable_fused_qk_norm_rope")),
        "fusion.allreduce_norm": lambda: setting("flashinfer_allreduce_fusion_backend") is not None,
        **{name: partial(setting, own_name) for name, own_name in _SETTINGS.items()},
    }
    values: dict[str, object] = {}
    for name, reader in readers.items():
        values |= gaps.read(f"the setting {name}", partial(_by_name, name, reader)) or {}
    values |= gaps.read("the settings of its graphs", lambda: _graph_settings(runner)) or {}
    return {
        flat_name: text.removeprefix("torch.")
        for name, value in values.items()
        for flat_name, text in flatten(name, value).items()
    }


def _by_name(name: str, reader: Callable[[], object]) -> dict[str, object]:
    return {name: reader()}


def _graph_settings(runner: Any) -> dict[str, object]:
    """By what was captured, since SGLang does without graphs that a model or a backend cannot take."""
    decode = list(getattr(runner.decode_cuda_graph_runner, "capture_bs", ()))
    prefill = list(getattr(runner.prefill_cuda_graph_runner, "capture_num_tokens", ()))
    config = setting("cuda_graph_config")
    kinds = []
    if decode:
        kinds.append(f"{config.decode.backend}_decode")
    if prefill:
        kinds.append(f"{config.prefill.backend}_prefill")
    mode = f"{kinds[0]}_only" if len(kinds) == 1 else "_".join(kinds) or "none"
    return {
        "cudagraph_mode": mode.upper(),
        "cudagraph_capture_sizes": decode,
        "max_cudagraph_capture_size": max(decode, default=None),
        "prefill_cudagraph_capture_sizes": prefill,
        "prefill_max_cudagraph_capture_size": max(prefill, default=None),
    }


def why_not_recorded(scheduler: Any, gaps: Gaps) -> str | None:
    """Steps whose tokens the adapter cannot count. A wrong ledger would be worse than none."""
    unsupported: dict[str, Callable[[], object]] = {
        "a diffusion language model": lambda: setting("dllm_algorithm"),
        "--enable-pdmux": lambda: getattr(scheduler, "enable_pdmux", False),  # which SGLang 1.0 no longer has
    }
    return next((name for name, is_used in unsupported.items() if gaps.read(f"a check for {name}", is_used)), None)
