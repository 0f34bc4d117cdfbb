"""Gives each launch of a program its terms and its layer."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.figures import in_term_order
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.ledger.rules.table import RULES, PositionRule, Terms
from ledgerprobe.sources.live.flow import Flow
from ledgerprobe.store.records.program import Extent, ObservedLaunch, Segment

_SEGMENT_TERMS = {"input_prep": "input_prep", "head": "lm_head", "sampler": "sampler", "kv_transfer": "kv_transfer"}
_PROJECTIONS = frozenset({"attn_proj", "mlp_proj", "moe", "gemm", "collective", "linear_attention"})
_STREAM = frozenset({"embedding", "residual", "norm"})
_ATTENTION = frozenset({"attention", "kv_write"})
MIXERS = _ATTENTION | {"linear_attention", "softmax"}
_LEAST_UNPADDED = 0.9  # of the width to which some experts' kernels pad their output


def place_outside_passes(launch: ObservedLaunch, segment: Segment, model: ModelIndex) -> Place:
    if "collective" in named_terms(launch) and segment != "kv_transfer":
        return Place(None, ("collective",))
    # The engine may reach its head past the adapter's hook, and looks its tokens up early where it merges pictures in.
    tensors = [tensor for tensor in map(model.tensor, launch.operands) if tensor and not model.is_in_encoder(tensor)]
    roles = frozenset().union(*map(rules.tensor_terms, tensors))
    if rules.is_product(launch.name) and roles & {"lm_head", "embedding"}:
        return Place(None, ("lm_head",))
    if "embedding" in roles & named_terms(launch):
        return Place(None, ("embedding",))
    return Place(None, (_SEGMENT_TERMS[segment],))


def place_forward(
    launches: Sequence[ObservedLaunch], extents: Sequence[Sequence[Extent]], flow: Flow, model: ModelIndex
) -> list[Place]:
    terms = [_own_terms(launch, extents[index], flow, index, model) for index, launch in enumerate(launches)]
    _name_products(launches, flow, terms, model)
    _mark_embedding_masks(launches, flow, terms)
    _unmark_first_residual(flow, terms)
    _mark_residuals(launches, extents, flow, terms)
    _mark_fused_rope(launches, flow, terms)
    _mark_cleared_padding(launches, terms)
    for index, rule, _ in _match_positions(launches, flow, terms, settling=True):
        terms[index] = frozenset({rule.term})

    has_own_terms = list(map(bool, terms))
    layers = _layers_by_weights(launches, flow, terms, model)
    for index, rule, neighbours in _match_positions(launches, flow, terms, settling=False):
        terms[index] = frozenset({rule.term})
        if rule.joins_next or rule.term == "embedding":
            layers[index] = None if rule.term == "embedding" else _only(layers[other] for other in neighbours)
    for index, launch in enumerate(launches):
        if launch.kind == "copy" and not has_own_terms[index]:
            terms[index] = frozenset({"copy"})
        if quantised := _quantised_elements(launch, extents[index]):
            only_quantises = not has_own_terms[index] and _is_plain_input(quantised, extents[index], flow, index, terms)
            terms[index] = frozenset({"quant"}) if only_quantises else terms[index] | {"quant"}
        if (
            rules.operator_terms(launch.name) == {"softmax"}
            and launch.kind == "operator"
            and "routing" not in terms[index]
        ):
            terms[index] = frozenset({"softmax"})
    for index, (launch, following) in enumerate(pairwise(launches)):
        if layers[index] is None and _clears_output_of(launch, following):
            layers[index], terms[index] = layers[index + 1], terms[index] or terms[index + 1]
    return [Place(layer, in_term_order(own or {"other"})) for layer, own in zip(layers, terms, strict=True)]


def named_terms(launch: ObservedLaunch) -> Terms:
    """Inductor names a kernel for its neighbours too, and a bare softmax may be a router's or attention's."""
    terms = frozenset() if launch.kind in ("compiled", "graph") else rules.operator_terms(launch.name)
    return terms - {"softmax"} if launch.kind == "operator" else terms


def _own_terms(launch: ObservedLaunch, extents: Sequence[Extent], flow: Flow, index: int, model: ModelIndex) -> Terms:
    """What a launch's name, scope, weights and use of the cache say."""
    roles = frozenset().union(*map(rules.tensor_terms, flow.weights[index]))
    named = named_terms(launch)
    in_scope = frozenset().union(*map(rules.operator_terms, launch.scope))
    if "lora" in in_scope:
        return frozenset({"lora"})
    if launch.kind in ("operator", "library") and rules.is_quantising_product(launch.name):
        return (roles or named) | {"quant"}
    if "gemm" in named:
        matrix = max(flow.weights[index], key=lambda weight: weight.bytes, default=None)
        if matrix and rules.tensor_terms(matrix) == {"embedding"}:  # An encoder embeds its patches with a product.
            return frozenset({"embedding" if model.is_in_encoder(matrix) else "lm_head"})
        return roles - {"embedding"} or (in_scope & _ATTENTION) or named
    if named == {"collective"} and "norm" in roles:  # an all-reduce that also adds the stream and normalises it
        return named | {"norm", "residual"}
    if "norm" in named and any(operand.argument == "residual" for operand in launch.operands):
        return named | {"residual"}
    if named:
        return named
    if caches := [operand for operand in launch.operands if model.is_cache(operand)]:
        cache = model.cache_of(launch)
        if "linear_attention" in in_scope or (cache and cache.bytes_per_request):
            return frozenset({"linear_attention"})
        return roles | {"attention" if all(operand.access == "read" for operand in caches) else "kv_write"}
    has_matrix = any(model.is_weight(o) and is_matrix(e) for o, e in zip(launch.operands, extents, strict=True))
    if launch.kind == "compiled" and not has_matrix:
        roles -= _PROJECTIONS  # a bias, folded into the work after its product
    return roles or (in_scope - {"moe", "gemm"})


def is_matrix(extent: Extent) -> bool:
    return sum(length > 1 for length in extent.shape) > 1


def _name_products(launches: Sequence[ObservedLaunch], flow: Flow, terms: list[Terms], model: ModelIndex) -> None:
    """Where a weight's name does not say what its product is for, the launches on either side may."""
    nameless = [
        index
        for index, own in enumerate(terms)
        if own - {"quant"} == {"gemm"}
        and any(model.only_layer_of(weight) is not None for weight in flow.weights[index])
    ]
    if not nameless:
        return

    def stops(index: int) -> bool:
        return bool(terms[index] - {"activation", "quant", "rope"}) or rules.is_addition(launches[index].name)

    earlier, later, found = flow.nearest_before(stops), flow.nearest_after(stops), {}
    for index in nameless:
        if any(terms[other] & MIXERS for other in earlier[index] | later[index]):
            found[index] = "attn_proj"
    for index in (index for index in nameless if index not in found):
        # Two products with only an activation between them are an MLP.
        following = later[index] - flow.consumers[index]
        if following and all(other in nameless and found.get(other) != "attn_proj" for other in following):
            found |= dict.fromkeys((index, *following), "mlp_proj")
    for index, term in found.items():
        terms[index] = terms[index] - {"gemm"} | {term}


def _quantised_elements(launch: ObservedLaunch, extents: Sequence[Extent]) -> int:
    """What a compiled kernel writes in a type of 8 bits or fewer."""
    if launch.kind != "compiled":
        return 0
    operands = zip(launch.operands, extents, strict=True)
    return sum(
        e.elements for o, e in operands if o.access != "read" and o.dtype.startswith(("float8", "float4", "int8"))
    )


def _is_plain_input(elements: int, extents: Sequence[Extent], flow: Flow, index: int, terms: list[Terms]) -> bool:
    """Whether a kernel reads just what it quantises. Straight after an up projection it must also be the activation."""
    inputs = {at: writer for at, writer in flow.inputs[index].items() if extents[at].elements >= elements}
    follows_product = any(writer is not None and "mlp_proj" in terms[writer] for writer in inputs.values())
    return [extents[at].elements for at in inputs] == [elements] and not follows_product


def _mark_embedding_masks(launches: Sequence[ObservedLaunch], flow: Flow, terms: list[Terms]) -> None:
    """A sharded embedding clears the rows of other ranks' tokens. By its place that would be the first norm's."""
    for index, launch in enumerate(launches):
        source = flow.inputs[index].get(0)
        if launch.name == "aten::masked_fill_" and source is not None and terms[source] == {"embedding"}:
            terms[index] = terms[source]


def _unmark_first_residual(flow: Flow, terms: list[Terms]) -> None:
    """A fused all-reduce of the embedding starts the stream. What it adds is only zeros."""
    for index, inputs in enumerate(flow.inputs):
        if "collective" in terms[index] and (source := inputs.get(0)) is not None and terms[source] == {"embedding"}:
            terms[index] -= {"residual"}


def _mark_residuals(
    launches: Sequence[ObservedLaunch], extents: Sequence[Sequence[Extent]], flow: Flow, terms: list[Terms]
) -> None:
    """A residual add joins the stream with a tensor of its size that came another way."""
    origins: list[frozenset[int]] = []  # the nearest launches with a term, itself included
    for index, launch in enumerate(launches):
        sources = {at: frozenset() if writer is None else origins[writer] for at, writer in flow.inputs[index].items()}
        if rules.is_addition(launch.name) or launch.kind == "compiled":
            sizes = {at: extents[index][at].elements for at in sources if "float" in launch.operands[at].dtype}
            largest = [sources[at] for at, size in sizes.items() if size >= _LEAST_UNPADDED * max(sizes.values())]
            if _joins_stream(largest, terms):
                terms[index] |= {"residual"}
        elif _adds_to_product(launch, extents[index]) and 0 in sources:
            terms[index] |= {"residual"} if _joins_stream([sources[0], frozenset({index})], terms) else set()
        # A collective passes on what it was given: the stream of a tensor shard starts with one.
        # So does the product with which a drafter joins the model's hidden states to its embeddings.
        joins = terms[index] == {"gemm"} and any("embedding" in terms[at] for side in sources.values() for at in side)
        has_term = terms[index] - {"collective"} and not joins
        origins.append(frozenset({index}) if has_term else frozenset().union(*sources.values()))


def _adds_to_product(launch: ObservedLaunch, extents: Sequence[Extent]) -> bool:
    """Whether its first operand is a whole tensor that it adds to its result, and no bias."""
    return launch.name.startswith("aten::addmm") and len(extents) > 2 and extents[0] == extents[-1]


def _joins_stream(sources: list[frozenset[int]], terms: list[Terms]) -> bool:
    if len(sources) < 2 or (len(set(sources)) == 1 and sources[0]):
        return False
    origins = [[terms[origin] for origin in source] for source in sources]
    if all(side and all(own == {"embedding"} for own in side) for side in origins):
        return False  # token and position embeddings
    return any(all(own & _STREAM for own in side) for side in origins)


def _mark_fused_rope(launches: Sequence[ObservedLaunch], flow: Flow, terms: list[Terms]) -> None:
    """A compiled QK-norm may also rotate, with angles that an earlier kernel worked out."""
    earlier = flow.nearest_before(lambda other: bool(terms[other]))
    for index, launch in enumerate(launches):
        feeds_attention = any(terms[other] & _ATTENTION for other in flow.consumers[index])
        has_angles = any("rope" in terms[other] for other in earlier[index])
        if launch.kind == "compiled" and "norm" in terms[index] and feeds_attention and has_angles:
            terms[index] |= {"rope"}


def _mark_cleared_padding(launches: Sequence[ObservedLaunch], terms: list[Terms]) -> None:
    """Between graphs attention runs on the real tokens alone, and then zeroes the padded rows of its output."""
    for index, (before, launch) in enumerate(pairwise(launches), 1):
        if launch.name == "aten::zero_" and not terms[index] and "attention" in terms[index - 1]:
            outputs = {operand.buffer for operand in before.operands if operand.access != "read"}
            if launch.operands[0].buffer in outputs:
                terms[index] = frozenset({"attention"})


def _clears_output_of(launch: ObservedLaunch, following: ObservedLaunch) -> bool:
    """A kernel that adds to its output atomically seems only to write it, so no data flows from the clearing."""
    outputs = {operand.buffer for operand in following.operands if operand.access != "read"}
    is_clearing = launch.name in ("aten::zero_", "aten::zeros")
    return is_clearing and any(operand.buffer in outputs for operand in launch.operands)


def _match_positions(
    launches: Sequence[ObservedLaunch], flow: Flow, terms: list[Terms], settling: bool
) -> list[tuple[int, PositionRule, frozenset[int]]]:
    """Launches with no term, the rule that gives them one, and the nearest later launches that have one."""
    earlier = flow.nearest_before(lambda other: bool(terms[other]))
    later = flow.nearest_after(lambda other: bool(terms[other]))
    candidates = [rule for rule in RULES.positions if rule.settles == settling]
    matches = []
    for index, launch in enumerate(launches):
        if not terms[index]:
            before, after = ([terms[other] for other in side[index]] for side in (earlier, later))
            named = (rule for rule in candidates if rules.matches(rule.name, launch.name))
            rule = next((rule for rule in named if rule.holds(before, after, rules.is_copy(launch.name))), None)
            if rule:
                matches.append((index, rule, later[index]))
    return matches


def _layers_by_weights(
    launches: Sequence[ObservedLaunch], flow: Flow, terms: list[Terms], model: ModelIndex
) -> list[int | None]:
    known: dict[int, int | None] = {}
    for index, launch in enumerate(launches):
        # RoPE's table serves every layer, wherever it is kept.
        weights = [weight for weight in flow.weights[index] if "rope" not in rules.tensor_terms(weight)]
        owners = [layers.pop() for layers in map(model.layers_of, weights) if len(layers) == 1]
        if launch.module and (layer := model.layer_of_module(launch.module)) is not None:
            owners.append(layer)
        elif not owners:  # Where layers do not share one allocation, a cache tells as much as a weight.
            caches = (tensor for tensor in map(model.tensor, launch.operands) if tensor and tensor.kind == "cache")
            owners = [layer for layer in map(model.only_layer_of, caches) if layer is not None]
        # A kernel that ends one layer and begins the next counts in the next, as a fused add and norm does.
        if owners or terms[index] & {"embedding", "lm_head"}:
            known[index] = _latest(owners)

    earlier, later = flow.nearest_before(known.__contains__), flow.nearest_after(known.__contains__)
    layers = [known.get(index) for index in range(len(launches))]
    for index in set(range(len(launches))) - known.keys():
        layer = _latest(known[other] for other in earlier[index])
        sums_the_embedding = terms[index] == {"collective"} and any("embedding" in terms[at] for at in earlier[index])
        if layer is None and not sums_the_embedding:
            layer = _only(known[other] for other in later[index])
        layers[index] = layer
    for index in range(1, len(launches)):
        # With no operands a node is outside the data flow, but it was captured after the launch before it.
        if launches[index].kind == "node" and index not in known:
            layers[index] = layers[index - 1]
    return layers


def _latest(layers: Iterable[int | None]) -> int | None:
    return max((layer for layer in layers if layer is not None), default=None)


def _only(layers: Iterable[int | None]) -> int | None:
    distinct = set(layers)
    return distinct.pop() if len(distinct) == 1 else None
