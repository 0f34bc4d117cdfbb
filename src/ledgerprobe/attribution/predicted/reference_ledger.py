"""The reference ledger: one step's launches by the config alone. docs/reference.md has the formulas."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from ledgerprobe.attribution.costs.flops import PER_ELEMENT
from ledgerprobe.attribution.ledger import Memory
from ledgerprobe.attribution.models.architecture import Architecture
from ledgerprobe.attribution.models.parts import FeedForward, Mixer, Precision, Product
from ledgerprobe.attribution.predicted.pieces import Pieces, Reference, attended, equal_requests, piece
from ledgerprobe.ledger.figures import Entry, Figures, in_term_order, total
from ledgerprobe.ledger.program import Segment
from ledgerprobe.ledger.step import Phase, measure_context
from ledgerprobe.ledger.trace import Batch

FusionLevel = Literal["none", "typical", "ideal"]
FUSION_LEVELS: tuple[FusionLevel, ...] = ("none", "typical", "ideal")
_FLOAT32 = 4
_CHOICE_BYTES = 8  # an expert's number and its weight
_SEGMENTS: dict[str, Segment] = {"lm_head": "head", "sampler": "sampler"}


class _Work(NamedTuple):
    """A piece of the mathematics, as one kernel."""

    layer: int | None
    terms: tuple[str, ...]
    figures: Figures
    operators: Sequence[tuple[str, float]] = ()  # unfused: each one's term and activation bytes
    joins: Literal["last", "next"] | None = None  # the neighbour that it can be folded into
    passed_bytes: float = 0  # the tensor between the two, which is then neither written nor read


def reference_ledger(model: Architecture, phase: Phase, batch: int, context: int, fusion: FusionLevel) -> list[Entry]:
    works = list(_Step(model, phase, batch, context).works())
    launches = {"none": _unfused, "typical": _adds_fused, "ideal": _folded}[fusion](works)
    entries: list[Entry] = []
    for layer, terms, figures, *_ in launches:
        figures.values |= {"kernels": 1, "graph_kernels": 0, "host_launches": 1, "copies": 0}
        figures.basis["kernels"] = "config"
        position = entries[-1].position + 1 if entries and entries[-1].layer == layer else 0
        segment = _SEGMENTS.get(terms[0], "forward")
        entries.append(Entry(0, phase, segment, layer, in_term_order(terms), "+".join(terms), position, figures))
    return entries


def memory_of(model: Architecture, context: int) -> Memory:
    return Memory(stored_weight_bytes(model), cache_bytes_per_request(model, context))


def stored_weight_bytes(model: Architecture) -> int:
    """What a step can read at the most, every expert included, and the tables of which it takes rows."""
    every_expert = max(part.experts for _, part in model.layers) + 1
    read = total(e for e in reference_ledger(model, "decode", every_expert, 1, "none") if e.terms != ("embedding",))
    rows = model.learned_positions + (0 if model.tied else model.vocabulary)
    return read.values["weight_bytes"] + read.weight_spread[1] + round(rows * model.hidden * model.activation_bytes)


def parameter_count(model: Architecture) -> int:
    """The bytes of the same model at one byte a weight."""

    def plain(*products: Product) -> tuple[Product, ...]:
        return tuple(product._replace(precision=Precision(1)) for product in products)

    layers = tuple(
        (
            mixer._replace(products=plain(*mixer.products)),
            part._replace(
                dense_products=plain(*part.dense_products),
                expert_products=plain(*part.expert_products),
                latent_products=plain(*part.latent_products),
                router=part.router and plain(part.router)[0],
            ),
        )
        for mixer, part in model.layers
    )
    return stored_weight_bytes(replace(model, activation_bytes=1, head=plain(model.head)[0], layers=layers))


def cache_bytes_per_request(model: Architecture, context: int) -> int:
    return sum(
        mixer.state_bytes
        + round(min(context, mixer.window or context) * mixer.cached * model.kv_bytes)
        + (context * mixer.indexer.cached_bytes if mixer.indexer else 0)
        for mixer, _ in model.layers
    )


def _with_activations(figures: Figures, change: float) -> Figures:
    changed = figures.times(1)
    changed.values["activation_bytes"] += round(change)
    return changed


def _joined(host: _Work, other: _Work, saved_bytes: float) -> _Work:
    figures = _with_activations(host.figures, -saved_bytes)
    figures.add(other.figures)
    return host._replace(terms=(*host.terms, *other.terms), figures=figures)


def _unfused(works: list[_Work]) -> Iterator[_Work]:
    """The last operator reads the weights and the cache, and takes the FLOPs."""
    for work in works:
        for term, moved in work.operators[:-1]:
            yield _Work(work.layer, (term,), piece(activations=moved))
        if not work.operators:
            yield work
            continue
        term, moved = work.operators[-1]
        change = moved - work.figures.values["activation_bytes"]
        yield _Work(work.layer, (term,), _with_activations(work.figures, change))


def _adds_fused(works: list[_Work]) -> Iterator[_Work]:
    """The sum is still written, for the next add, but the norm does not read it back."""
    for before, work in zip([None, *works], works, strict=False):
        if before and before.terms == ("residual",):
            yield _joined(work, before, before.passed_bytes)
        elif work.terms != ("residual",):
            yield work


def _folded(works: list[_Work]) -> Iterator[_Work]:
    hosts: list[_Work] = []
    waiting: list[_Work] = []
    for work in works:
        if work.joins == "next":
            waiting.append(work)
        elif work.joins == "last":
            hosts[-1] = _joined(hosts[-1], work, 2 * work.passed_bytes)
        else:
            for earlier in waiting:
                work = _joined(work, earlier, 2 * earlier.passed_bytes)
            hosts.append(work)
            waiting.clear()
    return iter(hosts)


class _Step:
    """Puts the pieces in launch order, and adds the work that lies between them."""

    def __init__(self, model: Architecture, phase: Phase, batch: int, context: int) -> None:
        self._model = model
        self._batch = equal_requests(phase, batch, context)
        self._requests, self._context = batch, context
        self._added = 1 if phase == "decode" else context
        self._tokens = self._added * batch
        self._row_bytes = self._tokens * model.activation_bytes
        self._stream_bytes = self._row_bytes * model.hidden
        self._layer: int | None = None

    def works(self) -> Iterator[_Work]:
        model = self._model
        outside = Reference(model, self._batch).outside_layers()
        yield self._work("embedding", outside["embedding"][0])
        yield from self._all_reduce()
        for self._layer, (mixer, feed_forward) in enumerate(model.layers):
            pieces = Reference(model, self._batch_for(mixer)).layer(self._layer)
            first, *others = pieces["norm"]
            inner, later = others[: len(mixer.norms)], others[len(mixer.norms) :]
            mixing = list(self._mixer(mixer, pieces, inner)) if mixer.products else []
            branches = filter(None, (mixing, list(self._feed_forward(feed_forward, pieces))))
            for index, (opening, branch) in enumerate(zip([first, *later[:1]], branches, strict=True)):
                yield from [self._add()] * (self._layer + index > 0)
                yield from (self._stream_norm(opening, "next"), *branch, *self._all_reduce())
                yield from (self._stream_norm(norm, "last") for norm in later[1 + index : 2 + index])
        self._layer = None
        yield from (self._add(), self._stream_norm(outside["norm"][0], "next"))
        yield from self._product("lm_head", outside["lm_head"][0], model.head, self._requests)
        logits = self._requests * model.vocabulary * model.activation_bytes
        if model.ranks > 1:
            yield self._work("collective", piece(activations=logits * (1 + model.ranks)))
        yield self._work("sampler", piece(activations=logits * model.ranks))

    def _batch_for(self, mixer: Mixer) -> Batch:
        """Requests are alike here, so a window's pairs are known exactly."""
        pairs = measure_context(mixer.window or 0, [self._added], [self._context - self._added]).pairs
        return self._batch._replace(context_pairs=pairs * self._requests)

    def _work(self, term: str, figures: Figures) -> _Work:
        return _Work(self._layer, (term,), figures)

    def _epilogue(self, term: str, figures: Figures, width: int, operators: Sequence[float] = ()) -> _Work:
        """Work on `width` elements of each token, which the kernel before could do before it writes them."""
        unfused = [(term, moved) for moved in operators]
        return _Work(self._layer, (term,), figures, unfused, "last", self._row_bytes * width)

    def _add(self) -> _Work:
        flops = self._tokens * self._model.hidden * PER_ELEMENT["residual"]
        return self._epilogue("residual", piece(activations=3 * self._stream_bytes, flops=flops), self._model.hidden)

    def _stream_norm(self, figures: Figures, joins: Literal["last", "next"]) -> _Work:
        return self._norm(figures, self._model.hidden, 1)._replace(joins=joins)

    def _norm(self, figures: Figures, width: int, rows: int) -> _Work:
        """RMSNorm works in float32: square, mean, add epsilon, root, scale, and then the weight."""
        size, wide = self._model.activation_bytes, self._tokens * width * _FLOAT32
        means, narrow = self._tokens * rows * _FLOAT32, self._row_bytes * width
        cast = [narrow + wide] * (size != _FLOAT32)
        operators = [*cast, 2 * wide, wide + means, 2 * means, 2 * means, 2 * wide + means, *cast, 2 * narrow]
        return self._epilogue("norm", figures, width, () if self._model.layer_norm else operators)

    def _all_reduce(self) -> Iterator[_Work]:
        if self._model.ranks > 1:
            yield self._work("collective", piece(activations=2 * self._stream_bytes))

    def _product(self, term: str, figures: Figures, product: Product, rows: int) -> Iterator[_Work]:
        if size := product.precision.input_bytes:
            plain, packed = (rows * product.inputs * each for each in (self._model.activation_bytes, size))
            yield _Work(self._layer, ("quant",), piece(activations=plain + packed), (), "next", packed)
            figures = _with_activations(figures, packed - plain)
        yield self._work(term, figures)

    def _mixer(self, mixer: Mixer, pieces: Pieces, inner: list[Figures]) -> Iterator[_Work]:
        *inputs, output = (
            list(self._product("attn_proj", figures, product, self._tokens))
            for figures, product in zip(pieces["attn_proj"], mixer.products, strict=True)
        )
        norms = [self._norm(f, width, -(-width // size)) for f, (width, size) in zip(inner, mixer.norms, strict=True)]
        yield from (work for product in inputs for work in product)
        if mixer.kind == "linear_attention":
            yield from (self._work("linear_attention", pieces["linear_attention"][0]), *norms, *output)
            return
        yield from norms
        if mixer.rotated:
            # For Q and then for K: times cosine, negate a half, join the halves, times sine, add.
            widths = (mixer.rotated - mixer.rotated_keys, mixer.rotated_keys)
            moved = [self._row_bytes * width * passes for width in widths for passes in (2, 1, 2, 2, 3)]
            yield self._epilogue("rope", pieces["rope"][0], mixer.rotated, moved)
        yield self._epilogue("kv_write", pieces["kv_write"][0], mixer.cached)
        scores = (attended(self._batch_for(mixer), mixer)[1] or 0) * mixer.heads * self._model.activation_bytes
        operators = [
            ("attention", self._row_bytes * mixer.width_in + scores),
            ("softmax", 2 * scores),
            ("attention", scores + self._row_bytes * mixer.width_out),
        ]
        yield from (_Work(self._layer, ("attention",), pieces["attention"][0], operators), *output)

    def _feed_forward(self, part: FeedForward, pieces: Pieces) -> Iterator[_Work]:
        chosen = part.experts_per_token
        if part.dense:
            yield from self._mlp("mlp_proj", pieces, part.dense_products, 1)
        if not part.experts:
            return
        yield self._work("routing", pieces["routing"][0])
        choosing = self._row_bytes * part.experts + self._tokens * chosen * _CHOICE_BYTES
        yield self._epilogue("routing", piece(activations=choosing), part.experts)
        latent = [
            list(self._product("mlp_proj", figures, product, self._tokens))
            for figures, product in zip(
                pieces["mlp_proj"][len(part.dense_products) :], part.latent_products, strict=True
            )
        ]
        into, out_of = latent or ([], [])
        yield from (*into, *self._mlp("moe", pieces, part.expert_products, chosen))
        width, summed = part.expert_products[-1].outputs, chosen + bool(part.dense)
        yield self._epilogue("moe", piece(activations=self._row_bytes * width * (summed + 1)), chosen * width)
        yield from out_of

    def _mlp(self, term: str, pieces: Pieces, products: Sequence[Product], chosen: int) -> Iterator[_Work]:
        """Each token is quantised once, whichever experts it goes to."""
        up, down = products
        width, ups = chosen * down.inputs, up.outputs // down.inputs
        yield from self._product(term, pieces[term][0], up, self._tokens)
        moved, flops = self._row_bytes * width, self._tokens * width * PER_ELEMENT["activation"]
        operators = (2 * moved, 3 * moved) if ups > 1 else ()
        yield self._epilogue("activation", piece(0, (ups + 1) * moved, 0, flops), ups * width, operators)
        yield from self._product(term, pieces[term][1], down, self._tokens * chosen)
