"""What a step costs by the model's config alone, with one kernel for each piece of work."""

from collections import defaultdict
from itertools import chain, repeat

from ledgerprobe.attribution.architecture import Architecture, FeedForward, Mixer, Product
from ledgerprobe.attribution.flops import PER_ELEMENT, experts_touched
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures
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
        pieces["residual"] = [self._elementwise("residual", 2 * hidden, hidden) for _ in range(2)]
        pieces["attn_proj"] = [
            self._product(shape, self._model.attention_weight_bytes, bias)
            for shape, bias in zip(mixer.products, chain(mixer.biases, repeat(0)), strict=False)
        ]
        return {**pieces, **self._mixing(mixer), **self._feed_forward(feed_forward)}

    def outside_layers(self) -> Pieces:
        model, rows = self._model, self._batch.requests
        weights = model.hidden * model.vocabulary
        logits = _times(rows, (model.hidden + model.vocabulary) * model.activation_bytes)
        taken = _times(self._row_bytes, model.hidden)
        return {
            "embedding": [piece(_times(taken, 2 if model.learned_positions else 1), taken)],
            "norm": [self._elementwise("norm", 2 * model.hidden, model.hidden, self._stream_norm_weights)],
            "residual": [self._elementwise("residual", 2 * model.hidden, model.hidden)],
            "lm_head": [piece(weights * model.activation_bytes, logits, flops=_times(rows, 2 * weights))],
        }

    def _elementwise(self, term: str, moved: int, computed: int, weights: int = 0) -> Figures:
        flops = _times(self._batch.tokens, PER_ELEMENT[term] * computed)
        return piece(weights * self._model.activation_bytes, _times(self._row_bytes, moved), flops=flops)

    def _product(self, shape: Product, weight_bytes: float, bias: int = 0) -> Figures:
        weights = shape[0] * shape[1]
        stored = weights * weight_bytes + bias * self._model.activation_bytes
        return piece(stored, _times(self._row_bytes, sum(shape)), flops=_times(self._batch.tokens, 2 * weights))

    def _mixing(self, mixer: Mixer) -> Pieces:
        batch, moved = self._batch, _times(self._row_bytes, mixer.width_in + mixer.width_out)
        weights = mixer.other_weights * self._model.activation_bytes
        if mixer.kind == "linear_attention":
            state, flops = _times(batch.requests, 2 * mixer.state_bytes), _times(batch.tokens, mixer.flops_per_token)
            return {"linear_attention": [piece(weights, moved, state, flops)]}
        context, pairs = windowed(batch, mixer.window)
        per_token = mixer.cached * self._model.kv_bytes
        return {
            "rope": [self._elementwise("rope", 2 * mixer.rotated, mixer.rotated)],
            "kv_write": [piece(0, _times(self._row_bytes, mixer.cached), _times(batch.tokens, per_token))],
            "attention": [piece(weights, moved, _times(context, per_token), _times(pairs, mixer.flops_per_pair))],
        }

    def _feed_forward(self, part: FeedForward) -> Pieces:
        hidden, weight_bytes, ups = self._model.hidden, self._model.mlp_weight_bytes, 2 if part.gated else 1
        pieces: Pieces = {"mlp_proj": [], "activation": []}
        if part.dense:
            shapes = ((hidden, ups * part.dense), (part.dense, hidden))
            pieces["mlp_proj"] = [self._product(shape, weight_bytes, shape[1] * part.biased) for shape in shapes]
        activated = part.dense + part.experts_per_token * part.expert_width
        pieces["activation"] = [self._elementwise("activation", (ups + 1) * activated, activated)]
        if part.experts:
            router, bias = (hidden, part.experts + part.shared_gate), part.experts * part.router_biased
            pieces["routing"] = [self._product(router, self._model.activation_bytes, bias)]
            shapes = ((hidden, ups * part.expert_width), (part.expert_width, hidden))
            pieces["moe"] = [self._experts(part, shape) for shape in shapes]
        return pieces

    def _experts(self, part: FeedForward, shape: Product) -> Figures:
        each, chosen = shape[0] * shape[1], part.experts_per_token
        moved, flops = _times(self._row_bytes, chosen * sum(shape)), _times(self._batch.tokens, 2 * chosen * each)
        tokens = self._batch.padded_tokens or self._batch.tokens
        if tokens is None:
            return piece(None, moved, flops=flops)
        size = each * self._model.mlp_weight_bytes + shape[1] * part.biased * self._model.activation_bytes
        fewest, likely, most = (round(size * count) for count in experts_touched(part.experts, chosen, tokens))
        figures = piece(likely, moved, flops=flops)
        figures.weight_spread = (likely - fewest, most - likely)
        if fewest != most:
            figures.basis["weight_bytes"] = "estimated"
        return figures
