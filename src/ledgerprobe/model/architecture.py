"""A model's shape on one rank, from its Hugging Face config."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ledgerprobe.model.dtypes import dtype_bytes, if_unquantised
from ledgerprobe.model.layers import EXPERT_COUNTS, LayerReader, layer_count
from ledgerprobe.model.parts import FeedForward, Mixer, Product
from ledgerprobe.model.quantisation import Quantisation
from ledgerprobe.model.settings import ConfigJson, ModelSettings

_OF_EXPERTS = re.compile(r"expert|^moe_|_moe$")
_ENCODER = re.compile(r"(vision|visual|audio|sound)\w*_config")


@dataclass(frozen=True)
class Architecture:
    hidden: int
    head: Product  # this rank's part of the vocabulary
    layers: tuple[tuple[Mixer, FeedForward], ...]
    stream_norms: int  # in each layer
    activation_bytes: float
    kv_bytes: float
    ranks: int = 1
    tied: bool = False  # the head is the embedding table
    learned_positions: int = 0
    layer_norm: bool = False  # with a bias, in place of RMSNorm
    longest_context: int | None = None
    has_encoders: bool = False  # which are left out
    warnings: tuple[str, ...] = ()
    expert_ranks: int = 1  # among which the experts are dealt out
    attention_groups: int = 1  # that each bring a batch of their own to those experts
    weight_block: int = 1  # inputs of a quantised product that share a scale

    @property
    def vocabulary(self) -> int:
        return self.head.outputs

    def cached_bytes(self, mixer: Mixer) -> float:
        """For each token, less an indexer's."""
        if self.kv_bytes == 1 and mixer.fp8_cached_bytes:
            return mixer.fp8_cached_bytes
        return mixer.cached * self.kv_bytes

    @property
    def experts(self) -> int:
        """In each layer that has any, on all ranks together."""
        return max(part.experts for _, part in self.layers)

    @property
    def mlp_weight_bytes(self) -> float:
        """The size that most of the MLPs' and the experts' weights have."""
        sizes: Counter[float] = Counter()
        for _, part in self.layers:
            for copies, products in ((1, part.dense_products), (part.experts, part.expert_products)):
                for product in products:
                    sizes[product.precision.weight_bytes] += copies * product.weights
        return max(sizes, key=sizes.__getitem__, default=self.activation_bytes)


def read_architecture(
    config: ConfigJson,
    ranks: int = 1,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    dtype: str | None = None,
    traits: ConfigJson | None = None,
    state_dtype: str | None = None,
) -> Architecture:
    """Raises ValueError, with the cause, for a config that is incomplete or that we do not understand.

    The dtypes replace the config's own, and `traits` those of its `Family`.
    """
    try:
        settings = ModelSettings(config)
        settings.family = settings.family._replace(**traits or {})
        if state_dtype:
            settings.values |= dict.fromkeys(("mamba_ssm_cache_dtype", "mamba_ssm_dtype"), state_dtype)
        dtype = dtype or if_unquantised(weight_dtype) or settings.get("dtype") or "bfloat16"
        return _architecture(settings, ranks, weight_dtype, kv_dtype, dtype)
    except KeyError as error:
        raise ValueError(f"the config lacks {error}") from None
    except (TypeError, AttributeError, ZeroDivisionError, RecursionError) as error:
        raise ValueError(f"the config's settings do not make sense ({error})") from None


def _architecture(
    settings: ModelSettings, ranks: int, weight_dtype: str | None, kv_dtype: str | None, dtype: str
) -> Architecture:
    if (plain := dtype_bytes(dtype)) < 2:
        raise ValueError(f"the dtype {dtype!r} is one for quantised weights, and a model computes in 16 or 32 bits")
    family, hidden, tied = settings.family, settings.size("hidden_size"), settings.flag("tie_word_embeddings")
    warnings = list(_check_experts(settings))
    if family.recurrence == "gated_delta" and not settings.get("head_dim"):
        warnings.append("the config has no head_dim, so the heads share hidden_size; transformers would take 256")
    quantisation = Quantisation(settings, plain, weight_dtype)
    layers = tuple(LayerReader(settings, quantisation, index, ranks).parts() for index in range(layer_count(settings)))
    quantisation.check_used()
    if not kv_dtype and (unread := quantisation.unread_kv_dtype):
        warnings.append(
            f"only hf_quant_config.json quantises the KV cache, and these figures go by config.json; "
            f"give --kv-dtype {unread} if yours is quantised"
        )
    vocabulary = -(-settings.size("vocab_size") // ranks)
    return Architecture(
        hidden=hidden,
        head=Product(hidden, vocabulary, quantisation.plain if tied else quantisation.of_head()),
        layers=layers,
        stream_norms=family.stream_norms,
        activation_bytes=plain,
        kv_bytes=dtype_bytes(kv_dtype) if kv_dtype else quantisation.kv_bytes,
        ranks=ranks,
        tied=tied,
        learned_positions=settings.size("max_position_embeddings") if family.positions == "learned" else 0,
        layer_norm=family.layer_norm,
        longest_context=int(settings.get("max_position_embeddings") or 0) or None,
        has_encoders=any(_ENCODER.fullmatch(name) and value for name, value in settings.given.items()),
        warnings=tuple(warnings),
        weight_block=1 if weight_dtype else quantisation.block,
    )


def _check_experts(settings: ModelSettings) -> Iterator[str]:
    """A model whose experts are counted under a name that we do not know must not pass for a dense one."""
    if settings.given.keys() & EXPERT_COUNTS or settings.family.stream_norms == 1:
        return
    counts = f"{', '.join(EXPERT_COUNTS[:-1])} or {EXPERT_COUNTS[-1]}"
    for name, value in settings.given.items():
        if _OF_EXPERTS.search(name) and value and (value != 1 or value is True):
            raise ValueError(f"the config has {name} but does not count its experts in {counts}")
    if settings.family.has_experts:
        yield f"the config has no {counts}, so every layer is counted as dense"
