"""A step of any size, as this engine's own programs would run it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ledgerprobe.analysis.advice.phase_view import PhaseView
from ledgerprobe.analysis.compare.like_for_like import Shape, forward_and_head
from ledgerprobe.analysis.compare.planned_steps import plan_of
from ledgerprobe.attribution.predicted.reference_ledger import equal_requests
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.figures import Entry, Figures, group

_MEASURED = ("device_ns", "copy_ns", "dram_bytes")


def step_at(view: PhaseView, shape: Shape) -> list[Entry]:
    if (plan := plan_of(view.rank)) and plan.build:
        return plan.entries_at(plan.batch_at(*shape))
    entries = list(_recorded(view, shape) if view.rank.is_recording else _live(view, shape))
    for entry in entries:
        for column in _MEASURED:
            entry.figures.values.pop(column, None)
            entry.figures.basis.pop(column, None)
            entry.figures.partial.discard(column)
    return entries


def _grow(figures: Figures, column: str, factor: float | None) -> None:
    """A factor of None is unknown, and so makes the figure unknown."""
    if figures.get(column) and factor != 1:
        if factor is None:
            del figures.values[column]
            figures.basis.pop(column, None)
            return
        figures.values[column] = round(figures.values[column] * factor)
        if column in figures.basis:
            figures.basis[column] = "estimated"


def _live(view: PhaseView, shape: Shape) -> Iterator[Entry]:
    """The forward pass follows its fit. The rest was seen only at the sizes served, and grows with the requests."""
    growth = shape.batch * view.steps / (view.sums.requests or view.steps)
    log = view.rank.log
    around: dict[bool, list[Entry]] = {False: [], True: []}
    for (phase, number, observation), tally in log.passes.items():
        if phase == view.phase and (key := log.keys[number]).segment != "forward":
            is_for_one_request = key.variant.split(" ")[0] == "admit"
            around[is_for_one_request] += view.rank.ledger.entries_of(phase, key, tally, observation)
    for is_for_one_request, entries in around.items():
        for place, summed in group(entries, lambda entry: entry[:-1]).items():
            figures = summed.times((growth if is_for_one_request else 1) / view.steps)
            for column in ("activation_bytes", "flops"):
                _grow(figures, column, 1 if is_for_one_request else growth)
            yield Entry(*place, figures)
    yield from (entry for entry in forward_and_head(view.rank.ledger, shape) if entry.segment == "forward")


def _recorded(view: PhaseView, shape: Shape) -> Iterator[Entry]:
    """The commonest step is costed again at the new size. What came from its shapes stays put, and is scaled."""
    traces = view.rank.traces
    steps = [step for step in view.rank.log.traced_steps if step.batch.phase == view.phase and step.form == "step"]
    if not steps:
        raise InputError(f"{view.rank.log.worker.source}: has no whole step of a language model to make a budget from")
    usual = Counter(len(step.activities) for step in steps).most_common(1)[0][0]
    step = next(step for step in reversed(steps) if len(step.activities) == usual)
    old, new = traces.batch_of(step), equal_requests(*shape)
    old = old._replace(tokens=old.padded_tokens or old.tokens)
    before, after = (traces.entries([replace(step, batch=batch)]) for batch in (old, new))
    by_tokens = (new.tokens or 0) / old.tokens if old.tokens else None
    by_requests = shape.batch / old.requests if old.requests else None
    tables = {(entry.layer, entry.position) for term in ("copy", "embedding") for entry in view.oversized(term)}
    for was, entry in zip(before, after, strict=True):
        growing = ["flops"] + ["activation_bytes"] * ((entry.layer, entry.position) not in tables)
        growing += ["kv_bytes"] * ("kv_write" in entry.terms) + ["weight_bytes"] * (entry.terms == ("embedding",))
        for column in growing:
            if was.figures.get(column) == entry.figures.get(column):
                _grow(entry.figures, column, by_tokens if entry.segment == "forward" else by_requests)
        yield entry
