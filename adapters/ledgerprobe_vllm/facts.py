"""Reads a worker's place, caches and settings from vLLM. Any of these may fail on a release that lacks a name."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from ledgerprobe.adapter import CacheLayer, ExpertLayer, Gaps, flatten

_SETTINGS = {
    "model_config": ("architectures", "dtype", "quantization", "max_model_len", "enforce_eager"),
    "cache_config": ("cache_dtype", "block_size", "enable_prefix_caching"),
    "scheduler_config": ("max_num_seqs", "max_num_batched_tokens", "async_scheduling"),
    "parallel_config": ("tensor_parallel_size", "pipeline_parallel_size"),
    "compilation_config": (
        "cudagraph_mode",
        "cudagraph_capture_sizes",
        "max_cudagraph_capture_size",
        "custom_ops",
        "compile_sizes",
        "use_inductor_graph_partition",
    ),
}


def rank_and_world_size(worker: Any) -> tuple[int, int]:
    """Ranks are numbered across data-parallel replicas."""
    parallel = worker.parallel_config
    if parallel.distributed_executor_backend == "external_launcher":  # torchrun numbers them so already
        return worker.rank, parallel.world_size
    replica = parallel.data_parallel_index
    rank = replica * parallel.world_size + worker.rank % parallel.world_size
    return rank, parallel.world_size * _replicas(parallel)


def _replicas(parallel: Any) -> int:
    # Each replica of a dense model is told that it is alone. Only this limit remembers how many were started.
    started = 1 if parallel.enable_elastic_ep else getattr(parallel, "elastic_ep_max_dp_size", None) or 1
    return int(max(parallel.data_parallel_size, started, parallel.data_parallel_index + 1))


def is_compiled(worker: Any) -> bool:
    return bool(worker.vllm_config.compilation_config.mode.name != "NONE")


def captures_graphs(worker: Any) -> bool:
    return bool(worker.vllm_config.compilation_config.cudagraph_mode.name != "NONE")


def drafter(worker: Any) -> Any:
    """What proposes drafts, on a rank that does."""
    if not worker.vllm_config.speculative_config:
        return None
    runner = worker.model_runner
    return getattr(runner, "drafter", None) if hasattr(runner, "input_batch") else runner.speculator  # V1, or V2


def draft_model(worker: Any) -> torch.nn.Module | None:
    return worker.get_draft_model() if worker.vllm_config.speculative_config else None


def expert_replicas(worker: Any) -> Any:
    """The group of the replicas that share this one's experts, if any do."""
    from vllm.distributed import get_dp_group

    return get_dp_group() if worker.parallel_config.data_parallel_size > 1 else None


def layers_in_python(worker: Any) -> Any:
    """Of a compiled model, only attention is called from Python."""
    if not is_compiled(worker):
        return worker.get_model()
    modules = worker.vllm_config.compilation_config.static_forward_context
    layers = ((re.search(r"\.(\d+)\.", name), layer) for name, layer in modules.items())
    return [(int(number[1]), layer.impl) for number, layer in layers if number and hasattr(layer, "impl")]


def cache_layers(config: Any, model: torch.nn.Module) -> Iterator[CacheLayer]:
    layers = config.compilation_config.static_forward_context
    # A layer's name in vLLM need not have its number, as a drafter's and Falcon-H1's Mamba layers' do not.
    paths = {id(module): path for path, module in model.named_modules()}
    for name, layer in layers.items():
        # A layer that reads another's cache has no specification of its own.
        owner = layers.get(getattr(layer, "kv_sharing_target_layer_name", None), layer)
        spec = _cache_spec(owner, config)
        cache = CacheLayer(name, window=getattr(layer, "sliding_window", None), path=paths.get(id(layer)))
        if spec is None:
            if "encoder" in str(getattr(layer, "attn_type", "")).lower():
                sizes = {"heads": layer.num_heads, "kv_heads": layer.num_kv_heads}
                yield replace(cache, **sizes, key_size=layer.head_size, value_size=layer.head_size, is_causal=False)
            continue
        page_bytes = getattr(spec, "real_page_size_bytes", spec.page_size_bytes)
        if not hasattr(spec, "num_kv_heads"):
            yield replace(cache, bytes_per_request=page_bytes)
            continue
        yield replace(
            cache,
            bytes_per_token=page_bytes // spec.block_size,
            is_borrowed=owner is not layer,
            heads=getattr(layer, "num_heads", 0),
            kv_heads=spec.num_kv_heads,
            key_size=spec.head_size,
            value_size=getattr(layer, "kv_lora_rank", None) or getattr(spec, "head_size_v", None) or spec.head_size,
        )


def _cache_spec(layer: Any, config: Any) -> Any:
    if hasattr(layer, "get_kv_cache_config"):
        return getattr(layer.get_kv_cache_config(config), "spec", None)
    return layer.get_kv_cache_spec(config) if hasattr(layer, "get_kv_cache_spec") else None  # 0.32


def expert_layers(model: torch.nn.Module) -> Iterator[ExpertLayer]:
    for name, module in model.named_modules():
        moe = getattr(module, "moe_config", None)
        if moe is not None and hasattr(module, "local_num_experts") and hasattr(module, "quant_method"):
            yield ExpertLayer(
                name,
                experts=moe.num_experts,
                held_experts=moe.num_local_experts,
                per_token=moe.experts_per_token,
                hidden=getattr(moe, "hidden_dim_unpadded", None) or moe.hidden_dim,
                width=getattr(moe, "intermediate_size_per_partition_unpadded", None)
                or moe.intermediate_size_per_partition,
                gated=moe.is_act_and_mul,
                replicas=getattr(moe, "dp_size", 1),
            )


def kv_cache_tokens(worker: Any) -> int | None:
    from vllm.v1.core import kv_cache_utils

    cache = worker.model_runner.kv_cache_config
    if not cache.kv_cache_groups:
        return None
    # vLLM's figure counts whole requests of the longest length, which suits mixed windows.
    concurrency = kv_cache_utils.get_max_concurrency_for_kv_cache_config(worker.vllm_config, cache)
    return int(concurrency * worker.model_config.max_model_len)


def engine_settings(worker: Any, gaps: Gaps) -> dict[str, str]:
    readers: dict[str, Callable[[Any], Any]] = {
        **{name: attrgetter(f"{part}.{name}") for part, names in _SETTINGS.items() for name in names},
        "data_parallel_size": lambda config: _replicas(config.parallel_config),
        "transformers_backend": lambda config: config.model_config.using_transformers_backend(),
        "runner": attrgetter("model_config.runner_type"),
        "compile_mode": attrgetter("compilation_config.mode"),
        "fusion": _fusions,
    }
    settings: dict[str, str] = {}
    for name, reader in readers.items():
        settings |= gaps.read(f"the setting {name}", partial(_setting, name, reader, worker)) or {}
    return settings


def _setting(name: str, reader: Callable[[Any], Any], worker: Any) -> dict[str, str]:
    value = reader(worker.vllm_config)
    flat = flatten(name, value.name if isinstance(value, Enum) else value)
    return {flat_name: text.removeprefix("torch.") for flat_name, text in flat.items()}


def _fusions(config: Any) -> dict[str, bool]:
    passes = vars(config.compilation_config.pass_config)
    return {name: is_on for name, is_on in passes.items() if isinstance(is_on, bool)}
