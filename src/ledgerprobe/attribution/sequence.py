"""Finds layers and terms from the order of a step's kernels, where there are no addresses to go by."""

import re
from collections.abc import Sequence
from itertools import pairwise

from ledgerprobe.attribution import rules
from ledgerprobe.attribution.kernel_rules import IDIOMS, KernelRules
from ledgerprobe.attribution.layer_names import NVTX_PREFIX
from ledgerprobe.attribution.placement import Place
from ledgerprobe.ledger.figures import in_term_order
from ledgerprobe.ledger.program import Segment
from ledgerprobe.ledger.trace import Activity

Terms = frozenset[str]

_MIXING = frozenset({"attention", "kv_write", "linear_attention"})
_FEED_FORWARD = frozenset({"activation", "routing", "moe"})
_PRODUCTS = frozenset({"gemm", "moe"})
# More kernels than this between two landmarks are no layer or sampler, but something else, such as loading.
_LONGEST_PART = 250
_NOTHING: Terms = frozenset()
_SEGMENTS: dict[tuple[str, ...], Segment] = {
    ("input_prep",): "input_prep",
    ("lm_head",): "head",
    ("sampler",): "sampler",
}


def segment_of(terms: tuple[str, ...]) -> Segment:
    return _SEGMENTS.get(terms, "forward")


def place_by_name(activities: Sequence[Activity], kernel_rules: KernelRules) -> list[Place]:
    """For activities in no order."""
    return KernelSequence(activities, kernel_rules, ordered=False).places()


def place_in_order(activities: Sequence[Activity], kernel_rules: KernelRules, whole: bool) -> list[Place]:
    """Layers are numbered only in a whole step, and only in its first forward: any other is a drafter's."""
    sequence = KernelSequence(activities, kernel_rules)
    for number, (start, end) in enumerate(pairwise([*sequence.forward_starts(), len(sequence.terms)])):
        sequence.label_forward(start, end, numbered=whole and number == 0)
    return sequence.places()


class KernelSequence:
    """Works on the kernels alone, by their position among kernels; copies then join their neighbours."""

    def __init__(self, activities: Sequence[Activity], kernel_rules: KernelRules, ordered: bool = True) -> None:
        self._activities = activities
        self._ordered = ordered
        self.indices = [index for index, activity in enumerate(activities) if activity.kind == "kernel"]
        self._kernels = [activities[index] for index in self.indices]
        families = [kernel_rules.family(kernel.name) for kernel in self._kernels]
        self._shapes = [family.shape for family in families]
        self.terms = [_with_operators(f.terms, kernel) for f, kernel in zip(families, self._kernels, strict=True)]
        self._layers: list[int | None] = [None] * len(self._kernels)
        if ordered:
            self._mark_idioms()
        # Plain attention is two products around a softmax.
        self._anchors = _MIXING if any(terms & _MIXING for terms in self.terms) else frozenset({"softmax"})

    @property
    def has_layers(self) -> bool:
        return bool(self._mixers(0, len(self.terms)))

    def forward_starts(self) -> list[int]:
        """A new forward begins where the kernels between two layers include a sampler's or an embedding."""
        starts = [0]
        for (_, gap_start), (gap_end, _) in pairwise(self._mixers(0, len(self.terms))):
            sampled = self._last({"sampler"}, gap_start, gap_end)
            if sampled is not None:
                starts.append(self._first({"input_prep", "embedding"}, sampled, gap_end) or sampled + 1)
                continue
            # A layer may gather too: its position bias, or the embedding again in place of a stored residual.
            final_norm = self._first({"norm"}, self._last(_FEED_FORWARD, gap_start, gap_end) or gap_start, gap_end)
            embedding = final_norm and self._first({"embedding"}, final_norm + 1, gap_end)
            if embedding and self._first({"norm"}, embedding, gap_end):
                starts.append(embedding)
        return starts

    def label_forward(self, start: int, end: int, numbered: bool) -> None:
        mixers = self._mixers(start, end)
        if not mixers:
            return
        first = self._first_layer_start(start, mixers[0][0])
        gap_ends = [*(begin for begin, _ in mixers[1:]), end]
        bounds = [first, *(self._layer_end(after, gap) for (_, after), gap in zip(mixers, gap_ends, strict=True))]
        for layer, (mixer, (begin, stop)) in enumerate(zip(mixers, pairwise(bounds), strict=True)):
            if stop - begin <= _LONGEST_PART:
                self._label_layer(begin, *mixer, stop, opens_forward=layer == 0)
                self._layers[begin:stop] = [layer if numbered else None] * (stop - begin)
        if first - start <= _LONGEST_PART:
            self._label_lead(start, first)
        if end - bounds[-1] <= _LONGEST_PART:
            self._label_tail(bounds[-1], end)

    def places(self) -> list[Place]:
        for at, terms in enumerate(self.terms):
            self.terms[at] = terms or frozenset({"copy" if self._shapes[at] == "c" else "other"})
        places = {i: Place(self._layers[at], in_term_order(self.terms[at])) for at, i in enumerate(self.indices)}
        result: list[Place] = []
        neighbour = places[self.indices[0]] if places and self._ordered else Place(None, ("other",))
        for index, activity in enumerate(self._activities):
            if index in places:
                neighbour = places[index] if self._ordered else neighbour
                result.append(places[index])
            elif activity.kind == "call":
                result.append(Place(None, ("other",)))
            else:
                # A memset comes before the kernel that needs it.
                beside = places.get(index + 1, neighbour) if self._ordered and activity.kind == "memset" else neighbour
                result.append(Place(beside.layer, _terms_of_copy(activity, beside.terms)))
        return result

    def _mark_idioms(self) -> None:
        letters = "".join(
            "G" if "gemm" in terms else "Q" if terms == {"quant"} else "." if terms or not shape else shape
            for terms, shape in zip(self.terms, self._shapes, strict=True)
        )
        for idiom in IDIOMS:
            for match in re.finditer(idiom.letters, letters):
                self.terms[match.start() : match.end()] = [idiom.terms] * len(match[0])

    def _mixers(self, start: int, end: int) -> list[tuple[int, int]]:
        """Each layer's run of attention or recurrent kernels. Latent attention has one product inside its run."""
        runs: list[tuple[int, int]] = []
        products = 0
        for at in range(start, end):
            if self.terms[at] & self._anchors:
                if runs and products < 2:
                    runs[-1] = (runs[-1][0], at + 1)
                elif products or self._anchors is _MIXING:
                    runs.append((at, at + 1))
                products = 0
            elif self.terms[at] & _PRODUCTS and self._shapes[at] != "g":
                products += 1
        return runs

    def _first(self, wanted: set[str] | Terms, start: int, end: int) -> int | None:
        return next((at for at in range(start, end) if self.terms[at] & wanted), None)

    def _last(self, wanted: set[str] | Terms, start: int, end: int) -> int | None:
        return next((at for at in reversed(range(start, end)) if self.terms[at] & wanted), None)

    def _first_layer_start(self, start: int, mixer: int) -> int:
        product = self._last({"gemm"}, start, mixer)
        start = self._last({"input_prep", "sampler"} | _FEED_FORWARD, start, product or start) or start
        opening = self._first({"norm"}, start, mixer if product is None else product)
        if opening is None:
            opening = self._first({"quant", "gemm"}, start, mixer)
        return mixer if opening is None else opening

    def _layer_end(self, start: int, end: int) -> int:
        """Where the norm before the next projection begins, be that the next layer's or the head's."""
        end = self._first({"sampler"}, start, end) or end
        marker = self._last(_FEED_FORWARD, start, end)
        if marker is None:
            norm = self._last({"norm"}, start, self._last({"gemm"}, start, end) or start)
            return end if norm is None else self._start_of_norm(norm, start)
        # The last product of the feed-forward part follows its activation or its router.
        done = marker if "moe" in self.terms[marker] else self._first(_PRODUCTS, marker, end) or marker
        norm = self._first({"norm"}, done, end)
        if norm is None:
            return self._first({"quant", "gemm"}, done + 1, end) or end
        # Some models close a layer with one norm and open the next with another.
        last_norm = self._last({"norm"}, norm, self._first({"gemm"}, norm, end) or norm + 1) or norm
        return self._start_of_norm(last_norm, norm)

    def _start_of_norm(self, at: int, limit: int) -> int:
        while at > limit and self._shapes[at] in set("pmrsaxc") and self.terms[at - 1] == self.terms[at]:
            at -= 1
        return at

    def _fill(self, start: int, end: int, term: str, of: str) -> None:
        """Give a term to the products (`of="gemm"`), or to the general-purpose kernels that are not copies."""
        for at in range(start, end):
            if of == "gemm" and "gemm" in self.terms[at]:
                self.terms[at] = self.terms[at] - {"gemm"} | {term}
            elif of == "general" and not self.terms[at] and self._shapes[at] not in ("", "c"):
                self.terms[at] = frozenset({term})

    def _label_layer(self, start: int, mixer_start: int, mixer_end: int, end: int, opens_forward: bool) -> None:
        recurrent = self._first({"linear_attention"}, mixer_start, mixer_end) is not None
        mixing = "linear_attention" if recurrent else "attention"
        if self._anchors is not _MIXING:
            mixer_start = self._last({"gemm"}, start, mixer_start) or mixer_start
            mixer_end = (self._first({"gemm"}, mixer_end, end) or mixer_end - 1) + 1
        output = self._first({"gemm"}, mixer_end, end) or mixer_end - 1
        middle = self._first({"norm", "residual"} | _FEED_FORWARD, output + 1, end) or end
        projection = self._first({"gemm"}, start, mixer_start)
        projected = start if projection is None else projection

        for begin, stop in ((start, projected), (output + 1, end)):
            self._mark_residuals(begin, stop, opens_forward and begin == start)
        rotates = not recurrent and self._first({"rope"}, start, mixer_end) is None
        self._fill(projected, mixer_start, "rope" if rotates else mixing, "general")
        self._fill(mixer_start, mixer_end, mixing, "gemm")
        self._fill(mixer_start, output, mixing, "general")
        self._fill(start, middle, "attn_proj", "gemm")
        self._fill(start, middle, "attn_proj", "general")

        routing = self._first({"routing", "moe"}, middle, end)
        if routing is None:
            self._fill(middle, self._last({"gemm"}, middle, end) or middle, "activation", "general")
        else:
            has_expert_kernels = self._first({"moe"}, middle, end) is not None
            router = self._last({"gemm"}, middle, routing)
            if router is not None:
                self._fill(router - (self._shapes[router] == "g"), routing, "routing", "gemm")
            self._fill(routing, end, "mlp_proj" if has_expert_kernels else "moe", "gemm")
            self._fill(middle, end, "moe", "general")
            for at in range(middle, end):
                self.terms[at] = frozenset({"routing"}) if self.terms[at] == {"softmax"} else self.terms[at]
        self._fill(middle, end, "mlp_proj", "gemm")
        self._fill(middle, end, "mlp_proj", "general")

    def _mark_residuals(self, start: int, end: int, opens_forward: bool = False) -> None:
        """The stream is added to after each branch: by a kernel of its own, or else inside Inductor's norm."""
        added = opens_forward
        for at in range(max(start - 1, 0), end):
            last_add = self._shapes[at] == "a" and (at + 1 == len(self.terms) or self._shapes[at + 1] not in ("x", "e"))
            if last_add and not self.terms[at] and at >= start:
                self.terms[at] = frozenset({"residual"})
            if self._shapes[at] == "I" and not added and at >= start:
                self.terms[at] |= {"residual"}
            if self.terms[at] & {"residual", "norm"}:
                added = "norm" not in self.terms[at] or added

    def _label_lead(self, start: int, first_layer: int) -> None:
        embedding = self._first({"embedding"}, start, first_layer)
        if embedding is None:
            in_graph = (at for at in range(start, first_layer) if self._kernels[at].in_graph)
            embedding = next(in_graph, first_layer)
        for at in range(start, first_layer):
            if at < embedding and "collective" not in self.terms[at]:
                self.terms[at] = frozenset({"input_prep"})
            elif not self.terms[at] and self._shapes[at]:
                self.terms[at] = frozenset({"embedding"})

    def _label_tail(self, start: int, end: int) -> None:
        head = self._first({"gemm"}, start, end)
        self._mark_residuals(start, end if head is None else head)
        if head is None:
            return
        sampler = head + 1
        while sampler < end and (self.terms[sampler] == {"collective"} or self._shapes[sampler] == "g"):
            sampler += 1
        for at in range(start, end):
            kept = self.terms[at] & ({"collective"} if at >= sampler else {"collective", "norm", "residual", "quant"})
            self.terms[at] = kept or frozenset({"sampler" if at >= sampler else "lm_head"})


def _operators(activity: Activity) -> list[str]:
    """TensorRT's layers are named by module path, which the rules for operators would misread."""
    return [name for name in activity.operators if not name.startswith(NVTX_PREFIX)]


def _operator_terms(activity: Activity) -> Terms:
    return next(filter(None, map(rules.operator_terms, reversed(_operators(activity)))), _NOTHING)


def _with_operators(terms: Terms, kernel: Activity) -> Terms:
    """A kernel's name is the more exact; its operator speaks for one that could serve anything."""
    if terms - {"gemm", "softmax"} or kernel.name.startswith("triton_"):
        return terms
    if not terms:
        return _operator_terms(kernel)
    enclosing = _NOTHING.union(*map(rules.operator_terms, _operators(kernel)))
    return enclosing & _MIXING or terms


def _terms_of_copy(activity: Activity, beside: tuple[str, ...]) -> tuple[str, ...]:
    if "collective" in _operator_terms(activity):
        return ("collective",)
    return beside if beside in (("input_prep",), ("sampler",)) else ("copy",)
