"""Reads the model, its caches and the settings from TensorRT-LLM's objects. Whatever may be absent is looked for."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ledgerprobe.adapter import CacheLayer, ExpertLayer, scrub, tensorrt_arguments, with_drafters

_CACHE_BYTES = {"FLOAT": 4, "HALF": 2, "BF16": 2, "FP8": 1, "INT8": 1, "NVFP4": 0.5 + 1 / 16}
_BACKEND_SIZES = ("layer_idx", "num_heads", "num_kv_heads", "head_dim", "forward")
_EXPERT_SIZES = ("routing_method", "num_experts", "hidden_size", "intermediate_size", "tp_size", "ep_size")
_LATENT_CACHE_WRITE = "mla_rope_append_paged_kv_assign_q"


class OwnModules:
    """The model and its drafter, without the aliases that would put one layer's weights in two.

    A layer holds the next one's norm and attention as `next_*`, and MTP's layers are also appended to the model's.
    """

    def __init__(self, model: Any, draft_model: Any = None) -> None:
        self._model = with_drafters(getattr(model, "_orig_mod", model), draft_model)
        self.config, self.parameters = getattr(model, "config", None), model.parameters

    def named_modules(self, remove_duplicate: bool = False) -> Iterator[tuple[str, Any]]:
        of_drafter = set(getattr(getattr(self._model, "draft_model", None), "mtp_layers", ()))
        aliases: tuple[str, ...] = ()
        for path, module in self._model.named_modules(remove_duplicate=False):
            if module in of_drafter and not path.startswith("draft"):
                aliases += (f"{path}.",)
            elif ".next_" not in path and not path.startswith(aliases):
                yield path.replace("_orig_mod.", ""), module


class Attention(NamedTuple):
    path: str
    module: Any
    backends: list[Any]  # latent attention has one for each phase, and the last is the one that decodes


def attention_modules(model: OwnModules) -> list[Attention]:
    found = []
    for path, module in model.named_modules():
        held = (getattr(module, name, None) for name in ("attn", "mha", "mqa"))
        backends = [b for b in held if not hasattr(b, "_modules") and all(hasattr(b, n) for n in _BACKEND_SIZES)]
        is_apart = any(word in path for word in ("vision", "visual", "mm_encoder"))
        # The layers of a pipeline's other stages stay in the model, without their weights and with no cache.
        if backends and not is_apart and next(module.parameters(), None) is not None:
            found.append(Attention(path, module, backends))
    return found


def attention_calls(attention: list[Attention], keeps_cache: bool) -> dict[str, str]:
    """A backend calls its kernels past the dispatcher, and finds the cache by a host pointer, so it is one launch."""
    rotates: dict[type, bool] = {}
    for _, module, backends in attention:
        for kind in map(type, backends):
            rotates[kind] = rotates.get(kind, False) or bool(getattr(module, "rope_fusion", False))
    calls = {}
    for kind, does in rotates.items():
        name = "rope_kv_write_attention" if does else "kv_write_attention"
        place = f"{kind.__module__}:{kind.__qualname__}"
        calls[f"{place}.forward"] = f"trtllm::{name if keeps_cache else 'attention'}"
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


def cache_manager(executor_arguments: dict[str, Any]) -> Any:
    managers = getattr(executor_arguments.get("resource_manager"), "resource_managers", {}).values()
    return next((m for m in managers if hasattr(m, "tokens_per_block") and not getattr(m, "is_draft", False)), None)


def cache_layers(model: OwnModules, attention: list[Attention], manager: Any) -> list[CacheLayer]:
    layers = []
    for path, states in recurrent_states(model, manager).items():
        layers.append(CacheLayer(path, bytes_per_request=sum(state[0].nbytes for state in states)))
    item_bytes = _CACHE_BYTES[manager.dtype.name] if manager else 0  # An encoder keeps nothing.
    for path, module, (*_, backend) in attention:
        layer = CacheLayer(
            path,
            bytes_per_token=round(
                getattr(manager, "kv_factor", 2) * backend.num_kv_heads * backend.head_dim * item_bytes
            ),
            window=_window(module, backend.layer_idx, manager),
            heads=backend.num_heads,
            kv_heads=backend.num_kv_heads,
            key_size=backend.head_dim,
            value_size=getattr(module, "kv_lora_rank", None) or backend.head_dim,
            # The mask is an argument of each call. Of the engine's text models, only BERT's kind asks for none.
            is_causal="bert" not in getattr(model.config, "model_type", ""),
        )
        layers.append(layer)
    if not layers:
        raise LookupError("the model has no attention backend")
    return layers


def recurrent_states(model: OwnModules, manager: Any) -> dict[str, list[Any]]:
    """By module, the state of its convolution and that of its recurrence. Each has a slot for every request."""
    states = {}
    for path, module in model.named_modules():
        if hasattr(module, "conv1d") and getattr(module, "layer_idx", None) in getattr(
            manager, "mamba_layer_offsets", ()
        ):
            states[path] = [manager.get_conv_states(module.layer_idx), manager.get_ssm_states(module.layer_idx)]
    return states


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


def engine_version() -> str | None:
    return getattr(sys.modules.get("tensorrt_llm"), "__version__", None)


def model_name(model: Any, llm_args: Any) -> str:
    named = getattr(llm_args, "model", None) or getattr(getattr(model, "config", None), "_name_or_path", None)
    return scrub(str(named or type(model).__name__))


def is_last_stage(mapping: Any) -> bool:
    return bool(mapping.pp_rank == mapping.pp_size - 1)


def speaks_for_its_replica(mapping: Any) -> bool:
    """Every rank of a replica holds the same requests. With data-parallel attention, each shard is a replica."""
    return bool(mapping.rank == 0 or (getattr(mapping, "enable_attention_dp", False) and mapping.pp_rank == 0))


def engine_settings(executor: Any, llm_args: Any, mapping: Any) -> dict[str, str]:
    engine = getattr(executor, "model_engine", None)
    arguments = getattr(executor, "llm_args", None) or llm_args
    values = tensorrt_arguments(
        arguments or {"pytorch_backend_config": getattr(engine, "pytorch_backend_config", None)}
    )
    # What the engine settled on, where its arguments left that open.
    if sizes := getattr(getattr(engine, "cuda_graph_runner", None), "supported_batch_sizes", None):
        values["cuda_graph_config.batch_sizes"] = sorted(sizes)
    if hasattr(executor, "disable_overlap_scheduler"):
        values["disable_overlap_scheduler"] = executor.disable_overlap_scheduler
    values |= {
        "tensor_parallel_size": mapping.tp_size,
        "pipeline_parallel_size": mapping.pp_size,
        "data_parallel_size": 1,
        "sampler": type(getattr(executor, "sampler", None)).__name__,
    }
    return {name: scrub(str(value)).removeprefix("torch.") for name, value in values.items()}


def unattributed_features(settings: dict[str, str], model: OwnModules) -> Iterator[str]:
    backends = (backend for attention in attention_modules(model) for backend in attention.backends)
    # The first name is that of 1.2.
    if any(
        getattr(backend, name, None) for backend in backends for name in ("sparse_attention_config", "sparse_params")
    ):
        yield "sparse attention is not attributed: KV bytes and attention's FLOPs are those of the whole context"
    if settings.get("enable_attention_dp") == "True" and any(expert_layers(model)):
        yield "attention is data-parallel, so the experts' figures assume that every rank has as many tokens as this"
    if "speculative_config.decoding_type" in settings:
        yield "under speculative decoding, contexts may count drafts that were rejected"
    if settings.get("enable_lora") == "True":
        yield "LoRA is not attributed: adapters' launches may fall in `other`, and their weights are missing"
