"""Gives products and general-purpose kernels their terms by their place, where the layer is as a layer must be."""

import re

from ledgerprobe.ledger.rules.kernels import function_name
from ledgerprobe.sources.trace.placing.kernel_sequence import (
    ASTRAY,
    FEED_FORWARD,
    MODEL_RANGE,
    PRODUCTS,
    KernelSequence,
)
from ledgerprobe.sources.trace.placing.layer_bounds import Block

NO_ATTENTION = "no attention kernel is known"
NO_HEAD = "no product is known for the head"
# Inductor lists the operators in a kernel's name, and a rotation is a sum of two products.
_COMBO = re.compile(r"triton_poi_fused_\d+$")  # It lists none in a kernel that holds independent pieces of work.
_CANNOT_ROTATE = re.compile(r"triton_poi_fused_(?!\d+$)(?!(.*_)?(add|sub|rotary|rope))")


def misfit(sequence: KernelSequence, block: Block, is_hybrid: bool, is_overlapped: bool) -> str | None:
    """What is amiss with the products, whose places then say nothing."""
    if not sequence.products(block.start, block.mixer.start):
        return "no product is known before attention"
    if not sequence.products(block.mixer.end, block.middle):
        return "no product is known after attention"
    if is_overlapped:  # its MLP may run later, or in parts
        return None
    working = [mlp for mlp in block.mlps if _has_work(sequence, mlp)]
    if len(working) > 1:
        return "one attention is followed by several MLPs"
    if not working:
        return None if is_hybrid else "there is no MLP"
    return _misfit_of_mlp(sequence, working[0].start, working[0].stop)


def _has_work(sequence: KernelSequence, mlp: range) -> bool:
    return sequence.has(FEED_FORWARD | {"gemm"}, mlp.start, mlp.stop) or any(map(sequence.is_unknown, mlp))


def _misfit_of_mlp(sequence: KernelSequence, start: int, end: int) -> str | None:
    def kinds(products: list[int]) -> int:
        """A library may run one product as several launches of one function."""
        return len({function_name(sequence.kernels[at].name) for at in products})

    if (routing := sequence.first({"routing", "moe"}, start, end)) is not None:
        is_plain = len(sequence.products(routing, end)) >= 2 and not any(map(sequence.is_unknown, range(routing, end)))
        return None if is_plain or sequence.products(start, end, {"moe"}) else "no product is known for the experts"
    if (activation := sequence.last({"activation"}, start, end)) is None:
        ups, downs = (products := sequence.products(start, end))[:-1], products[-1:]
    else:
        ups, downs = sequence.products(start, activation + 1), sequence.products(activation + 1, end)
    if not (ups and downs):
        return "a product of the MLP is not known"
    # Unfused, the gate's product comes before its activation and the up projection after it.
    return "the MLP has more products than it can use" if kinds(ups) + kinds(downs) > 3 else None


def label_block(sequence: KernelSequence, block: Block, opens_forward: bool) -> None:
    start, (mixer_start, mixer_end), middle, mlps, end = block
    recurrent = sequence.has({"linear_attention"}, mixer_start, mixer_end)
    mixing = "linear_attention" if recurrent else "attention"
    output = sequence.first({"gemm"}, mixer_end, middle) or mixer_end - 1
    projected = sequence.first({"gemm"}, start, mixer_start) or start

    _mark_residuals(sequence, start, projected, opens_forward)
    _mark_residuals(sequence, output + 1, end)
    for at in range(projected, mixer_start):
        if sequence.shapes[at] == "R" and not (recurrent or sequence.terms[at]):  # rotating reduces nothing
            sequence.terms[at] = frozenset({"norm"})
    rotates = not recurrent and not sequence.has({"rope"}, start, mixer_end)
    _name_helpers(sequence, projected, mixer_start, "rope" if rotates else mixing)
    _name_within_attention(sequence, projected, output)
    _name_products(sequence, mixer_start, mixer_end, mixing)
    _name_helpers(sequence, mixer_start, output, mixing)
    _name_products(sequence, start, middle, "attn_proj")
    _name_helpers(sequence, start, middle, "attn_proj")
    for mlp in mlps:
        _label_mlp(sequence, mlp.start, mlp.stop)


def _name_within_attention(sequence: KernelSequence, start: int, end: int) -> None:
    """Beside a kernel that attends, a product is a projection, as those of latent attention are."""
    if not any("attention" in sequence.named[at] for at in range(start, end)):
        return
    for at in range(start, end):
        if sequence.named[at] == {"gemm"}:
            sequence.terms[at] = frozenset({"attn_proj"})
        elif sequence.named[at] == {"input_prep"}:  # Attention that was not given a schedule makes its own.
            sequence.terms[at] = frozenset({"attention"})


def _label_mlp(sequence: KernelSequence, start: int, end: int) -> None:
    routing = sequence.first({"routing", "moe"}, start, end)
    if routing is None:
        _name_helpers(sequence, start, sequence.last({"gemm"}, start, end) or start, "activation")
    else:
        has_expert_kernels = bool(sequence.products(start, end, {"moe"}))
        _name_shared_expert(sequence, start, routing, end)
        if sequence.shapes[routing] != "G" and (products := sequence.products(start, routing)):
            # A shared expert may run between the router's product and its top-k, and ends with a product of its own.
            ends_shared = len(products) > 1 and sequence.has({"activation"}, products[-2], products[-1])
            if not ends_shared:
                _name_products(sequence, products[-1], routing, "routing")
            elif len(products) > 2:
                _name_products(sequence, products[0], products[1], "routing")
        _name_products(sequence, routing, end, "mlp_proj" if has_expert_kernels else "moe")
        _name_helpers(sequence, start, end, "moe")
        for at in range(start, end):
            if sequence.terms[at] == {"softmax"}:
                sequence.terms[at] = frozenset({"routing"})
    _name_products(sequence, start, end, "mlp_proj")
    _name_helpers(sequence, start, end, "mlp_proj")


def _name_shared_expert(sequence: KernelSequence, start: int, routing: int, end: int) -> None:
    """Where it has a stream of its own, its products lie anywhere among the router's and the routed experts'."""
    stream = sequence.kernels[routing].stream
    routed = [at for at in sequence.products(start, end, PRODUCTS) if sequence.kernels[at].stream == stream]
    has_router = sequence.shapes[routing] == "G" or any(at < routing for at in routed)
    if has_router and any(at > routing for at in routed):
        for at in range(start, end):
            if sequence.kernels[at].stream != stream:
                _name_products(sequence, at, at + 1, "mlp_proj")


def shared_angles(sequence: KernelSequence, blocks: list[Block]) -> list[int]:
    """A compiled model prepares RoPE's angles where it first needs them. They serve every layer, and so are of none."""
    by_block = ([at for at in range(block.start, block.end) if sequence.terms[at] == {"rope"}] for block in blocks)
    first, *later = [rotating for rotating in by_block if rotating] or [[]]
    repeated = {sequence.kernels[at].name for rotating in later for at in rotating}
    if not repeated:
        return []
    once = [at for at in first[:-1] if sequence.kernels[at].name not in repeated]
    return [at for at in once if _CANNOT_ROTATE.match(sequence.kernels[at].name)]


def label_lead(sequence: KernelSequence, start: int, first_layer: int) -> None:
    embedding = sequence.first({"embedding"}, start, first_layer)
    if embedding is None:
        embedding = next((at for at in range(start, first_layer) if sequence.kernels[at].in_graph), first_layer)
    # A graph holds the model alone, so the general-purpose kernels with which it begins serve the embedding.
    while start < embedding < first_layer and sequence.in_one_replay(embedding) and not sequence.terms[embedding - 1]:
        embedding -= 1
    if start < embedding < first_layer and _widens_token_ids(sequence, embedding - 1):
        embedding -= 1
    for at in range(start, first_layer):
        if at < embedding and not sequence.terms[at] & {"collective", "gemm"}:
            sequence.terms[at] = frozenset({"input_prep"})
        elif not sequence.terms[at] and sequence.shapes[at] not in ("", "z", ASTRAY):  # a fill may serve anything
            # What does not depend on the embedding can only be made from the positions.
            is_angles = "embedding" in sequence.named[embedding] and _COMBO.match(sequence.kernels[at].name)
            sequence.terms[at] = frozenset({"rope" if is_angles else "embedding"})
    if sequence.has({"embedding"}, start, first_layer) and "collective" in sequence.terms[first_layer]:
        sequence.terms[first_layer] -= {"residual"}  # The embedding's all-reduce starts the stream, and adds zeros.


def _widens_token_ids(sequence: KernelSequence, at: int) -> bool:
    """For the kernel before the embedding, which outside a graph may first cast its indices to 64 bits."""
    is_cast = sequence.shapes[at] == "c" and "lambda(long)" in sequence.kernels[at].name
    return is_cast and not sequence.kernels[at + 1].in_graph


def label_tail(sequence: KernelSequence, start: int, end: int) -> str | None:
    """Returns what is amiss. A pass may lack both head and sampler, as a pipeline's early stage does."""
    sampled = sequence.first({"sampler"}, start, end)
    head = sequence.first({"gemm"}, start, end if sampled is None else sampled)
    _mark_residuals(sequence, start, end if head is None else head)
    if head is None:
        is_due = sampled and sequence.has({"norm"}, start, sampled) and not sequence.has({"input_prep"}, start, sampled)
        return NO_HEAD if is_due else None
    sampler = head + 1
    while sampler < end and _serves_the_head(sequence, sampler):
        sampler += 1
    for at in range(start, end):
        kept = {"collective", "gemm"} if at >= sampler else {"collective", "norm", "residual", "quant"}
        if sequence.shapes[at] == "c":  # An all-gather's operator also lays out what it gathered.
            kept -= {"collective"}
        sequence.terms[at] = sequence.terms[at] & kept or frozenset({"sampler" if at >= sampler else "lm_head"})
    return None


def _serves_the_head(sequence: KernelSequence, at: int) -> bool:
    """For a kernel after the head's product. A cast in the model's own graph or range is not the sampler's."""
    is_models = sequence.in_one_replay(at) or MODEL_RANGE in sequence.kernels[at].operators
    is_own_cast = sequence.shapes[at] == "c" and is_models
    return is_own_cast or sequence.terms[at] in ({"collective"}, {"lm_head"}) or sequence.shapes[at] == "g"


def _name_products(sequence: KernelSequence, start: int, end: int, term: str) -> None:
    for at in range(start, end):
        if "gemm" in sequence.terms[at]:
            sequence.terms[at] = sequence.terms[at] - {"gemm"} | {term}


def _name_helpers(sequence: KernelSequence, start: int, end: int, term: str) -> None:
    """The general-purpose kernels that are not copies."""
    for at in range(start, end):
        if not sequence.terms[at] and sequence.shapes[at] not in ("", "c", ASTRAY):
            sequence.terms[at] = frozenset({term})


def _mark_residuals(sequence: KernelSequence, start: int, end: int, opens_forward: bool = False) -> None:
    """The stream is added to after each branch: by a kernel of its own, or else inside Inductor's norm."""
    terms, shapes, added = sequence.terms, sequence.shapes, opens_forward
    for at in range(max(start - 1, 0), end):
        last_add = shapes[at] == "a" and (at + 1 == len(terms) or shapes[at + 1] not in ("x", "z", "j", "e"))
        if last_add and not terms[at] and at >= start and not _next_norm_adds(sequence, at):
            terms[at] = frozenset({"residual"})
        if shapes[at] == "I" and not added and at >= start:
            terms[at] |= {"residual"}
        if terms[at] & {"residual", "norm"}:
            added = "norm" not in terms[at] or added


def _next_norm_adds(sequence: KernelSequence, at: int) -> bool:
    """An add just before such a norm sums something else, as the shared and the routed experts' outputs."""
    following = (terms for terms in sequence.terms[at + 1 : at + 3] if terms != {"collective"})
    return next(following, frozenset()) >= {"norm", "residual"}
