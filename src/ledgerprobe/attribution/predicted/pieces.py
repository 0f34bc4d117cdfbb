"""What a step costs by the model's config alone, with one kernel for each piece of work."""

from collections import defaultdict

from ledgerprobe.attribution.costs.flops import PER_ELEMENT, experts_touched
from ledgerprobe.attribution.models.architecture import Architecture
from ledgerprobe.attribution.models.parts import FeedForward, Mixer, Product
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures
from ledgerprobe.ledger.step import Phase, measure_context
from ledgerprobe.ledger.trace import Batch

Pieces = dict[str, list[Figures]]  # by term, in launch order
_Amount = float | None


def _times(*factors: _Amount) -> _Amount:
    product = 1.0
    for factor in factors:
        if factor is None:
            return None
        product *= factor
    return product


def piece(weights: _Amount = 0, activations: _Amount = 0, kv: _Amount = 0, flops: _Amount = 0) -> Figures:
    amounts = zip((*BYTE_COLUMNS, "flops"), (weights, activations, kv, flops), strict=True)
    values = {column: round(amount) for column, amount in amounts if amount is not None}
    return Figures(values, {column: "config" for column in BYTE_COLUMNS if column in values})


def windowed(batch: Batch, window: int | None) -> tuple[int | None, int | None]:
    """Cached tokens read and query-key pairs. Only their sums are known, so a window is applied to the mean."""
    tokens, pairs = batch.context_tokens, batch.context_pairs
    if window is None or tokens is None:
        return tokens, pairs
    if batch.tokens is None or batch.requests is None:
        return None, None
    return min(tokens, batch.tokens + batch.requests * (window - 1)), pairs and min(pairs, batch.tokens * window)


def attended(batch: Batch, mixer: Mixer) -> tuple[int | None, int | None]:
    """The same for a layer, whose indexer gives each query as many keys as a window of that size would."""
    if mixer.indexer is None:
        return windowed(batch, mixer.window)
    tokens, pairs = windowed(batch, mixer.indexer.selected)
    if pairs and batch.tokens and batch.requests and batch.context_tokens:
        added, context = batch.tokens // batch.requests, batch.context_tokens // batch.requests
        pairs = batch.requests * measure_context(mixer.indexer.selected, [added], [context - added]).pairs
    return tokens, pairs


class Reference:
    def __init__(self, model: Architecture, batch: Batch) -> None:
        self._model = model
        self._batch = batch
        self._row_bytes = _times(batch.padded_tokens or batch.tokens, model.activation_bytes)
        self._stream_norm_weights = model.hidden * (2 if model.layer_norm else 1)

    def layer(self, index: int) -> Pieces:
        mixer, feed_forward = self._model.layers[index]
        hidden, pieces = self._model.hidden, defaultdict(list)
        stream_norm = (hidden, self._stream_norm_weights)
        for width, weights in (stream_norm, *mixer.norms, *[stream_norm] * (self._model.stream_norms - 1)):
            pieces["norm"].append(self._elementwise("norm", 2 * width, width, weights))
        # Fused with a norm, an add brings two more tensors: the stream in, and the stream out.
        branches = min(self._model.stream_norms, 2)
        pieces["residual"] = [self._elementwise("residual", 2 * hidden, hidden) for _ in range(branches)]
        pieces["attn_proj"] = [self._product(product) for product in mixer.products]
        return {**pieces, **self._mixing(mixer), **self._feed_forward(feed_forward)}

    def outside_layers(self) -> Pieces:
        model, rows = self._model, self._batch.requests
        weights = model.head.weights
        logits = _times(rows, (model.hidden + model.vocabulary) * model.activation_bytes)
        taken = _times(self._row_bytes, model.hidden)
        return {
            "embedding": [piece(_times(taken, 2 if model.learned_positions else 1), taken)],
            "norm": [self._elementwise("norm", 2 * model.hidden, model.hidden, self._stream_norm_weights)],
            "residual": [self._elementwise("residual", 2 * model.hidden, model.hidden)],
            "lm_head": [piece(self._stored(model.head), logits, flops=_times(rows, 2 * weights))],
        }

    def _elementwise(self, term: str, moved: int, computed: int, weights: int = 0) -> Figures:
        flops = _times(self._batch.tokens, PER_ELEMENT[term] * computed)
        return piece(weights * self._model.activation_bytes, _times(self._row_bytes, moved), flops=flops)

    def _stored(self, product: Product) -> float:
        return product.weights * product.precision.weight_bytes + product.bias * self._model.activation_bytes

    def _product(self, product: Product) -> Figures:
        moved = _times(self._row_bytes, product.inputs + product.outputs)
        return piece(self._stored(product), moved, flops=_times(self._batch.tokens, 2 * product.weights))

    def _mixing(self, mixer: Mixer) -> Pieces:
        if mixer.kind == "none":
            return {}
        batch, moved = self._batch, _times(self._row_bytes, mixer.width_in + mixer.width_out)
        weights = mixer.other_weights * self._model.activation_bytes
        if mixer.kind == "linear_attention":
            state, flops = _times(batch.requests, 2 * mixer.state_bytes), _times(batch.tokens, mixer.flops_per_token)
            return {"linear_attention": [piece(weights, moved, state, flops)]}
        context, pairs = attended(batch, mixer)
        per_token = mixer.cached * self._model.kv_bytes
        write = piece(0, _times(self._row_bytes, mixer.cached), _times(batch.tokens, per_token))
        read = piece(weights, moved, _times(context, per_token), _times(pairs, mixer.flops_per_pair))
        if indexer := mixer.indexer:
            write.add(piece(kv=_times(batch.tokens, indexer.cached_bytes)))
            scanned = None if context is None else _times(batch.context_tokens, indexer.cached_bytes)
            read.add(piece(kv=scanned, flops=_times(pairs and batch.context_pairs, indexer.flops_per_pair)))
        rope = self._elementwise("rope", 2 * mixer.rotated, round(mixer.rotated * mixer.rotary_share))
        return {"rope": [rope], "kv_write": [write], "attention": [read]}

    def _feed_forward(self, part: FeedForward) -> Pieces:
        if not part.activated:
            return {}
        pieces = {
            "mlp_proj": [self._product(product) for product in (*part.dense_products, *part.latent_products)],
            "activation": [self._elementwise("activation", (2 + part.gated) * part.activated, part.activated)],
        }
        if part.router:
            pieces["routing"] = [self._product(part.router)]
            pieces["moe"] = [self._experts(part, product) for product in part.expert_products]
        return pieces

    def _experts(self, part: FeedForward, product: Product) -> Figures:
        chosen, size = part.experts_per_token, self._stored(product)
        moved = _times(self._row_bytes, chosen * (product.inputs + product.outputs))
        flops = _times(self._batch.tokens, 2 * chosen * product.weights)
        tokens = self._batch.padded_tokens or self._batch.tokens
        if tokens is None:
            return piece(None, moved, flops=flops)
        fewest, likely, most = (round(size * count) for count in experts_touched(part.experts, chosen, tokens))
        figures = piece(likely, moved, flops=flops)
        figures.weight_spread = (likely - fewest, most - likely)
        if fewest != most:
            figures.basis["weight_bytes"] = "estimated"
        return figures


def equal_requests(phase: Phase, batch: int, context: int) -> Batch:
    """A step of `batch` requests that each end `context` tokens long."""
    added = 1 if phase == "decode" else context
    _, tokens, pairs = measure_context(0, [added], [context - added])
    return Batch(phase, added * batch, added * batch, batch, tokens * batch, pairs * batch)
