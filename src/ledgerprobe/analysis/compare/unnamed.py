"""Says where two fingerprints differ, when no kernel can be named for it."""

from collections.abc import Iterator

from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.store.records.program import serving_graphs


def why_none_is_named(before: Ledger, after: Ledger) -> str:
    return next(_causes(before, after), "the forward passes of their start-ups differ")


def _causes(before: Ledger, after: Ledger) -> Iterator[str]:
    for side, ledger in (("A", before), ("B", after)):
        if ledger.fingerprint is None or not ledger.kernels:
            yield f"{side} has no forward pass to compare"
    if before.launch_unit != after.launch_unit:
        yield f"A counts {before.launch_unit} and B {after.launch_unit}, whose names cannot be matched"
    if bool(before.summary) != bool(after.summary):
        yield "only one run is a summary, whose kernels cannot be matched"
    if before.summary:
        yield "the summaries have the same kernels in other numbers, which follow the traffic"

    graphs = [serving_graphs(ledger.graphs or ()) for ledger in (before, after)]
    old, new = ({graph.digest for graph in own} for own in graphs)
    if old != new:
        words = (
            f"of the distinct graphs that they captured, {len(old - new)} are only A's and {len(new - old)} only B's"
        )
        if old - new and new - old and any(graph.new_kernels is None for own in graphs for graph in own):
            words += "; a run of an earlier release shows only the graphs that it replayed, so try another --batch"
        yield words
    old, new = (set(_compiled_kernels(ledger)) for ledger in (before, after))
    if old != new:
        yield f"of the compiled kernels that no step launched, {len(old - new)} are only A's and {len(new - old)} B's"


def _compiled_kernels(ledger: Ledger) -> tuple[str, ...]:
    return ledger.startup.cache.kernels if ledger.startup and ledger.startup.cache else ()
