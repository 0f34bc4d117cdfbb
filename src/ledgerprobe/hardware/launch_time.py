"""How long one launch takes on a GPU. This is the whole time model; docs/sizing.md has its errors."""

import math
from typing import Literal, NamedTuple

from ledgerprobe.hardware.gpus import Gpu

# `shuffle` is a launch that only quantises rows, writes them to the cache, or moves them to and from experts.
LaunchKind = Literal["plain", "attention", "experts", "shuffle", "collective"]
Resource = Literal["launch", "bandwidth", "compute", "interconnect"]


class Demand(NamedTuple):
    """What a launch asks of a GPU, whichever GPU that is."""

    kind: LaunchKind = "plain"
    kernels: float = 1
    weight_bytes: float = 0
    other_bytes: float = 0  # activations and cache
    flops: float = 0
    bits: int = 16  # of its arithmetic
    sent_bytes: float = 0  # to other ranks
    ranks: int = 1  # that take part in a collective


class TimeConstants(NamedTuple):
    """The shares are of the data sheet's peaks."""

    floor_ns: float  # for each kernel, however little it does
    bandwidth_share: float
    shuffle_bandwidth_share: float
    compute_share: float
    attention_compute_share: float
    experts_compute_share: float
    narrow_factor: float  # on a share of the FP8 or FP4 peak
    collective_floor_ns: float
    link_share: float
    pcie_floor_ns: float  # for each rank
    pcie_share: float  # that the ranks divide among them, as all of them go through the host's bridges


# By benchmarks/operator_times.py, on the times that NVIDIA's aiconfigurator project measured on an H100.
# The last two are from its all-reduces on the L40S and the RTX PRO 6000.
FITTED = TimeConstants(
    floor_ns=3800,
    bandwidth_share=0.86,
    shuffle_bandwidth_share=0.30,
    compute_share=0.80,
    attention_compute_share=0.48,
    experts_compute_share=0.37,
    narrow_factor=0.76,
    collective_floor_ns=5000,
    link_share=0.68,
    pcie_floor_ns=2300,
    pcie_share=0.5,
)
ROOFLINE = TimeConstants(0, 1, 1, 1, 1, 1, 1, 0, 1, 0, math.inf)  # which no launch can beat
_FLOOR_ACROSS_NODES_NS = 20_000  # assumed


def launch_ns(demand: Demand, gpu: Gpu, constants: TimeConstants = FITTED) -> float:
    """A floor, plus the longest of its bytes, its FLOPs and its sending."""
    floor, longest, _ = launch_parts(demand, gpu, constants)
    return floor + longest


def launch_parts(demand: Demand, gpu: Gpu, constants: TimeConstants = FITTED) -> tuple[float, float, Resource]:
    """The floor, the rest, and what that rest waits for. A peak that is unknown costs no time."""
    floor, bandwidth, compute = constants.floor_ns, constants.bandwidth_share, constants.compute_share
    sending = 0.0
    match demand.kind:
        case "attention":
            compute = constants.attention_compute_share
        case "experts":
            compute = constants.experts_compute_share
        case "shuffle":
            bandwidth = constants.shuffle_bandwidth_share
        case "collective":
            floor, link_share = constants.collective_floor_ns, constants.link_share
            if gpu.has_only_pcie:
                ranks = min(demand.ranks, gpu.node_gpus)
                floor, link_share = ranks * constants.pcie_floor_ns, min(constants.pcie_share / ranks, link_share)
            sending = _ns(demand.sent_bytes, gpu.link_bytes_per_second, link_share)
            if (abroad := 1 - gpu.node_gpus / demand.ranks) > 0:
                floor = floor and max(floor, _FLOOR_ACROSS_NODES_NS)
                sent = demand.sent_bytes * abroad
                sending = max(sending, _ns(sent, gpu.network_bytes_per_second, constants.link_share))
    if (peak := gpu.peak_flops(demand.bits)) != gpu.flops_per_second:
        compute *= constants.narrow_factor
    moving = _ns(demand.weight_bytes + demand.other_bytes, gpu.bytes_per_second, bandwidth)
    computing = _ns(demand.flops, peak, compute)
    longest = max(moving, computing, sending)
    resource: Resource = "bandwidth" if longest == moving else "compute" if longest == computing else "interconnect"
    return demand.kernels * floor, longest, resource


def _ns(amount: float, peak: float | None, share: float) -> float:
    return 1e9 * amount / (peak * share) if peak else 0.0
