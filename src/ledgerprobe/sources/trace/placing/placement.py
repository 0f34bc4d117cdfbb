"""Finds layers and terms from the order of a step's kernels, where there are no addresses to go by."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from ledgerprobe.engines import input_prep_ranges
from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.figures import in_term_order
from ledgerprobe.ledger.rules.kernels import KernelRules
from ledgerprobe.ledger.rules.table import Terms
from ledgerprobe.sources.trace.placing import layer_roles
from ledgerprobe.sources.trace.placing.forward_passes import Forward, find_forwards
from ledgerprobe.sources.trace.placing.kernel_sequence import MIXING, KernelSequence, operator_terms
from ledgerprobe.sources.trace.placing.layer_bounds import Block, find_blocks, first_overlapped
from ledgerprobe.store.records.trace import Activity

# More kernels than this between two landmarks are no layer or sampler, but something else, such as loading.
_LONGEST_PART = 250


@dataclass
class StepLayout:
    """Indices are those of the step's activities."""

    places: list[Place] = field(default_factory=list)
    products: set[int] = field(default_factory=set)
    encoder: set[int] = field(default_factory=set)
    draft: set[int] = field(default_factory=set)
    run_twice: set[int] = field(default_factory=set)  # the activities of layers that two half-batches run in turn
    misfits: dict[int | None, str] = field(default_factory=dict)  # by layer; None is the head


def place_by_name(activities: Sequence[Activity], kernel_rules: KernelRules) -> StepLayout:
    """For activities in no order."""
    return _Placer(activities, kernel_rules, ordered=False).finish()


def place_in_order(activities: Sequence[Activity], kernel_rules: KernelRules, whole: bool) -> StepLayout:
    """Layers are numbered only in a whole step, and only in its deepest forward: any other is a drafter's."""
    placer = _Placer(activities, kernel_rules, ordered=True)
    forwards = find_forwards(placer.sequence)
    target = max(forwards, key=lambda forward: len(forward.mixers), default=None)
    drafters = [forward for forward in forwards if whole and forward is not target]
    starts = [_start_of_drafting(placer.sequence, forward) for forward in drafters]
    for forward in forwards:
        if forward not in drafters:
            placer.label(forward, numbered=whole)
    for start, forward in zip(starts, drafters, strict=True):
        placer.label_drafter(start, forward)
    return placer.finish()


def _start_of_drafting(sequence: KernelSequence, forward: Forward) -> int:
    """A drafter prepares its own inputs, from where the sampler before it ends."""
    sampled = sequence.last({"sampler"}, sequence.last(MIXING, 0, forward.start) or 0, forward.start)
    return forward.start if sampled is None else sampled + 1


class _Placer:
    def __init__(self, activities: Sequence[Activity], kernel_rules: KernelRules, ordered: bool) -> None:
        self._activities, self._ordered = activities, ordered
        self.sequence = KernelSequence(activities, kernel_rules, ordered)
        self.layout = StepLayout(products={self.sequence.indices[at] for at in self.sequence.all_products()})
        self._layers: list[int | None] = [None] * len(self.sequence)

    def label_drafter(self, start: int, forward: Forward) -> None:
        """As in a live run, what lies before its embedding and after its head only prepares and chooses the drafts."""
        sequence, blocks = self.sequence, self._label_blocks_of(forward)
        embedding = sequence.first({"embedding"}, start, blocks[0].mixer.start)
        layer_roles.label_tail(sequence, blocks[-1].end, forward.end)
        head = sequence.first({"lm_head"}, blocks[-1].end, forward.end) or forward.end
        head = next((at for at in range(head, forward.end) if sequence.indices[at] in self.layout.products), head)
        opening = embedding or blocks[0].start
        # It first joins the model's hidden states to its tokens' embeddings, with a product that is no layer's.
        joining = sequence.products(opening, blocks[0].mixer.start, {"attn_proj"})
        for at in joining[:1] if len(joining) in (2, 5) else ():
            sequence.terms[at] = frozenset({"gemm"})
        down = max((at for at in range(opening, head) if sequence.indices[at] in self.layout.products), default=head)
        if down < head and not sequence.has({"norm", "residual"}, down, head):  # Nothing else can have added it.
            sequence.terms[down] |= {"residual"}
        picking = [at for at in range(down + 1, head) if sequence.terms[at] in ({"mlp_proj"}, {"lm_head"})]
        for at in (*range(start, opening), *picking, *range(head + 1, forward.end)):
            sequence.terms[at] &= {"collective", "gemm"}
        self._set_apart(start, forward.end, "draft", self.layout.draft)

    def _label_encoder(self, forward: Forward) -> None:
        sequence, end = self.sequence, forward.decoder_start
        start = sequence.first({"gemm", "norm"}, forward.start, end) or forward.start
        sequence.terms[forward.start : start] = [frozenset({"input_prep"})] * (start - forward.start)
        self._label_blocks_of(Forward(start, start, end, forward.encoder_mixers, []))
        self._set_apart(start, end, "encoder", self.layout.encoder)

    def _label_blocks_of(self, other_model: Forward) -> list[Block]:
        """A block that does not fit keeps the terms of its kernels' names, and is no layer to warn of."""
        blocks = find_blocks(self.sequence, other_model)
        for number, block in enumerate(blocks):
            if not layer_roles.misfit(self.sequence, block, is_hybrid=False, is_overlapped=False):
                layer_roles.label_block(self.sequence, block, opens_forward=number == 0)
        return blocks

    def _set_apart(self, start: int, end: int, term: str, indices: set[int]) -> None:
        """The copies around an encoder's and a drafter's kernels are theirs."""
        sequence = self.sequence
        if start < end:
            for at in range(start, end):
                sequence.terms[at] = sequence.terms[at] - {"input_prep", "sampler"} | {term}
            first = sequence.indices[start - 1] + 1 if start else 0
            indices.update(range(first, sequence.indices[end] if end < len(sequence) else len(self._activities)))

    def label(self, forward: Forward, numbered: bool) -> None:
        sequence, blocks = self.sequence, find_blocks(self.sequence, forward)
        overlapped = first_overlapped(sequence, blocks)
        # A hybrid model may leave out the MLP between two mixers.
        is_hybrid = sequence.has({"linear_attention"}, forward.decoder_start, forward.end)
        for number, block in enumerate(blocks):
            if block.end - block.start <= _LONGEST_PART:
                layer = min(number, (number + overlapped) // 2)
                self._label_block(block, layer, layer_roles.misfit(sequence, block, is_hybrid, number >= overlapped))
        if numbered:
            self._number(blocks, overlapped)
            for at in layer_roles.shared_angles(sequence, blocks):
                self._layers[at] = None
        if forward.encoder_mixers:
            self._label_encoder(forward)
        if blocks[0].start - forward.decoder_start <= _LONGEST_PART:
            layer_roles.label_lead(sequence, forward.decoder_start, blocks[0].start)
        # What seems to be the head may be the rest of a last layer that was not understood.
        is_tail = forward.end - blocks[-1].end <= _LONGEST_PART and (blocks[-1].mlps or is_hybrid)
        if is_tail and (cause := layer_roles.label_tail(sequence, blocks[-1].end, forward.end)):
            self.layout.misfits[None] = cause

    def _label_block(self, block: Block, layer: int, misfit: str | None) -> None:
        if misfit:
            self.layout.misfits[layer] = misfit
            return
        if not self.sequence.has({"attention", "linear_attention", "softmax"}, *block.mixer):
            self.layout.misfits[layer] = layer_roles.NO_ATTENTION
        layer_roles.label_block(self.sequence, block, opens_forward=layer == 0)

    def _number(self, blocks: list[Block], overlapped: int) -> None:
        """Under overlap, an MLP need not follow its own attention, but both come in the order of their layers."""
        attentions = [range(block.start, block.middle) for block in blocks[overlapped:]]
        mlps = [mlp for block in blocks[overlapped:] for mlp in block.mlps]
        parts = list(enumerate(range(block.start, block.end) for block in blocks[:overlapped]))
        parts += [(overlapped + turn // 2, part) for kind in (attentions, mlps) for turn, part in enumerate(kind)]
        for layer, part in parts:
            if len(part) <= _LONGEST_PART:
                self._layers[part.start : part.stop] = [layer] * len(part)
            if layer >= overlapped:
                self.layout.run_twice.update(self.sequence.indices[part.start : part.stop])

    def finish(self) -> StepLayout:
        """Copies join their neighbours."""
        sequence, result = self.sequence, self.layout.places
        places = {
            index: Place(layer, _in_order(terms, shape))
            for index, layer, terms, shape in zip(
                sequence.indices, self._layers, sequence.terms, sequence.shapes, strict=True
            )
        }
        # Where FlashAttention 2 need not transpose its output, it copies it.
        split_kv = {index for index, shape in zip(sequence.indices, sequence.shapes, strict=True) if shape == "F"}
        neighbour = places[sequence.indices[0]] if places and self._ordered else Place(None, ("other",))
        for index, activity in enumerate(self._activities):
            if index in places:
                neighbour = places[index] if self._ordered else neighbour
            if _prepares_inputs(activity):
                result.append(Place(None, ("input_prep",)))
            elif index in places:
                result.append(places[index])
            elif activity.kind == "call":
                result.append(Place(None, ("other",)))
            elif index in self.layout.draft:
                result.append(Place(None, ("draft", *_terms_of_other_models_copy(activity))))
            elif index in self.layout.encoder:
                result.append(Place(None, ("encoder", *_terms_of_other_models_copy(activity))))
            elif activity.kind == "memcpy" and activity.in_graph and index - 1 in split_kv:
                result.append(neighbour)
            else:
                # A memset comes before the kernel that needs it.
                beside = places.get(index + 1, neighbour) if self._ordered and activity.kind == "memset" else neighbour
                result.append(Place(beside.layer, _terms_of_copy(activity, beside.terms)))
        return self.layout


@cache
def _in_order(terms: Terms, shape: str) -> tuple[str, ...]:
    return in_term_order(terms or {"copy" if shape == "c" else "other"})


def _prepares_inputs(activity: Activity) -> bool:
    """An engine's scheduler launches between two steps, where order alone would make it the sampler's work."""
    return not input_prep_ranges().isdisjoint(activity.operators) and "collective" not in operator_terms(activity)


def _terms_of_other_models_copy(activity: Activity) -> tuple[str, ...]:
    return in_term_order(operator_terms(activity) & {"collective", *MIXING})


def _terms_of_copy(activity: Activity, beside: tuple[str, ...]) -> tuple[str, ...]:
    served = operator_terms(activity)
    if "collective" in served:
        return ("collective",)
    if beside in (("input_prep",), ("sampler",)):
        return beside
    return in_term_order(served & MIXING or {"copy"})
