"""What one launch is on the device: its kernels and copies where those are known, and else one operator."""

from typing import NamedTuple

from ledgerprobe.attribution.kernel_rules import function_name
from ledgerprobe.ledger.program import Launch, Node, Observation


class Counts(NamedTuple):
    kernels: int | None
    copies: int | None
    in_graph: bool
    host_launches: int
    basis: str
    hides_kernels: bool = False  # in a child or conditional graph


def counts_of(launches: tuple[Launch, ...], observation: Observation, on_cpu: bool) -> list[Counts]:
    """A replay is one host launch, which its first launch carries."""
    counts, previous_graph = [], None
    for index, launch in enumerate(launches):
        in_graph, nodes = launch.graph is not None, observation.nodes_of(index)
        host_launches = int(not in_graph or launch.graph != previous_graph)
        previous_graph = launch.graph
        if launch.kind == "graph":
            counts.append(Counts(None, None, True, host_launches, "operators"))
        elif nodes is None:
            is_one_kernel = launch.kind in ("compiled", "triton") and not on_cpu
            counts.append(Counts(1, 0, in_graph, host_launches, "kernels" if is_one_kernel else "operators"))
        else:
            kinds = [node.kind for node in nodes]
            copies = kinds.count("memcpy") + kinds.count("memset")
            counts.append(Counts(kinds.count("kernel"), copies, True, host_launches, "kernels", "nested" in kinds))
    return counts


def launch_name(launch: Launch, nodes: list[Node] | None, timed_kernels: tuple[str, ...] | None) -> str:
    """An operator is followed by its kernels, where those are known."""
    if launch.kind in ("compiled", "triton"):
        return launch.name
    if launch.kind == "node":
        return function_name(launch.name)
    kernels = [node.name for node in nodes if node.kind == "kernel"] if nodes else timed_kernels
    return f"{launch.name} > {', '.join(dict.fromkeys(map(function_name, kernels)))}" if kernels else launch.name
