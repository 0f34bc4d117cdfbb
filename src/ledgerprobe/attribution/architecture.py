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
_OLD_NAMES = {"n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}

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


class FeedForward(NamedTuple):
    gated: bool
    dense: int  # the width of the dense or shared part
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0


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


def dtype_bytes(name: str) -> float:
    plain = name.lower().removeprefix("torch.")
    plain = _ALIASES.get(plain.partition("_e")[0], plain.partition("_e")[0])
    if plain not in DTYPE_BYTES:
        raise ValueError(f"unknown dtype {name!r}; use one of {', '.join(DTYPE_BYTES)}")
    return DTYPE_BYTES[plain]


def read_architecture(
    config: dict[str, Any], ranks: int = 1, weight_dtype: str | None = None, kv_dtype: str | None = None
) -> Architecture:
    """Raises ValueError, with the cause, for a config that is incomplete or of an architecture that we do not know."""
    try:
        text = {**config, **(config.get("text_config") or {})}
        text = {_OLD_NAMES.get(name, name): value for name, value in text.items() if value is not None}
        if text.get("model_type") not in _PLAIN | _QK_NORM | _OTHERS:
            raise ValueError(f"the architecture {text.get('model_type')!r} is not supported")
        for name, value in text.items():
            is_size = name.endswith(("_size", "_heads", "_dim", "_layers", "_experts")) and isinstance(
                value, int | float
            )
            if is_size and not (isinstance(value, int) and 0 <= value < (10**4 if "layers" in name else 10**8)):
                raise ValueError(f"{name} is {value}")
        return _architecture(text, ranks, weight_dtype, kv_dtype)
    except KeyError as error:
        raise ValueError(f"the config lacks {error}") from None
    except (TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise ValueError(f"the config's sizes do not make sense ({error})") from None


def _architecture(config: dict[str, Any], ranks: int, weight_dtype: str | None, kv_dtype: str | None) -> Architecture:
    if config["num_attention_heads"] % ranks:
        raise ValueError(f"{config['num_attention_heads']} heads do not divide among {ranks} ranks")
    plain = dtype_bytes(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    quantisation = config.get("quantization_config", {})
    weights = dtype_bytes(weight_dtype) if weight_dtype else _quantised_bytes(quantisation) or plain
    kept = quantisation.get("modules_to_not_convert") or quantisation.get("ignore") or ()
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
        kv_bytes=dtype_bytes(kv_dtype) if kv_dtype else plain,
    )


def _quantised_bytes(quantisation: dict[str, Any]) -> float | None:
    method = str(quantisation.get("quant_algo") or quantisation.get("quant_method") or "").lower()
    if not method or method in DTYPE_BYTES:
        return DTYPE_BYTES.get(method)
    groups = list(quantisation.get("config_groups", {}).values())
    scheme = groups[0]["weights"] if groups else quantisation
    bits, group = scheme.get("num_bits") or scheme.get("bits"), scheme.get("group_size") or -1
    if not bits:
        raise ValueError(f"the quantisation {method!r} is not supported; give --weight-dtype")
    scale_bytes = 1 if scheme.get("type") == "float" else 2
    return float(bits / 8 + (scale_bytes / group if group > 0 else 0))


def _window(config: dict[str, Any], layer: int) -> int | None:
    window: int | None = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if "layer_types" in config:
        return window if config["layer_types"][layer] == "sliding_attention" else None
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
    gates = queries * config.get("attn_output_gate", config["model_type"] == "qwen3_next")
    has_qk_norm = config["model_type"] in _QK_NORM or config.get("use_qk_norm")
    return Mixer(
        "attention",
        products=((hidden, queries + gates + 2 * keys), (queries, hidden)),
        width_in=queries,
        width_out=queries,
        norms=((queries, size), (keys, size)) if has_qk_norm else (),
        rotated=0 if config["model_type"] == "gpt2" else queries + keys,
        cached=2 * keys,
        window=_window(config, layer),
        flops_per_pair=4 * queries,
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
    )


def _feed_forward(config: dict[str, Any], layer: int, ranks: int) -> FeedForward:
    if config["model_type"] == "gpt2":
        return FeedForward(False, config.get("n_inner", 4 * config["hidden_size"]) // ranks)
    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")
    is_dense = layer < config.get("first_k_dense_replace", 0) or layer in config.get("mlp_only_layers", ())
    if not experts or is_dense or (layer + 1) % config.get("decoder_sparse_step", 1):
        return FeedForward(True, config["intermediate_size"] // ranks)
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    shared = config.get("shared_expert_intermediate_size") or width * config.get("n_shared_experts", 0)
    return FeedForward(True, shared // ranks, experts, min(config["num_experts_per_tok"], experts), width // ranks)
