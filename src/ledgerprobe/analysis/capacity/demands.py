"""From a ledger's entry to what its launch asks of a GPU, with the facts about the engine that an entry lacks."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ledgerprobe.hardware.launch_time import Demand, LaunchKind
from ledgerprobe.ledger.cost import experts_touched
from ledgerprobe.ledger.entries import own_terms
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.ledger import PACKED, Ledger
from ledgerprobe.model.architecture import Architecture
from ledgerprobe.model.parallelism import Parallelism
from ledgerprobe.model.parts import Product
from ledgerprobe.sources.config.walk import ALL_TO_ALL

TO_NEXT_STAGE = "pipeline/send"


class EngineTraits(NamedTuple):
    bits: Mapping[str, int] = {}  # of each term's arithmetic, where that is not 16
    parallelism: Parallelism = Parallelism()
    experts: int = 0
    experts_per_token: int = 0
    prefill_attention: float = 1  # the FLOPs that an engine spends on it, over those that a ledger counts

    def bits_of(self, entry: Entry) -> int:
        return next((self.bits[term] for term in entry.terms if term in self.bits), 16)


def demand_of(entry: Entry, traits: EngineTraits, tokens: float | None = None) -> Demand:
    """`tokens` are those of one step on this rank, which tell how unevenly the experts fall on the ranks."""
    values, terms = entry.figures.values, entry.terms
    weights, flops = float(values.get("weight_bytes", 0)), float(values.get("flops", 0))
    moved = values.get("activation_bytes", 0) + values.get("kv_bytes", 0)
    kernels = values.get("kernels", 0) + values.get("copies", 0)
    kind: LaunchKind = "plain"
    if "collective" in terms and values.get("kernels"):
        return Demand("collective", kernels, weights, moved, 0, 16, *_exchange(entry.name, moved, traits.parallelism))
    if "attention" in terms:
        kind, flops = "attention", flops * (traits.prefill_attention if entry.phase == "prefill" else 1)
    elif "moe" in terms and weights:
        kind, weights = "experts", weights * _busiest_rank(traits, tokens)
    elif own_terms(terms) in (("moe",), ("quant",), ("kv_write",)):
        kind = "shuffle"
    # A config counts one launch where an engine needs two: attention splits the context and then joins the parts,
    # and tokens are sorted to their experts before they are summed.
    if entry.figures.basis.get("kernels") == "config" and (
        kind == "attention" or (kind, *own_terms(terms)) == ("shuffle", "moe")
    ):
        kernels *= 2
    return Demand(kind, kernels, weights, moved, flops, traits.bits_of(entry))


def _exchange(name: str, moved: float, parallelism: Parallelism) -> tuple[float, int]:
    """The bytes sent, and the ranks. `moved` counts a message twice, as read and as written."""
    if name == TO_NEXT_STAGE:
        return moved / 2, parallelism.ranks
    if name.endswith(ALL_TO_ALL):
        return moved / 2 * (1 - 1 / parallelism.stage_ranks), parallelism.stage_ranks
    ranks = parallelism.tp if parallelism.tp > 1 else parallelism.stage_ranks
    return moved * (1 - 1 / ranks), ranks


def _busiest_rank(traits: EngineTraits, tokens: float | None) -> float:
    """The step waits for the rank on which most experts were chosen. This is its count over the mean."""
    ranks = traits.parallelism.ep
    if ranks == 1 or not (tokens and traits.experts):
        return 1
    rows = math.ceil(tokens * traits.parallelism.groups)
    touched = experts_touched(traits.experts, traits.experts_per_token, rows)[1]
    mean, chance = touched / ranks, touched / traits.experts
    busiest = mean + math.sqrt(2 * mean * (1 - chance) * (1 - 1 / ranks) * math.log(ranks))
    return min(max(busiest, 1), traits.experts / ranks, touched) / mean


def traits_of_model(model: Architecture, parallelism: Parallelism) -> EngineTraits:
    """A term's arithmetic is that of most of its weights."""
    weights: dict[str, Counter[int]] = defaultdict(Counter)
    weights["lm_head"][_bits(model.head)] = 1
    for (mixer, part), count in Counter(model.layers).items():
        terms = {"attn_proj": mixer.products, "mlp_proj": part.dense_products, "moe": part.expert_products}
        for term, products in terms.items():
            for product in products:
                weights[term][_bits(product)] += count * product.weights
    latent = (mixer for mixer, _ in model.layers if mixer.prefill_flops_per_pair and not mixer.indexer)
    return EngineTraits(
        {term: bits for term, sizes in weights.items() if (bits := sizes.most_common(1)[0][0]) != 16},
        parallelism,
        model.experts,
        max(part.experts_per_token for _, part in model.layers),
        next(((mixer.prefill_flops_per_pair or 0) / mixer.flops_per_pair for mixer in latent), 1),
    )


def _bits(product: Product) -> int:
    """Quantised weights alone do not make the arithmetic narrow: the input must be quantised too."""
    size = max(product.precision.weight_bytes, product.precision.input_bytes or 2)
    return 4 if size < 1 else 8 if size < 2 else 16


def traits_of_ledger(ledger: Ledger, entries: Sequence[Entry]) -> EngineTraits:
    """`entries` are any of its steps."""
    parallelism = _parallelism_of(ledger)
    if ledger.model:
        return traits_of_model(ledger.model, parallelism)
    bits = {"8-bit": 8, PACKED: 4}.get(ledger.traits.formats.mlp_weights or "")
    narrow: dict[str, int] = {}
    if bits and any("quant" in entry.terms for entry in entries):
        narrow = dict.fromkeys(("mlp_proj", "moe"), bits)
        # A checkpoint may leave attention in 16 bits. At the same FLOPs, its weights then take twice the bytes.
        attention, mlp = (_bytes_per_flop(entries, term) for term in ("attn_proj", "mlp_proj"))
        narrow |= {"attn_proj": bits} if not mlp or attention < 1.5 * mlp else {}
    layer = ledger.traits.experts
    return EngineTraits(narrow, parallelism, layer.experts if layer else 0, layer.per_token if layer else 0)


def _bytes_per_flop(entries: Sequence[Entry], term: str) -> float:
    own = [entry.figures.values for entry in entries if term in entry.terms]
    flops = sum(values.get("flops", 0) for values in own)
    return flops and sum(values.get("weight_bytes", 0) for values in own) / flops


def number_in(settings: Mapping[str, str], name: str) -> int | None:
    return int(settings[name]) if settings.get(name, "").isdecimal() else None


def _parallelism_of(ledger: Ledger) -> Parallelism:
    """By the engine's settings, and failing those by the ranks that it has."""
    settings, model, layer = ledger.settings, ledger.model, ledger.traits.experts
    tp, pp, dp = (number_in(settings, f"{kind}_parallel_size") or 1 for kind in ("tensor", "pipeline", "data"))
    width = max(tp, model.ranks if model else 1, ledger.worker.world_size // (pp * dp))
    ep = layer.experts // max(layer.held_experts, 1) if layer else number_in(settings, "moe_expert_parallel_size")
    if settings.get("enable_attention_dp") == "True":
        return Parallelism(1, ep or 1, pp, width)
    # Data-parallel copies of a dense model are independent. Those of a model with experts share the experts.
    return Parallelism(width, ep or 1, pp, dp if layer else 1)
