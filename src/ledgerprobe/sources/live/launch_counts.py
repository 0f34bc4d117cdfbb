"""What one launch is on the device: its kernels and copies where those are known, and else by its operator."""

from collections.abc import Sequence
from typing import NamedTuple

from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.ledger.rules.kernels import function_name
from ledgerprobe.sources.live.device_counts import DeviceCounts, Seen
from ledgerprobe.sources.live.operator_kernels import work_of
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.program import COMBO, Extent, Node, Observation, ObservedLaunch


class Counts(NamedTuple):
    kernels: int | None
    copies: int | None
    in_graph: bool
    host_launches: int
    basis: str
    hides_kernels: bool = False  # in a child or conditional graph, or an operator whose kernels follow its sizes
    follows_size: bool = False  # the device has run more for it, or less, at other sizes
    timed_kernels: tuple[str, ...] | None = None  # their names, where a timed step saw them


def counts_of(observation: Observation, log: RankLog, device: DeviceCounts | None) -> list[Counts]:
    by_launch = enumerate(observation.extents_by_launch(log.programs[observation.program]))
    return [count_of(observation, index, extents, log, device) for index, extents in by_launch]


def count_of(
    observation: Observation, index: int, extents: Sequence[Extent], log: RankLog, device: DeviceCounts | None
) -> Counts:
    """A replay is one host launch, which its first launch carries."""
    launches = log.programs[observation.program].launches
    launch, nodes = launches[index], observation.nodes_of(index)
    in_graph = launch.graph is not None
    host_launches = int(not in_graph or index == 0 or launch.graph != launches[index - 1].graph)
    if nodes is None and device and (seen := device.seen(observation, index, extents)):
        return _as_seen(seen, in_graph, host_launches)
    if launch.kind == "graph":
        return Counts(None, None, True, host_launches, "operators")
    if nodes is None and log.worker.device == "cpu":
        return Counts(1, 0, in_graph, host_launches, "operators")
    if nodes is None:
        kernels, copies, has_more = work_of(launch, extents, log.model)
        basis = "kernels" if launch.kind in ("compiled", "triton", "copy", "transfer") else "operators"
        return Counts(kernels, copies, in_graph, host_launches if in_graph else kernels, basis, has_more)
    kinds = [node.kind for node in nodes]
    copies = kinds.count("memcpy") + kinds.count("memset")
    return Counts(kinds.count("kernel"), copies, True, host_launches, "kernels", "nested" in kinds)


def _as_seen(seen: Seen, in_graph: bool, replays: int) -> Counts:
    names, copies = seen.sighting
    basis = "kernels" if seen.is_exact else "estimated" if seen.varies else "operators"
    return Counts(len(names), copies, in_graph, replays if in_graph else len(names), basis, False, seen.varies, names)


def launch_name(launch: ObservedLaunch, nodes: list[Node] | None, timed_kernels: tuple[str, ...] | None) -> str:
    """An operator is followed by its kernels, where those are known."""
    if launch.kind in ("compiled", "triton"):
        return launch.name
    if launch.kind == "node":
        return function_name(launch.name)
    kernels = [node.name for node in nodes if node.kind == "kernel"] if nodes else timed_kernels
    name = f"{launch.name} > {', '.join(dict.fromkeys(map(function_name, kernels)))}" if kernels else launch.name
    return name + COMBO * rules.is_quantising_product(launch.name)
