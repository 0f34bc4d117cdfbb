"""The launches that a build should make in one step on one rank: the model's work, split and fused as it is built."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from ledgerprobe.ledger.entries import forget
from ledgerprobe.model.parts import FeedForward
from ledgerprobe.sources.config.walk import Walker, walk
from ledgerprobe.sources.config.work import Work, fused, movement, moving, sparing, with_quantiser
from ledgerprobe.sources.plan.build import Build, Producer
from ledgerprobe.sources.plan.pytorch_backend.eager_operators import with_eager_operators
from ledgerprobe.sources.plan.pytorch_backend.latent_attention import with_latent_attention
from ledgerprobe.store.records.trace import Batch

_LOGIT_BYTES = 4
# The products that take a quantised input from another launch, and what wrote that input.
_PRODUCERS: dict[str, Producer] = {
    "attention/qkv": "norm",
    "attention/projection": "norm",
    "attention/dense": "attention",
    "mlp/fc": "norm",
    "mlp/fused_fc": "norm",
    "mlp/proj": "activation",
}
_DENSE_MLP = ("mlp/fc", "mlp/fused_fc", "mlp/gate", "mlp/activation", "mlp/proj")


def planned_launches(build: Build, rank: int, batch: Batch) -> list[Work]:
    passes = _Passes(build, batch)
    works = passes.keep_stage(list(walk(build.model, batch, shared_expert_first=False)), build.stage_of(rank))
    if build.latent_attention:
        works = with_latent_attention(works, build, batch)
    works = (launch for work in works for launch in (with_quantiser(work) if work.name in _PRODUCERS else [work]))
    launches = passes.fuse([launch for work in works for launch in passes.split(work)])
    if not build.knows_mlp_width:
        _forget_mlp_sizes(launches)
    return list(with_eager_operators(launches, build, batch)) if build.runs_in_pytorch else launches


def _forget_mlp_sizes(launches: list[Work]) -> None:
    for launch, following in pairwise(launches):
        if launch.name.startswith(_DENSE_MLP) or following.name.startswith("mlp/proj"):
            forget(launch.figures, "activation_bytes", "flops")
            if "mlp_proj" in launch.terms:
                forget(launch.figures, "weight_bytes")


class _Passes:
    def __init__(self, build: Build, batch: Batch) -> None:
        assert batch.tokens and batch.requests
        self._build, self._model, self._fusions, self._batch = build, build.model, build.fusions, batch
        self._requests, self._context = batch.requests, (batch.context_tokens or 0) // batch.requests
        self._rows = batch.padded_tokens or batch.tokens
        self._row_bytes = self._rows * build.model.activation_bytes

    def keep_stage(self, works: list[Work], stage: range) -> Iterable[Work]:
        """A pipeline stage passes the stream on to the next, and sampling is no part of an engine."""
        in_layers = [index for index, work in enumerate(works) if work.layer is not None]
        before, after = works[: in_layers[0]], works[in_layers[-1] + 1 : -1]
        if stage.start:
            before = [self._moves("receive", None, "collective", self._model.hidden)]
        elif not self._build.sharded_embedding:
            before = before[:1]
        if stage.stop < len(self._model.layers):
            after = [self._moves("send", None, "collective", self._model.hidden)]
        elif (size := self._model.activation_bytes) != _LOGIT_BYTES:
            logits = self._requests * self._model.vocabulary * self._build.tensor_parallel
            after.append(movement("lm_head/cast", None, "lm_head", logits * (size + _LOGIT_BYTES)))
        return [*before, *(work for work in works if work.layer in stage), *after]

    def split(self, work: Work) -> Iterator[Work]:
        fusions, (mixer, part) = self._fusions, self._model.layers[work.layer or 0]
        if work.name == "attention/qkv" and not fusions.gemm_with_bias:
            yield from (work, self._moves("attention/qkv/bias", work.layer, "attn_proj", 2 * mixer.products[0].outputs))
        elif work.terms == ("attention",) and not self._has_attention_kernel():
            scores = mixer.heads * self._context  # the mask spares none of them
            half = work._replace(figures=work.figures.times(0.5))
            yield moving(half, (mixer.width_in + scores) * self._row_bytes)
            yield self._moves("attention", work.layer, "softmax", 2 * scores)
            yield moving(half, (scores + mixer.width_out) * self._row_bytes)
        elif work.name == "mlp/fused_fc" and not fusions.gate_with_up:
            moved = work.figures.values["activation_bytes"] - part.dense * self._row_bytes
            for name in ("mlp/fc", "mlp/gate"):
                yield moving(work._replace(name=name, figures=work.figures.times(0.5)), moved)
        elif work.name == "mlp/experts/finalize":
            yield from self._experts(work.layer or 0)
        elif not work.name.startswith("mlp/experts/"):
            yield work

    def fuse(self, works: list[Work]) -> list[Work]:
        launches = works[:1]
        for work, following in zip(works[1:], [*(work.name for work in works[2:]), ""], strict=True):
            saved = self._saved_by_fusing(launches[-1], work, following)
            launches.append(work if saved is None else fused(launches.pop(), work, saved))
        return launches

    def _saved_by_fusing(self, last: Work, work: Work, following: str) -> float | None:
        """Bytes, or None where the build leaves the two apart."""
        fusions, (mixer, part), taken = self._fusions, self._model.layers[work.layer or 0], work.input_bytes
        match work.terms[0]:
            case "collective" if work.name.endswith("/all_reduce") and last.terms in (("attn_proj",), ("mlp_proj",)):
                is_fused, saved = fusions.gemm_with_allreduce, 2 * self._model.hidden * self._row_bytes
            case "residual" if last.terms == ("collective",):
                is_fused, saved = fusions.allreduce_with_norm and following != "send", 2 * taken
            case "norm" if "residual" in last.terms:
                is_fused, saved = fusions.add_with_norm or "collective" in last.terms, taken
            case "norm" if last.terms == ("embedding",):
                is_fused, saved = fusions.embedding_with_norm, taken
            case "norm" if last.name.startswith("attention/norm"):
                is_fused, saved = fusions.qk_norms, 0
            case "quant":
                is_fused, saved = _PRODUCERS.get(following) in fusions.quantising.intersection(last.terms), 2 * taken
            case "rope":
                normalises_all = sum(width for width, _ in mixer.norms) == mixer.rotated
                is_fused, saved = fusions.qk_norms and normalises_all, 2 * taken
            case "kv_write" if last.terms == ("rope",):
                is_fused, saved = fusions.rope_with_kv_write, 2 * mixer.rotated_keys * self._row_bytes
            case "attention" if "kv_write" in last.terms:
                is_fused = self._batch.phase == "decode" and fusions.rope_with_decode_attention
                saved = 2 * mixer.width_in * self._row_bytes * ("rope" in last.terms)
            case "activation" if work.name == "mlp/activation":
                is_fused, saved = fusions.gemm_with_activation and part.gated, 2 * taken
            case "activation" if work.name == "mlp/experts/activation":
                is_fused, saved = fusions.experts_with_activation, 2 * taken
            case _:
                return None
        return saved if is_fused else None

    def _has_attention_kernel(self) -> bool:
        if self._batch.phase == "decode":
            return self._fusions.decode_attention or self._fusions.rope_with_decode_attention
        return self._fusions.prefill_attention

    def _moves(self, name: str, layer: int | None, term: str, width: float) -> Work:
        return movement(name, layer, term, width * self._row_bytes)

    def _experts(self, layer: int) -> Iterator[Work]:
        """Rows are sorted by expert first. With data-parallel attention, a rank's experts serve the tokens of all."""
        build, replicas = self._build, self._build.data_parallel
        part = build.experts.layers[layer][1]
        hidden, rows = part.expert_products[0].inputs, replicas * part.experts_per_token
        batch = self._batch._replace(tokens=(self._batch.tokens or 0) * replicas, padded_tokens=self._rows * replicas)
        up, activation, down = Walker(build.experts, batch, layer).experts(part)
        # Expert parallelism gives a rank the same share of the work on average, in fewer and wider rows.
        own_rows = rows / build.expert_parallel
        up, down = (
            self._on_own_experts(sparing(w, hidden * (rows - own_rows) * self._row_bytes), part) for w in (up, down)
        )
        taken = float(hidden)  # of a token, in elements of the model's dtype
        if build.expert_input_bytes:
            taken *= build.expert_input_bytes / self._model.activation_bytes
            up = sparing(up, (hidden - taken) * own_rows * self._row_bytes)
            yield self._moves("mlp/experts/quantize", layer, "quant", hidden + taken)
        if replicas > 1:
            yield self._moves("mlp/all_gather", layer, "collective", (1 + replicas) * taken)
        if not self._fusions.experts_gather_rows:
            yield self._moves("mlp/experts/expand", layer, "moe", taken * (replicas + own_rows))
        yield from (up, activation, down)
        yield self._moves("mlp/experts/finalize", layer, "moe", hidden * (replicas + own_rows))
        if replicas > 1:
            yield self._moves("mlp/reduce_scatter", layer, "collective", (1 + replicas) * hidden)

    def _on_own_experts(self, work: Work, part: FeedForward) -> Work:
        """A rank that holds only some experts may get none of the step's tokens, or most of them."""
        groups, figures = self._build.expert_parallel, work.figures
        if groups > 1:
            likely = figures.values["weight_bytes"]
            choices = min(part.experts, self._rows * self._build.data_parallel * part.experts_per_token)
            each, own = (likely + figures.weight_spread[1]) / choices * groups, part.experts // groups
            fewest, most = max(part.experts_per_token - (part.experts - own), 0), min(own, choices)
            figures.weight_spread = (likely - round(fewest * each), round(most * each) - likely)
            figures.basis["weight_bytes"] = "estimated"
        return work
