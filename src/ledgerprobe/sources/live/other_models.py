"""Places the launches of a drafter and of an encoder, which have terms of their own and are in none of the layers."""

import math
from collections.abc import Sequence

from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.figures import in_term_order
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.sources.live.flow import Flow
from ledgerprobe.store.records.model import DRAFTER
from ledgerprobe.store.records.program import Extent, ObservedLaunch

_BOOKKEEPING = Place(None, ())


def apart(place: Place, model_term: str) -> Place:
    """A launch that does none of the other model's mathematics has that model's term alone."""
    return Place(None, in_term_order({model_term, *place.terms} - {"other", "input_prep", "sampler"}))


def drafters_passes(
    launches: Sequence[ObservedLaunch], places: Sequence[Place], flow: Flow, is_pass: bool
) -> tuple[list[Place], list[int]]:
    """The places within the drafter, and the pass that each launch is in. One graph may hold several.

    A pass runs from its first weight to its head. What lies between two chooses the draft and prepares the next.
    """
    own, passes, number, is_inside = [], [], 0, False
    for launch, place, weights in zip(launches, places, flow.weights, strict=True):
        has_weights = any(weight.kind == "parameter" for weight in weights)
        is_inside = has_weights or (is_inside and is_pass) or "rope" in place.terms
        picks_rows = place.terms == ("lm_head",) and not has_weights
        own.append(place if (is_inside and not picks_rows) or "collective" in place.terms else _BOOKKEEPING)
        passes.append(number)
        if "lm_head" in place.terms and rules.is_product(launch.name):
            number, is_inside = number + 1, False
    return own, passes


def drafter_in_forward(launches: Sequence[ObservedLaunch], flow: Flow) -> range:
    """Some engines run it at the end of the forward pass. It begins once the model's head has given its logits."""
    after_head = None
    for index, weights in enumerate(flow.weights):
        if any(weight.names[0].startswith(DRAFTER) for weight in weights):
            return range(index if after_head is None else after_head, len(launches))
        is_head = any(rules.tensor_terms(weight) & {"lm_head", "embedding"} for weight in weights)
        if is_head and rules.is_product(launches[index].name):
            after_head = index + 1
    return range(0)


def narrowed_passes(
    launches: Sequence[ObservedLaunch], extents: Sequence[Sequence[Extent]], passes: Sequence[int]
) -> set[int]:
    """Those with fewer rows than the forward pass, which is pass 0. They add one token to each request."""
    rows: dict[int, int] = {}
    for launch, own, number in zip(launches, extents, passes, strict=True):
        if rules.is_product(launch.name) and own and own[0].shape:
            rows.setdefault(number, math.prod(own[0].shape[:-1]))
    return {number for number in rows if rows[number] < rows.get(0, 0)}


def encoder_in_forward(launches: Sequence[ObservedLaunch], flow: Flow, model: ModelIndex) -> range:
    """Some engines run it inside the forward pass. It ends with the last product before the first layer."""
    first = last = -1
    for index, weights in enumerate(flow.weights):
        if any(model.only_layer_of(weight) is not None for weight in weights):
            break
        if any(map(model.is_in_encoder, weights)):
            first, last = index if first < 0 else first, index
        elif first >= 0 and weights and rules.is_product(launches[index].name):
            last = index
    return range(first, last + 1) if first >= 0 else range(0)
