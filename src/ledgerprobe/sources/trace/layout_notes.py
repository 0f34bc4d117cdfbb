"""Holds a recording's layers against its config, and says what did not fit and what was set apart."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ledgerprobe.ledger.checks import Check, layers_named
from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.figures import in_term_order
from ledgerprobe.model.architecture import Architecture
from ledgerprobe.sources.trace.placing.placement import StepLayout
from ledgerprobe.store.records.step import Phase

_WHAT_IS_IN_DOUBT = (
    "What is in doubt counts as `gemm` or `other`; `--by kernel` lists it, and `import --rules` names a kernel"
)


def hold_against_config(layout: StepLayout, model: Architecture, stage: range) -> None:
    """A layer has experts or has none. Where the kernels and the config disagree, the MLP's roles are not trusted."""
    terms: dict[int | None, set[str]] = defaultdict(set)
    for place in layout.places:
        terms[place.layer].update(place.terms)
    if terms.keys() - {None} != set(stage):
        return
    doubted = set()
    for layer in stage:
        has_experts = bool(model.layers[layer][1].experts)
        if terms[layer] & {"mlp_proj", "moe"} and has_experts != ("moe" in terms[layer]):
            doubted.add(layer)
            layout.misfits[layer] = f"only {'the config has' if has_experts else 'the kernels have'} experts"
    for index, place in enumerate(layout.places):
        if place.layer in doubted and "mlp_proj" in place.terms:
            layout.places[index] = Place(place.layer, in_term_order({*place.terms, "gemm"} - {"mlp_proj"}))


def check_layers(layouts: Sequence[StepLayout], phase: Phase) -> Check:
    """The terms that were in doubt have been taken back, and no figure rests on them."""
    failures = "; ".join(_misfits(layouts))
    return Check("layers", not failures, phase, failures or "each layer has the launches that a layer must have")


def _misfits(layouts: Sequence[StepLayout]) -> Iterator[str]:
    by_cause: dict[str, set[int | None]] = defaultdict(set)
    for layout in {id(layout): layout for layout in layouts}.values():
        for layer, cause in layout.misfits.items():
            by_cause[cause].add(layer)
    for cause, layers in by_cause.items():
        steps = sum(cause in layout.misfits.values() for layout in layouts)
        yield f"{_named(layers)} not fit the model in {steps} of {len(layouts)} steps: {cause}"


def describe_layouts(layouts: Sequence[StepLayout]) -> Iterator[str]:
    """`layouts` has one for each whole step."""
    for misfit in _misfits(layouts):
        yield f"{misfit}. {_WHAT_IS_IN_DOUBT}"
    notes = {
        "encoder": "an encoder runs before the layers in {}, and counts as `encoder`",
        "draft": "a drafter runs beside the model in {}, and counts as `draft`",
        "run_twice": "two half-batches overlap in {}, so a layer runs twice there and reads its weights twice",
    }
    for part, note in notes.items():
        if steps := sum(bool(getattr(layout, part)) for layout in layouts):
            yield note.format(f"{steps} of {len(layouts)} steps")


def _named(layers: set[int | None]) -> str:
    numbers = sorted(layer for layer in layers if layer is not None)
    if not numbers:
        return "the end of the forward pass does"
    return f"{layers_named(numbers)} {'do' if len(numbers) > 1 else 'does'}"
