"""Reads the model, its caches and the settings from TensorRT-LLM's objects. Whatever may be absent is looked for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ledgerprobe.adapter import CacheLayer, ExpertLayer, scrub, tensorrt_arguments

_CACHE_BYTES = {"FLOAT": 4, "HALF": 2, "BF16": 2, "FP8": 1, "INT8": 1, "NVFP4": 0.5 + 1 / 16}
_BACKEND_SIZES = ("layer_idx", "num_heads", "num_kv_heads", "head_dim", "forward")
_EXPERT_SIZES = ("routing_method", "num_experts", "hidden_size", "intermediate_size", "tp_size", "ep_size")
_LATENT_CACHE_WRITE = "mla_rope_append_paged_kv_assign_q"


class OwnModules:
    """The model without the aliases, such as `next_attn`, that would put one layer's weights in two."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.parameters = model.parameters

    def named_modules(self, remove_duplicate: bool = False) -> Iterator[tuple[str, Any]]:
        for path, module in self._model.named_modules(remove_duplicate=False):
            if ".next_" not in path:
                yield path, module


class Attention(NamedTuple):
    path: str
    module: Any
    backends: list[Any]  # latent attention has one for each phase, and the last is the one that decodes


def attention_modules(model: OwnModules) -> list[Attention]:
    found = []
    for path, module in model.named_modules():
        held = (getattr(module, name, None) for name in ("attn", "mha", "mqa"))
        backends = [b for b in held if not hasattr(b, "_modules") and all(hasattr(b, n) for n in _BACKEND_SIZES)]
        is_apart = any(word in path for word in ("vision", "visual", "mm_encoder", "draft_model"))
        # The layers of a pipeline's other stages stay in the model, without their weights and with no cache.
        if backends and not is_apart and next(module.parameters(), None) is not None:
            found.append(Attention(path, module, backends))
    return found


def attention_calls(attention: list[Attention]) -> dict[str, str]:
    """A backend calls its kernels past the dispatcher, and finds the cache by a host pointer, so it is one launch."""
    rotates: dict[type, bool] = {}
    for _, module, backends in attention:
        for kind in map(type, backends):
            rotates[kind] = rotates.get(kind, False) or bool(getattr(module, "rope_fusion", False))
    calls = {}
    for kind, does in rotates.items():
        place = f"{kind.__module__}:{kind.__qualname__}"
        calls[f"{place}.forward"] = f"trtllm::{'rope_' * does}kv_write_attention"
        # The schema of this method's operator owns to no write, so the probe would take it for no launch.
        calls[f"{place}.{_LATENT_CACHE_WRITE}"] = f"trtllm::{_LATENT_CACHE_WRITE}"
    return calls


def expert_layers(model: OwnModules) -> Iterator[ExpertLayer]:
    """Some backends route inside their one operator, so no operand shows how many experts a token takes."""
    for path, module in model.named_modules():
        if "w2_weight" not in module._parameters or not all(hasattr(module, name) for name in _EXPERT_SIZES):
            continue
        experts = getattr(module, "num_slots", module.num_experts)  # a load balancer keeps copies of some
        held, width = experts // module.ep_size, module.intermediate_size // module.tp_size
        per_token = module.routing_method.experts_per_token
        replicas = module.parallel_size if getattr(module, "use_dp", False) else 1
        hidden = getattr(module, "unpadded_hidden_size", module.hidden_size)
        gated = getattr(module, "is_gated_activation", True)
        yield ExpertLayer(path, experts, held, per_token, hidden, width, gated, replicas=replicas)


def cache_manager(resource_manager: Any) -> Any:
    managers = getattr(resource_manager, "resource_managers", {}).values()
    return next((m for m in managers if hasattr(m, "tokens_per_block") and not getattr(m, "is_draft", False)), None)


def cache_layers(attention: list[Attention], manager: Any) -> Iterator[CacheLayer]:
    for path, module, (*_, backend) in attention:
        item_bytes = _CACHE_BYTES[manager.dtype.name] if manager else 0  # an encoder keeps nothing
        copies = getattr(manager, "kv_factor", 2)
        yield CacheLayer(
            path,
            bytes_per_token=round(copies * backend.num_kv_heads * backend.head_dim * item_bytes),
            window=_window(module, backend.layer_idx, manager),
            heads=backend.num_heads,
            kv_heads=backend.num_kv_heads,
            key_size=backend.head_dim,
            value_size=getattr(module, "kv_lora_rank", None) or backend.head_dim,
        )


def _window(module: Any, layer: int, manager: Any) -> int | None:
    """The model's own, or the cache's, which by default is the longest sequence."""
    kept = getattr(manager, "max_attention_window_vec", None) or [None]
    windows = [getattr(module, name, None) for name in ("attention_window_size", "sliding_window")]
    if (window := kept[layer % len(kept)]) and window < getattr(manager, "max_seq_len", 0):
        windows.append(window)
    return min((window for window in windows if isinstance(window, int) and window > 0), default=None)


def kv_cache_tokens(manager: Any) -> int | None:
    pools: Any = getattr(manager, "impl", None)
    if not hasattr(pools, "get_page_index_scale"):
        blocks = getattr(manager, "blocks_in_primary_pool", None)
        return int(blocks * manager.tokens_per_block) if isinstance(blocks, int) else None
    if len(pools.layer_grouping) > 1:  # layers with a window or a state have pools of other sizes
        return None
    # KVCacheManagerV2 numbers a page for the keys and for the values of each layer, and calls those its blocks.
    pages, per_block = pools.get_page_index_upper_bound(0, "key"), pools.get_page_index_scale(0, "key")
    return int(-(-pages // per_block) * manager.tokens_per_block)


def model_name(model_engine: Any) -> str:
    named = getattr(getattr(model_engine, "llm_args", None), "model", None)
    named = named or getattr(getattr(model_engine.model, "config", None), "_name_or_path", None)
    return scrub(str(named or type(model_engine.model).__name__))


def engine_settings(executor: Any) -> dict[str, str]:
    engine = executor.model_engine
    arguments = getattr(executor, "llm_args", None) or getattr(engine, "llm_args", None)
    values = tensorrt_arguments(
        arguments or {"pytorch_backend_config": getattr(engine, "pytorch_backend_config", None)}
    )
    # What the engine settled on, where its arguments left that open.
    if sizes := getattr(getattr(engine, "cuda_graph_runner", None), "supported_batch_sizes", None):
        values["cuda_graph_config.batch_sizes"] = sorted(sizes)
    if hasattr(executor, "disable_overlap_scheduler"):
        values["disable_overlap_scheduler"] = executor.disable_overlap_scheduler
    values |= {
        "tensor_parallel_size": engine.mapping.tp_size,
        "pipeline_parallel_size": engine.mapping.pp_size,
        "data_parallel_size": 1,
        "sampler": type(getattr(executor, "sampler", None)).__name__,
    }
    return {name: scrub(str(value)).removeprefix("torch.") for name, value in values.items()}


def unattributed_features(settings: dict[str, str], model: OwnModules) -> Iterator[str]:
    backends = (backend for attention in attention_modules(model) for backend in attention.backends)
    if any(getattr(backend, "sparse_attention_config", None) for backend in backends):
        yield "sparse attention is not attributed: KV bytes and attention's FLOPs are those of the whole context"
    if settings.get("enable_attention_dp") == "True" and any(expert_layers(model)):
        yield "attention is data-parallel, so the experts' figures assume that every rank has as many tokens as this"
    if "speculative_config.decoding_type" in settings:
        yield "speculative decoding is not attributed: a separate draft model is missing, and contexts are upper bounds"
    if settings.get("enable_lora") == "True":
        yield "LoRA is not attributed: adapters' launches may fall in `other`, and their weights are missing"
