"""The kernels that a live rank's start-up fixed, and their whole names."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from operator import or_

from ledgerprobe.ledger.ledger import KernelUse
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.sources.live.depth import Depth
from ledgerprobe.sources.live.launch_counts import launch_name
from ledgerprobe.sources.live.placed_program import PlacedProgram
from ledgerprobe.store.reader import RankLog


@lru_cache(maxsize=16)
def kernel_set(forwards: Sequence[PlacedProgram], depth: Depth) -> Counter[KernelUse]:
    """The most launches of each kernel in one of these passes."""
    passes = [Counter(_kernel_uses(program, depth)) for program in forwards]
    kernels = reduce(or_, passes, Counter[KernelUse]())
    # A launch may take another form at another size, as attention does when it splits. Those forms are one kernel.
    for name, terms in {(kernel.name, kernel.terms) for kernel in kernels}:
        forms = [kernel for kernel in kernels if (kernel.name, kernel.terms) == (name, terms)]
        most = max(sum(own[form] for form in forms) for own in passes)
        if most < sum(kernels[form] for form in forms):
            codes = sorted(repr((form.code, form.dtypes, kernels.pop(form))) for form in forms)
            kernels[KernelUse(name, " ".join(codes), (), terms)] = most
    return kernels


def _kernel_uses(program: PlacedProgram, depth: Depth) -> Iterator[KernelUse]:
    for index, _ in depth.spread([place.layer for place in program.places]):
        launch, terms = program.launches[index], program.places[index].terms
        if not rules.is_layout_copy(launch.name):  # Whether these run depends on the batch.
            yield KernelUse(launch.name, launch.code, tuple(operand.dtype for operand in launch.operands), terms)


def symbols_of_launches(log: RankLog) -> dict[str, list[str]]:
    """A live run names a launch by its kernels' functions alone. Graphs and timed steps have the whole names."""
    examples = {}
    for observation in log.observations.values():
        if observation.nodes:
            examples[observation.program, tuple([node.name for node in observation.nodes])] = observation
    symbols: dict[str, dict[str, None]] = defaultdict(dict)
    for observation in examples.values():
        launches, seen = log.programs[observation.program].launches, set()
        for index, (launch, indices) in enumerate(zip(launches, observation.launch_nodes, strict=False)):
            if indices and (launch.name, indices) not in seen:
                seen.add((launch.name, indices))
                nodes = observation.nodes_of(index) or []
                kernels = (node.name for node in nodes if node.kind == "kernel")
                symbols[launch_name(launch, nodes, None)].update(dict.fromkeys(kernels))
    for sightings in log.timed.sightings.values():
        launches = log.programs[log.observations[sightings.observation].program].launches
        for launch, at in zip(launches, sightings.of_launches, strict=True):
            if at is not None and (names := sightings.distinct[at].kernels):
                symbols[launch_name(launch, None, names)].update(dict.fromkeys(names))
    return {name: list(own) for name, own in symbols.items()}
