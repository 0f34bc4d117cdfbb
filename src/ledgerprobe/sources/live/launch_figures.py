"""One launch's figures, summed over the segment runs that made it."""

from typing import NamedTuple

from ledgerprobe.ledger.cost import OperandCost, cost
from ledgerprobe.ledger.entries import forget
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Doubt, Figures
from ledgerprobe.ledger.launch import Experts, Launch, StepRates
from ledgerprobe.sources.live.launch_counts import Counts
from ledgerprobe.sources.live.pass_sizes import PassSizes, with_one_token_each
from ledgerprobe.sources.live.placed_program import PlacedProgram
from ledgerprobe.store.records.program import Kind
from ledgerprobe.store.records.totals import Tally

_FOLLOW_THE_CACHE = ("kv_bytes", "activation_bytes", "flops")  # a cache that is not known passes for activations


class LaunchTraits(NamedTuple):
    """All that a launch's figures depend on, besides the sizes of its operands and of the step."""

    rates: StepRates
    experts: Experts | None
    counts: Counts
    kind: Kind
    terms: tuple[str, ...]
    hides_cache_use: bool
    is_padded: bool
    replicas: int  # whose tokens it works on
    estimates_flops: bool
    takes_one_token_each: bool
    doubts: tuple[Doubt, ...]

    @staticmethod
    def of(program: PlacedProgram, index: int, counts: Counts) -> "LaunchTraits":
        kind, terms = program.launches[index].kind, program.places[index].terms
        rates, experts = program.rates[index], program.experts[index]
        sizing = (program.is_padded(index), program.replicas_served(index), program.estimates_flops(index))
        rest = (program.takes_one_token_each(index), tuple(program.doubts.get(index, ())))
        return LaunchTraits(rates, experts, counts, kind, terms, program.hides_cache_use(index), *sizing, *rest)


def counted(counts: Counts, sure_of_program: bool, tally: Tally) -> Figures:
    figures = Figures({"host_launches": tally.count * counts.host_launches})
    if counts.kernels is not None and counts.copies is not None:
        kernels = tally.count * counts.kernels
        figures.values |= {"kernels": kernels, "graph_kernels": kernels * counts.in_graph}
        figures.values["copies"] = tally.count * counts.copies
        figures.basis["kernels"] = counts.basis if sure_of_program else "estimated"
    if counts.kernels is None or counts.hides_kernels:
        figures.partial |= {"kernels", "graph_kernels"} if counts.in_graph else {"kernels"}
    return figures


def add_costs(figures: Figures, fitted: OperandCost, exact: list[bool], traits: LaunchTraits, sizes: PassSizes) -> None:
    """`exact` says of each column of bytes whether the fit is sure of it."""
    _add_costs(figures, fitted, exact, traits, sizes)
    for doubt in traits.doubts:
        figures.doubt(doubt)


def launch_at(traits: LaunchTraits, sizes: PassSizes) -> tuple[Launch, PassSizes]:
    """Without its operands, and with the sizes that its cache and experts follow."""
    launch = Launch(rates=traits.rates, experts=traits.experts, is_padded=traits.is_padded)
    if traits.takes_one_token_each:
        sizes = with_one_token_each(sizes)
    return _for_every_replica(launch, sizes, traits.replicas) if traits.replicas > 1 else (launch, sizes)


def _add_costs(
    figures: Figures, fitted: OperandCost, exact: list[bool], traits: LaunchTraits, sizes: PassSizes
) -> None:
    launch, sizes = launch_at(traits, sizes)
    if traits.kind in ("node", "graph"):  # It has no operands, though its scope may tell of the cache.
        figures.partial |= {*BYTE_COLUMNS, "flops"}
        if not traits.rates.covers_cache:
            return
        figures.partial -= {"kv_bytes", "flops"}
        launch, fitted = launch._replace(unsized=("weight", "activation")), fitted._replace(flops=0)
    costs = cost(launch, sizes, "operands", fitted)
    figures.values |= costs.values
    figures.basis |= costs.basis
    figures.weight_spread = costs.weight_spread
    estimated = [column for column, is_exact in zip(BYTE_COLUMNS, exact, strict=True) if not is_exact]
    if traits.kind == "triton":  # A hand-written kernel may use a small part of the tables that it is handed.
        estimated.append("activation_bytes")
    if "draft" in traits.terms and traits.rates.covers_cache:  # A drafter's passes have contexts of their own.
        estimated += ["kv_bytes", "flops"] if traits.rates.flops_per_pair else ["kv_bytes"]
    if traits.estimates_flops or (traits.replicas > 1 and sizes.by_shared_tokens is None):
        estimated.append("flops")
    figures.basis |= {column: "estimated" for column in estimated if column in costs.values}
    if traits.hides_cache_use:
        forget(figures, *_FOLLOW_THE_CACHE)
        figures.partial.update(_FOLLOW_THE_CACHE)


def _for_every_replica(launch: Launch, sizes: PassSizes, replicas: int) -> tuple[Launch, PassSizes]:
    """Where the others' tokens are unknown, each is taken to have this one's. The replicas' sum is then still right."""
    if sizes.by_shared_tokens is None:
        return launch, sizes._replace(tokens=replicas * sizes.tokens)
    tokens = sum(size * steps for size, steps in sizes.by_shared_tokens.items())
    experts = launch.experts and launch.experts._replace(groups=1)
    return launch._replace(experts=experts), sizes._replace(tokens=tokens, by_tokens=sizes.by_shared_tokens)
