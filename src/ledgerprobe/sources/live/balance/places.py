"""Checks where a program's launches were placed. A term that fails is taken back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.figures import Doubt, in_term_order
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.sources.live.flow import Flow
from ledgerprobe.sources.live.placement import MIXERS
from ledgerprobe.store.records.program import SEGMENT_TITLES, ObservedLaunch, Segment

Misplaced = Iterator[tuple[int, Place, Doubt]]  # a launch, what can still be said of its place, and why no more
_UNKNOWN = Place(None, ("other",))


def misplaced_in_forward(launches: Sequence[ObservedLaunch], places: Sequence[Place], model: ModelIndex) -> Misplaced:
    terms: dict[int | None, set[str]] = defaultdict(set)
    for launch, place in zip(launches, places, strict=True):
        # What could not be seen into, or has no term, may be the attention.
        terms[place.layer].update(MIXERS if launch.kind in ("node", "graph") else place.terms)
    with_caches = {model.layer_of_cache(cache) for cache in model.model.caches}
    for index, (launch, (layer, own)) in enumerate(zip(launches, places, strict=True)):
        if layer is None:
            continue
        if "lm_head" in own:
            yield index, _without("lm_head", launch, places[index]), Doubt("layers", "a launch was taken for the head")
        elif "attn_proj" in own and with_caches and layer not in with_caches and not terms[layer] & MIXERS:
            doubt = Doubt("layers", "products were taken for attention's, and there is no attention")
            yield index, _without("attn_proj", launch, places[index]), doubt


def misplaced_outside_forward(
    launches: Sequence[ObservedLaunch], segment: Segment, is_pass: bool, flow: Flow, model: ModelIndex
) -> Misplaced:
    where = SEGMENT_TITLES[segment]
    if segment == "draft" and is_pass and not model.has_drafter and not any(flow.weights):
        for index, launch in enumerate(launches):
            if any(map(model.is_cache, launch.operands)):
                doubt = Doubt("layers", "the layers' cache was used by a drafter, and there is none", ("kv_bytes",))
                yield index, _UNKNOWN, doubt
    for index, launch in enumerate(launches):
        if not (rules.is_product(launch.name) or "moe" in rules.operator_terms(launch.name)):
            continue
        weights = [weight for weight in flow.weights[index] if weight.kind == "parameter"]
        if segment != "draft" and any(model.only_layer_of(weight) is not None for weight in weights):
            whose = "the layers'"
        elif segment != "encoder" and any(map(model.is_in_encoder, weights)):
            whose = "an encoder's"
        else:
            continue
        detail = f"{whose} products ran in {where}, in a pass that was not counted"
        yield index, Place(None, ("gemm",)), Doubt("passes", detail, ("kv_bytes", "flops"))


def _without(term: str, launch: ObservedLaunch, place: Place) -> Place:
    rest = {*place.terms} - {term}
    return Place(place.layer, in_term_order(rest | {"gemm"} if rules.is_product(launch.name) else rest or {"other"}))
