"""Panels that set the GPUs' own counters beside the ledger."""

from grafana_foundation_sdk.builders import timeseries
from parts import graph, grouped, label, legend, query, rate, select

from ledgerprobe.telemetry import names as n

WHOLE_DEVICE = "Measured on the whole device, other processes included, in all phases and with idle time."
_RANK = (n.RUN, n.RANK, n.LIFE)
_ON_RANK = f"on ({', '.join(map(label, _RANK))})"


def _per_second(amount: n.Metric, time: n.Metric) -> str:
    """For each rank, over the time in which its GPU could be read."""
    by = (*_RANK, n.MODEL, n.GPU)
    return f"({rate(amount, *by, phased=False)} / ({rate(time, *by, phased=False)} > 0))"


def gpu_panels() -> list[timeseries.Panel]:
    measured, watts = _per_second(n.GPU_TRAFFIC, n.GPU_TRAFFIC_TIME), _per_second(n.GPU_ENERGY, n.GPU_ENERGY_TIME)
    its_gpu = grouped("group", (*_RANK, n.GPU), measured)
    derived = f"{rate(n.TRAFFIC, *_RANK, phased=False)} * {_ON_RANK} group_left ({label(n.GPU)}) {its_gpu}"
    share = grouped("max", _RANK, select(n.GPU_TOKEN_SHARE, phased=False))
    tokens = f"{rate(n.STEP_TOKENS, *_RANK, n.MODEL, phased=False)} * {_ON_RANK} group_left () {share}"
    # Both sums are over the ranks that know both, and a GPU that ranks share is counted once.
    all_watts = grouped("sum", (n.MODEL,), grouped("max", (n.MODEL, n.GPU), f"{watts} and {_ON_RANK} {share}"))
    all_tokens = grouped("sum", (n.MODEL,), f"{tokens} and {_ON_RANK} {watts}")
    return [
        graph(
            "DRAM traffic beside the ledger's",
            f"{WHOLE_DEVICE} The ledger's bytes are derived from operands, for the chosen ranks on that GPU.",
            "Bps",
            query(grouped("max", (n.GPU,), measured), f"measured {legend(n.GPU)}"),
            query(grouped("sum", (n.GPU,), derived), f"ledger {legend(n.GPU)}"),
        ),
        graph(
            "Energy per token",
            f"{WHOLE_DEVICE} Tokens include those of prompts.",
            "joule",
            query(f"{all_watts} / ({all_tokens} > 0)", legend(n.MODEL)),
        ),
    ]
