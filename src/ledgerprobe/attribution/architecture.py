"""A model's shape on one rank, from its Hugging Face config."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# Bytes for each element, the scales of a block included.
DTYPE_BYTES = {
    "float32": 4.0, "bfloat16": 2.0, "float16": 2.0, "fp8": 1.0, "int8": 1.0,
    "int4": 0.5 + 2 / 128, "mxfp4": 0.5 + 1 / 32, "nvfp4": 0.5 + 1 / 16,
}  # fmt: skip
_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16", "float8": "fp8"}

_PLAIN = {"llama", "mistral", "qwen2", "phi3", "gemma", "granite", "smollm3", "mixtral", "qwen2_moe", "gpt_oss"}
_QK_NORM = {"qwen3", "qwen3_moe", "gemma3_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
_OTHERS = {"gpt2", "gemma2", "deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe"}
_OLD_NAMES = {
    "n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}  # fmt: skip
# A saved config may leave out what equals its class's default, or what its class does not let vary.
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3_text": {**_GEMMA, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208},
    "gpt2": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "max_position_embeddings": 1024},
    "gpt_oss": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"qkv_bias": True, "use_sliding_window": False},
    "qwen2_moe": {"qkv_bias": True, "use_sliding_window": False},
    "qwen3": {"head_dim": 128, "use_sliding_window": False},
    "qwen3_moe": {"use_sliding_window": False},
    "qwen3_next": {"attn_output_gate": True},
    "qwen3_5_text": {"attn_output_gate": True},
    "qwen3_5_moe_text": {"attn_output_gate": True},
    "smollm3": {"tie_word_embeddings": True},
}
_BIASED_ROUTERS = {"gpt_oss", "deepseek_v3", "kimi_k2", "glm4_moe"}
_WITH_QUANTISED_INPUTS = ("fp8", "int8", "nvfp4")

Product = tuple[int, int]  # inputs, outputs


class Mixer(NamedTuple):
    kind: Literal["attention", "linear_attention"]
    products: tuple[Product, ...]
    width_in: int  # elements that it reads for each token
    width_out: int
    norms: tuple[tuple[int, int], ...] = ()  # inner norms, as (width, weights)
    rotated: int = 0
    cached: int = 0  # elements for each token
    window: int | None = None
    flops_per_pair: int = 0
    state_bytes: int = 0
    other_weights: int = 0
    biases: tuple[int, ...] = ()  # of each product
    heads: int = 0
    rotated_keys: int = 0  # the part of `rotated` that is not queries
    flops_per_token: int = 0  # of a recurrence


class FeedForward(NamedTuple):
    gated: bool
    dense: int  # the width of the dense or shared part
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    biased: bool = False
    router_biased: bool = False
    shared_gate: bool = False  # one more output of the router, which scales the shared part


@dataclass(frozen=True)
class Architecture:
    hidden: int
    vocabulary: int  # on this rank
    layers: tuple[tuple[Mixer, FeedForward], ...]
    stream_norms: int  # in each layer
    activation_bytes: float
    attention_weight_bytes: float
    mlp_weight_bytes: float
    kv_bytes: float
    ranks: int = 1
    tied: bool = False  # the head is the embedding table
    learned_positions: int = 0
    layer_norm: bool = False  # with a bias, in place of RMSNorm
    quantised_inputs: bool = False  # a quantised product's input is first cast to its weights' dtype
    longest_context: int | None = None


def _dtype(name: str) -> str:
    plain = name.lower().removeprefix("torch.")
    plain = _ALIASES.get(plain.partition("_e")[0], plain.partition("_e")[0])
    if plain not in DTYPE_BYTES:
        raise ValueError(f"unknown dtype {name!r}; use one of {', '.join(DTYPE_BYTES)}")
    return plain


def dtype_bytes(name: str) -> float:
    return DTYPE_BYTES[_dtype(name)]


def read_architecture(
    config: dict[str, Any], ranks: int = 1, weight_dtype: str | None = None, kv_dtype: str | None = None
) -> Architecture:
    """Raises ValueError, with the cause, for a config that is incomplete or of an architecture that we do not know."""
    try:
        text = {
            _OLD_NAMES.get(name, name): int(value) if isinstance(value, float) and value.is_integer() else value
            for level in (config, config.get("text_config") or {})
            for name, value in level.items()
            if value is not None
        }
        if text["model_type"] not in _PLAIN | _QK_NORM | _OTHERS:
            raise ValueError(f"the architecture {text['model_type']!r} is not supported")
        text = {**_DEFAULTS.get(text["model_type"], {}), **text}
        _check_sizes(text)
        return _architecture(text, ranks, weight_dtype, kv_dtype)
    except KeyError as error:
        raise ValueError(f"the config lacks {error}") from None
    except (TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise ValueError(f"the config's sizes do not make sense ({error})") from None


def _check_sizes(config: dict[str, Any]) -> None:
    for name, value in config.items():
        is_size = name.endswith(("_size", "_heads", "_dim", "_layers", "_experts", "_rank", "_per_tok"))
        if name in ("attention_bias", "qkv_bias") and value not in (False, True):
            raise ValueError(f"{name} is neither true nor false")
        may_be_list = name.endswith("_layers") or name.startswith(("image", "patch"))
        if (is_size or name in ("sliding_window", "n_inner")) and not (may_be_list and isinstance(value, list | dict)):
            least = int(name in ("hidden_size", "vocab_size", "num_hidden_layers", "num_attention_heads"))
            if not (isinstance(value, int) and least <= value < (10**4 if "layers" in name else 10**8)):
                raise ValueError(f"{name} is {value!r}")


def _architecture(config: dict[str, Any], ranks: int, weight_dtype: str | None, kv_dtype: str | None) -> Architecture:
    if config["num_attention_heads"] % ranks:
        raise ValueError(f"{config['num_attention_heads']} heads do not divide among {ranks} ranks")
    plain = dtype_bytes(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    quantisation = config.get("quantization_config", {})
    weights = dtype_bytes(weight_dtype) if weight_dtype else _quantised_bytes(quantisation) or plain
    kept = quantisation.get("modules_to_not_convert") or quantisation.get("ignore") or ()
    cache_is_quantised = quantisation.get("kv_cache_scheme") or quantisation.get("kv_cache_quant_algo")
    is_gpt2 = config["model_type"] == "gpt2"
    attention_is_kept = any(name.endswith(("self_attn", "self_attn*", "self_attn.*")) for name in kept)
    layers = range(config["num_hidden_layers"])
    return Architecture(
        hidden=int(config["hidden_size"]),
        vocabulary=-(-config["vocab_size"] // ranks),
        layers=tuple((_mixer(config, layer, ranks), _feed_forward(config, layer, ranks)) for layer in layers),
        stream_norms=4 if config["model_type"] in ("gemma2", "gemma3_text") else 2,
        activation_bytes=plain,
        attention_weight_bytes=plain if attention_is_kept else weights,
        mlp_weight_bytes=weights,
        kv_bytes=dtype_bytes(kv_dtype) if kv_dtype else 1.0 if cache_is_quantised else plain,
        ranks=ranks,
        tied=bool(config.get("tie_word_embeddings")),
        learned_positions=int(config["max_position_embeddings"]) if is_gpt2 else 0,
        layer_norm=is_gpt2,
        quantised_inputs=_quantises_inputs(quantisation, weight_dtype),
        longest_context=int(config.get("max_position_embeddings", 0)) or None,
    )


def _method(quantisation: dict[str, Any]) -> str:
    return str(quantisation.get("quant_algo") or quantisation.get("quant_method") or "").lower()


def _quantises_inputs(quantisation: dict[str, Any], weight_dtype: str | None) -> bool:
    if weight_dtype:
        return _dtype(weight_dtype) in _WITH_QUANTISED_INPUTS
    if groups := list(quantisation.get("config_groups", {}).values()):
        return bool(groups[0].get("input_activations"))
    return _method(quantisation) in _WITH_QUANTISED_INPUTS


def _quantised_bytes(quantisation: dict[str, Any]) -> float | None:
    method = _method(quantisation)
    if not method or method in DTYPE_BYTES:
        return DTYPE_BYTES.get(method)
    groups = list(quantisation.get("config_groups", {}).values())
    scheme = groups[0]["weights"] if groups else quantisation
    bits, group = scheme.get("num_bits") or scheme.get("bits"), scheme.get("group_size") or -1
    if not bits:
        raise ValueError(f"the quantisation {method!r} is not supported; give --weight-dtype")
    scale_bytes = 1 if scheme.get("type") == "float" else 2
    has_zeros = scheme.get("zero_point") or False in (scheme.get("sym"), scheme.get("symmetric"))
    return float(bits / 8 + ((scale_bytes + bits / 8 * has_zeros) / group if group > 0 else 0))


def _window(config: dict[str, Any], layer: int) -> int | None:
    window: int | None = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if "layer_types" in config:
        return window if config["layer_types"][layer] == "sliding_attention" else None
    if config["model_type"] in ("qwen2", "qwen3") and layer < config.get("max_window_layers", 0):
        return None
    period = {"gemma2": 2, "gemma3_text": config.get("sliding_window_pattern", 6)}.get(config["model_type"])
    return None if period and (layer + 1) % period == 0 else window


def _mixer(config: dict[str, Any], layer: int, ranks: int) -> Mixer:
    hidden, heads = config["hidden_size"], config["num_attention_heads"] // ranks
    if "linear_num_value_heads" in config:
        kinds, interval = config.get("layer_types"), config.get("full_attention_interval", 4)
        if kinds[layer] == "linear_attention" if kinds else (layer + 1) % interval:
            return _gated_delta(config, ranks)
    if "kv_lora_rank" in config:
        return _latent_attention(config, heads)
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = heads * size
    keys = max(config.get("num_key_value_heads", config["num_attention_heads"]) // ranks, 1) * size
    gates = queries * config.get("attn_output_gate", False)
    biased = config.get("attention_bias", False)
    is_rotated = config["no_rope_layers"][layer] if "no_rope_layers" in config else config["model_type"] != "gpt2"
    has_qk_norm = config["model_type"] in _QK_NORM or config.get("use_qk_norm")
    return Mixer(
        "attention",
        products=((hidden, queries + gates + 2 * keys), (queries, hidden)),
        width_in=queries,
        width_out=queries,
        norms=((queries, size), (keys, size)) if has_qk_norm else (),
        rotated=queries + keys if is_rotated else 0,
        cached=2 * keys,
        window=_window(config, layer),
        flops_per_pair=4 * queries,
        other_weights=heads * (config["model_type"] == "gpt_oss"),  # its sinks
        biases=(
            (queries + gates + 2 * keys) * config.get("qkv_bias", biased),
            hidden * (biased and config["model_type"] != "glm4_moe"),
        ),
        heads=heads,
        rotated_keys=keys,
    )


def _latent_attention(config: dict[str, Any], heads: int) -> Mixer:
    hidden, latent, low_rank = config["hidden_size"], config["kv_lora_rank"], config.get("q_lora_rank")
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    queries = heads * (plain + rotated)
    query_products = ((hidden, low_rank), (low_rank, queries)) if low_rank else ((hidden, queries),)
    return Mixer(
        "attention",
        products=(
            *query_products,
            (hidden, latent + rotated),
            (latent, heads * (plain + value)),
            (heads * value, hidden),
        ),
        width_in=queries,
        width_out=heads * value,
        norms=tuple((rank, rank) for rank in (low_rank, latent) if rank),
        rotated=(heads + 1) * rotated,
        cached=latent + rotated,
        flops_per_pair=2 * heads * (2 * latent + rotated),  # as decoded, in the latent space
        heads=heads,
        rotated_keys=rotated,
    )


def _gated_delta(config: dict[str, Any], ranks: int) -> Mixer:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"] // ranks
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
    keys, values = config["linear_num_key_heads"] // ranks * key_size, heads * value_size
    taps, state_bytes = config["linear_conv_kernel_dim"], dtype_bytes(config.get("mamba_ssm_dtype", "float32"))
    return Mixer(
        "linear_attention",
        products=((hidden, 2 * keys + 2 * values), (hidden, 2 * heads), (values, hidden)),
        width_in=2 * keys + values,
        width_out=values,
        norms=((values, value_size),),
        state_bytes=round(values * key_size * state_bytes + (2 * keys + values) * (taps - 1) * 2),
        other_weights=(2 * keys + values) * taps + 2 * heads,
        flops_per_token=7 * values * key_size + 2 * taps * (2 * keys + values),
    )


def _feed_forward(config: dict[str, Any], layer: int, ranks: int) -> FeedForward:
    biased = bool(config.get("mlp_bias"))
    if config["model_type"] == "gpt2":
        return FeedForward(False, config.get("n_inner", 4 * config["hidden_size"]) // ranks, biased=biased)
    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")
    is_dense = layer < config.get("first_k_dense_replace", 0) or layer in config.get("mlp_only_layers", ())
    if not experts or is_dense or (layer + 1) % config.get("decoder_sparse_step", 1):
        return FeedForward(True, config["intermediate_size"] // ranks, biased=biased)
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    shared = config.get("shared_expert_intermediate_size") or width * config.get("n_shared_experts", 0)
    return FeedForward(
        gated=True,
        dense=shared // ranks,
        experts=experts,
        experts_per_token=min(config["num_experts_per_tok"], experts),
        expert_width=width // ranks,
        biased=biased,
        router_biased=config["model_type"] in _BIASED_ROUTERS,
        shared_gate=bool(config.get("shared_expert_intermediate_size")),
    )
