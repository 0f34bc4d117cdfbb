"""Ties a graph's nodes to the launches that were seen while it was captured."""

from collections.abc import Collection

from ledgerprobe.ledger.program import Launch, Node
from ledgerprobe.probe.graph_nodes import Topology
from ledgerprobe.probe.recording import Recording, Scope


class TiedGraph:
    """A launch owns the nodes behind the frontier after it that were not behind the one before it.

    One that owns none did no device work, and is left out. A node that none owns becomes a launch with no operands.
    """

    def __init__(self, recording: Recording, topology: Topology, last_scope: Scope) -> None:
        self.launches: list[Launch] = []
        self.operands: list[int] = []
        self.nodes: list[tuple[Node, ...]] = []
        self._topology = topology
        self._claimed: set[int] = set()

        changes, start, reached = recording.scope_changes[::-1], 0, ()
        for index, (launch, (before, after)) in enumerate(zip(recording.launches, recording.readings, strict=True)):
            while changes and changes[-1][0] <= index:
                _, (frontier, _), scope = changes.pop()
                self._add_unclaimed(frontier, scope)
            if before != reached:
                self._add_unclaimed(before, Scope(launch.scope, launch.module))
            reached = after
            end = start + len(launch.operands)
            if own := self._claim(after):
                self.launches.append(launch)
                self.operands += recording.operands[start:end]
                self.nodes.append(tuple(own))
            start = end
        for _, (frontier, _), scope in reversed(changes):
            self._add_unclaimed(frontier, scope)
        if len(self._claimed) < len(topology.nodes):
            self._add_unclaimed(topology.nodes, last_scope)

    def _add_unclaimed(self, frontier: Collection[int], scope: Scope) -> None:
        for node in self._claim(frontier):
            self.launches.append(Launch(node.name, "node", (), *scope))
            self.nodes.append((node,))

    def _claim(self, frontier: Collection[int]) -> list[Node]:
        """Parents first."""
        claimed, (nodes, parents) = self._claimed, self._topology
        if len(frontier) == 1:  # nearly every launch is one node on one stream
            (handle,) = frontier
            if handle not in claimed and claimed.issuperset(parents.get(handle, ())) and (node := nodes.get(handle)):
                claimed.add(handle)
                return [node]
        found, stack = [], [(handle, False) for handle in frontier if handle not in claimed][::-1]
        while stack:
            handle, is_ready = stack.pop()
            if is_ready:
                if node := nodes.get(handle):
                    found.append(node)
            elif handle not in claimed:
                claimed.add(handle)
                stack.append((handle, True))
                stack += [(parent, False) for parent in parents.get(handle, ()) if parent not in claimed]
        return found
