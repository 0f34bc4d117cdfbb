"""Lists each kernel of the captured graphs once, so that `diff` can name one in a graph that no step replayed."""

from collections import Counter
from collections.abc import Hashable

from ledgerprobe.probe.observe.call_log import Notes
from ledgerprobe.store.records.program import GraphKernel, Node

_MOST_LISTED = 20_000


class GraphKernels:
    def __init__(self) -> None:
        self._listed: set[tuple[Hashable, GraphKernel]] = set()

    def new_in(self, graph: Notes, kind: Hashable) -> tuple[GraphKernel, ...]:
        """Graphs of each `kind` are listed apart, as an autotuner's trials are from the engine's own."""
        launches: Counter[tuple[str, str | None, tuple[Node, ...]]] = Counter()
        for index, (called, _, _) in enumerate(graph.calls):
            if graph.nodes is None:
                launches[called.name, called.code, ()] += 1
            elif graph.nodes[index]:
                launches[called.name, called.code, graph.nodes[index]] += 1
        new = []
        for launch, count in launches.items():
            kernel = GraphKernel(*launch, count)
            if (kind, kernel) not in self._listed and len(self._listed) < _MOST_LISTED:
                self._listed.add((kind, kernel))
                new.append(kernel)
        return tuple(new)
