"""The launches that a build should make in one step on one rank, in order."""

from typing import NamedTuple

from ledgerprobe.attribution.models.parts import FeedForward, Mixer, Product
from ledgerprobe.attribution.predicted.pieces import Pieces, Reference, piece
from ledgerprobe.attribution.tensorrt.build import Build, Producer
from ledgerprobe.ledger.figures import Figures, in_term_order
from ledgerprobe.ledger.trace import Batch

_LOGIT_BYTES = 4


class Planned(NamedTuple):
    name: str  # the engine's module, or modules joined by " + "
    layer: int | None
    terms: tuple[str, ...]
    figures: Figures


def planned_launches(build: Build, rank: int, batch: Batch) -> list[Planned]:
    return _Step(build, batch).forward(build.stage_of(rank))


def _sum(*parts: Figures) -> Figures:
    whole = Figures()
    for part in parts:
        whole.add(part)
    return whole


def _with_activations(figures: Figures, activation_bytes: float) -> Figures:
    changed = _sum(figures)
    changed.values["activation_bytes"] = round(activation_bytes)
    return changed


class _Step:
    def __init__(self, build: Build, batch: Batch) -> None:
        assert batch.tokens and batch.requests and batch.context_tokens
        self._build, self._fusions, self._batch = build, build.fusions, batch
        self._reference = Reference(build.model, batch)
        self._hidden, self._requests = build.model.hidden, batch.requests
        self._context = batch.context_tokens // batch.requests
        self._rows = batch.padded_tokens or batch.tokens
        self._row_bytes = self._rows * build.model.activation_bytes
        self._launches: list[Planned] = []
        self._layer: int | None = None

    def forward(self, stage: range) -> list[Planned]:
        outside = self._reference.outside_layers()
        if stage.start:
            self._add("receive", "collective", self._moves(self._hidden))
        else:
            self._add("vocab_embedding", "embedding", outside["embedding"][0])
            if self._build.sharded_embedding and self._build.tensor_parallel > 1:
                self._add("vocab_embedding/all_reduce", "collective", self._moves(2 * self._hidden))
        for layer in stage:
            self._decoder_layer(layer, opens_stage=layer == stage.start)
        if stage.stop == len(self._build.model.layers):
            self._close_branch("mlp", outside["residual"][0], ("ln_f", None, outside["norm"][0]))
            self._head(outside["lm_head"][0])
        else:
            self._close_branch("mlp", outside["residual"][0], None)
            self._layer = None
            self._add("send", "collective", self._moves(self._hidden))
        return self._launches

    def _moves(self, width: float) -> Figures:
        """Work that touches `width` elements of each token, and is no part of the model's FLOPs."""
        return piece(0, self._row_bytes * width)

    def _add(self, name: str, term: str, figures: Figures) -> None:
        self._launches.append(Planned(name, self._layer, (term,), figures))

    def _fuse(self, name: str, term: str, figures: Figures, saved_width: float = 0) -> None:
        """Into the last launch, which spares `saved_width` elements of each token their trip through memory."""
        last = self._launches.pop()
        whole = _sum(last.figures, figures, self._moves(-saved_width))
        self._launches.append(Planned(f"{last.name} + {name}", self._layer, in_term_order((*last.terms, term)), whole))

    def _decoder_layer(self, layer: int, opens_stage: bool) -> None:
        mixer, feed_forward = self._build.model.layers[layer]
        pieces = self._reference.layer(layer)
        first_norm, *others = pieces["norm"]
        inner_norms, later_norms = others[: len(mixer.norms)], others[len(mixer.norms) :]
        closing_norms = later_norms[1:]
        if not opens_stage:
            self._close_branch("mlp", pieces["residual"][0], ("input_layernorm", layer, first_norm))
        elif self._fusions.embedding_with_norm and self._launches[-1].terms == ("embedding",):
            self._layer = layer
            self._fuse("input_layernorm", "norm", first_norm, self._hidden)
        else:
            self._layer = layer
            self._add("input_layernorm", "norm", first_norm)

        if mixer.products:
            self._mix(mixer, pieces, inner_norms)
        for norm in closing_norms[:1]:
            self._all_reduce("attention")
            self._add("post_layernorm", "norm", norm)
        for norm in later_norms[:1]:  # a layer of one branch has none
            name = "pre_feedforward_layernorm" if closing_norms else "post_layernorm"
            self._close_branch("attention", pieces["residual"][1], (name, layer, norm))

        if feed_forward.experts:
            self._route_to_experts(layer, feed_forward, pieces)
        if feed_forward.dense:
            self._dense_mlp(feed_forward, pieces)
        for norm in closing_norms[1:]:
            self._all_reduce("mlp")
            self._add("post_feedforward_layernorm", "norm", norm)

    def _all_reduce(self, branch: str) -> None:
        if self._build.tensor_parallel == 1:
            return
        if self._fusions.gemm_with_allreduce and self._launches[-1].terms in (("attn_proj",), ("mlp_proj",)):
            self._fuse(f"{branch}/all_reduce", "collective", self._moves(0))
        else:
            self._add(f"{branch}/all_reduce", "collective", self._moves(2 * self._hidden))

    def _close_branch(self, branch: str, residual: Figures, then: tuple[str, int | None, Figures] | None) -> None:
        """Sums the shards, adds the branch to the stream, and applies the norm that follows, if this rank has it."""
        if "norm" not in self._launches[-1].terms:  # a branch that ends in a norm was summed before it
            self._all_reduce(branch)
        add = _with_activations(residual, 3 * self._hidden * self._row_bytes)
        in_all_reduce = bool(then) and self._fusions.allreduce_with_norm and self._launches[-1].terms == ("collective",)
        if in_all_reduce:
            self._fuse("residual", "residual", add, 2 * self._hidden)
        else:
            self._add("residual", "residual", add)
        if then:
            name, self._layer, norm = then
            if in_all_reduce or self._fusions.add_with_norm:
                self._fuse(name, "norm", norm, self._hidden)
            else:
                self._add(name, "norm", norm)

    def _quantise(self, product: Product, producer: Producer) -> Figures:
        """Returns the change in what the product reads."""
        width, size = product.inputs, product.precision.input_bytes
        if size is None:
            return self._moves(0)
        narrowed = width * size / self._build.model.activation_bytes
        figures = self._moves(width + narrowed)
        if producer in self._fusions.quantising and producer in self._launches[-1].terms:
            self._fuse("quantize", "quant", figures, 2 * width)
        else:
            self._add("quantize", "quant", figures)
        return self._moves(narrowed - width)

    def _mix(self, mixer: Mixer, pieces: Pieces, inner_norms: list[Figures]) -> None:
        first, *middle, last = pieces["attn_proj"]
        self._add("attention/qkv", "attn_proj", _sum(first, self._quantise(mixer.products[0], "norm")))
        if not self._fusions.gemm_with_bias:
            self._add("attention/qkv/bias", "attn_proj", self._moves(2 * mixer.products[0].outputs))
        for product in middle:
            self._add("attention/projection", "attn_proj", product)
        for index, norm in enumerate(inner_norms):
            (self._fuse if index and self._fusions.qk_norms else self._add)("attention/norm", "norm", norm)
        if mixer.kind == "attention":
            self._attend(mixer, pieces)
        else:
            self._add("attention", mixer.kind, pieces[mixer.kind][0])
        narrowing = self._quantise(mixer.products[-1], "attention")
        self._add("attention/dense", "attn_proj", _sum(last, narrowing))

    def _attend(self, mixer: Mixer, pieces: Pieces) -> None:
        fusions, decoding = self._fusions, self._batch.phase == "decode"
        (write,), (attention,) = pieces["kv_write"], pieces["attention"]
        rope_is_open = False
        if mixer.rotated and fusions.qk_norms and mixer.norms and sum(n[0] for n in mixer.norms) == mixer.rotated:
            self._fuse("attention/rope", "rope", pieces["rope"][0], 2 * mixer.rotated)
        elif mixer.rotated:
            self._add("attention/rope", "rope", pieces["rope"][0])
            rope_is_open = fusions.rope_with_kv_write
        if rope_is_open:
            self._fuse("attention/kv_write", "kv_write", write, 2 * mixer.rotated_keys)
        else:
            self._add("attention/kv_write", "kv_write", write)

        if decoding and fusions.rope_with_decode_attention:
            self._fuse("attention", "attention", attention, 2 * mixer.width_in * rope_is_open)
        elif fusions.decode_attention if decoding else fusions.prefill_attention:
            self._add("attention", "attention", attention)
        else:
            scores = mixer.heads * self._context  # the mask spares none of them
            half = attention.times(0.5)
            self._add("attention", "attention", _with_activations(half, (mixer.width_in + scores) * self._row_bytes))
            self._add("attention", "softmax", self._moves(2 * scores))
            self._add("attention", "attention", _with_activations(half, (scores + mixer.width_out) * self._row_bytes))

    def _dense_mlp(self, part: FeedForward, pieces: Pieces) -> None:
        up, down = pieces["mlp_proj"][:2]
        activation = pieces["activation"][0].times(part.dense / part.activated)
        narrowing = self._quantise(part.dense_products[0], "norm")
        start = len(self._launches)
        if part.gated and not self._fusions.gate_with_up:
            half = _with_activations(up.times(0.5), (self._hidden + part.dense) * self._row_bytes)
            self._add("mlp/fc", "mlp_proj", _sum(half, narrowing))
            self._add("mlp/gate", "mlp_proj", _sum(half, narrowing))
        else:
            self._add("mlp/fused_fc" if part.gated else "mlp/fc", "mlp_proj", _sum(up, narrowing))
        if part.gated and self._fusions.gemm_with_activation:
            self._fuse("mlp/activation", "activation", activation, 4 * part.dense)
        else:
            self._add("mlp/activation", "activation", activation)
        self._add("mlp/proj", "mlp_proj", _sum(down, self._quantise(part.dense_products[1], "activation")))
        if not self._build.knows_mlp_width:
            for launch in self._launches[start:]:
                for column in ("activation_bytes", "flops", *["weight_bytes"] * ("mlp_proj" in launch.terms)):
                    del launch.figures.values[column]
                    launch.figures.basis.pop(column, None)

    def _route_to_experts(self, layer: int, part: FeedForward, pieces: Pieces) -> None:
        build, hidden, replicas = self._build, part.expert_products[0].inputs, self._build.data_parallel
        latent = pieces["mlp_proj"][len(part.dense_products) :]
        self._add("mlp/router", "routing", pieces["routing"][0])
        self._add("mlp/top_k", "routing", self._moves(part.experts + 2 * part.experts_per_token))
        for product in latent[:1]:
            self._add("mlp/latent_in", "mlp_proj", product)
        if replicas > 1:  # each rank's experts serve the tokens of all
            batch = self._batch._replace(
                tokens=(self._batch.tokens or 0) * replicas, padded_tokens=self._rows * replicas
            )
            part, pieces = build.experts.layers[layer][1], Reference(build.experts, batch).layer(layer)
            self._add("mlp/all_gather", "collective", self._moves((1 + replicas) * hidden))
        activation = pieces["activation"][0].times(1 - part.dense / part.activated)
        # Expert parallelism gives a rank the same share of the work on average, in fewer and wider rows.
        rows = replicas * part.experts_per_token
        spared = self._moves(hidden * (rows / build.expert_parallel - rows))
        up, down = (self._on_own_experts(_sum(product, spared), part) for product in pieces["moe"])
        shuffle = self._moves(hidden * (replicas + rows / build.expert_parallel))
        self._add("mlp/experts/expand", "moe", shuffle)
        self._add("mlp/experts/fc", "moe", up)
        self._add("mlp/experts/activation", "activation", activation)
        self._add("mlp/experts/proj", "moe", down)
        self._add("mlp/experts/finalize", "moe", _sum(shuffle))
        if replicas > 1:
            self._add("mlp/reduce_scatter", "collective", self._moves((1 + replicas) * hidden))
        for product in latent[1:]:
            self._add("mlp/latent_out", "mlp_proj", product)

    def _on_own_experts(self, figures: Figures, part: FeedForward) -> Figures:
        """A rank that holds only some experts may get none of the step's tokens, or most of them."""
        groups = self._build.expert_parallel
        if groups > 1:
            likely = figures.values["weight_bytes"]
            choices = min(part.experts, self._rows * self._build.data_parallel * part.experts_per_token)
            each, own = (likely + figures.weight_spread[1]) / choices * groups, part.experts // groups
            fewest, most = max(part.experts_per_token - (part.experts - own), 0), min(own, choices)
            figures.weight_spread = (likely - round(fewest * each), round(most * each) - likely)
            figures.basis["weight_bytes"] = "estimated"
        return figures

    def _head(self, product: Figures) -> None:
        model, ranks = self._build.model, self._build.tensor_parallel
        logits = self._requests * model.vocabulary * ranks
        self._add("lm_head", "lm_head", product)
        if ranks > 1:
            self._add("lm_head/all_gather", "collective", piece(0, logits * (1 + 1 / ranks) * model.activation_bytes))
        if model.activation_bytes != _LOGIT_BYTES:
            self._add("lm_head/cast", "lm_head", piece(0, logits * (model.activation_bytes + _LOGIT_BYTES)))
