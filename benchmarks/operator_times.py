"""Fits the time model's constants on one GPU's measured operators, and gives its errors on any GPU's.

    python benchmarks/operator_times.py TABLES [--fit h100_sxm] [SYSTEM...]

It needs pandas, pyarrow and scipy. The times were measured by NVIDIA's aiconfigurator project (Apache-2.0), whose
package holds them: TABLES is `aiconfigurator_core/systems/data`, or a folder of files named SYSTEM.TABLE.parquet.
Each measurement is put through the same walk and the same function as a budget is.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import pandas
from scipy.optimize import minimize

from ledgerprobe.analysis.capacity.demands import demand_of, traits_of_model
from ledgerprobe.hardware.gpus import Gpu, find_gpu
from ledgerprobe.hardware.launch_time import FITTED, ROOFLINE, TimeConstants, launch_ns
from ledgerprobe.model.architecture import Architecture
from ledgerprobe.model.dtypes import DTYPE_BYTES
from ledgerprobe.model.parallelism import Parallelism
from ledgerprobe.model.parts import FeedForward, Mixer, Precision, Product
from ledgerprobe.sources.config.reference_ledger import reference_ledger

PLAIN, FP8, NVFP4, MXFP4 = Precision(2), Precision(1, 1), DTYPE_BYTES["nvfp4"], DTYPE_BYTES["mxfp4"]
PRECISIONS = {
    "bfloat16": PLAIN, "float16": PLAIN, "fp8": FP8, "fp8_block": FP8, "nvfp4": Precision(NVFP4, NVFP4),
    "int4_wo": Precision(DTYPE_BYTES["int4"]), "w4a16_mxfp4": Precision(MXFP4), "w4a8_mxfp4_mxfp8": Precision(MXFP4, 1),
}  # fmt: skip
ROWS_OF_EACH_KIND = 6000  # drawn at random, always the same
OUTLIER_FROM = 0.15  # a larger error pulls less and less on the fit, since some kernels are simply slow


class Measurement(NamedTuple):
    demands: list
    gpu: Gpu
    time_ns: float
    is_typical: bool  # of a size that serving a real model has


def demands(keep, phase, batch, context=1, *, mixer=None, part=None, head=None, hidden=1, kv_bytes=2, tp=1, ep=1):
    """Those launches of a one-layer model that the measurement covers."""
    layer = (mixer or Mixer("none"), part or FeedForward())
    model = Architecture(hidden, head or Product(1, 1, PLAIN), (layer,), 2, 2, kv_bytes, tp, expert_ranks=ep)
    traits = traits_of_model(model, Parallelism(max(tp, ep), ep))
    entries = reference_ledger(model, phase, batch, context, "typical")
    return [demand_of(entry, traits, batch) for entry in entries if entry.name.startswith(keep)]


def product(row):
    head = Product(row.k, row.n, PRECISIONS[row.gemm_dtype])
    return demands(("quantize", "lm_head"), "decode", row.m, head=head), min(row.n, row.k) >= 1024


def attention(row):
    """The measurement includes the write to the cache."""
    phase, context = "decode" if row.isl == 1 and row.step else "prefill", row.isl + row.step
    queries, window = row.num_heads * row.head_dim, getattr(row, "window_size", 0)
    mixer = Mixer(
        *("attention", (Product(1, 1, PLAIN),) * 2, queries, queries),
        cached=2 * row.num_key_value_heads * row.head_dim,
        window=int(window) if window > 0 else None,
        flops_per_pair=4 * queries,
    )
    kv_bytes = PRECISIONS[row.kv_cache_dtype].weight_bytes
    launches = demands("attention", phase, row.batch_size, context, mixer=mixer, kv_bytes=kv_bytes)
    return launches[1:-1], context >= 128  # without the products around it


def experts(row):
    """The measurement starts from the router's scores."""
    hidden, width, precision = row.hidden_size, row.inter_size // row.moe_tp_size, PRECISIONS[row.moe_dtype]
    part = FeedForward(
        gated=True,
        expert_products=(Product(hidden, 2 * width, precision), Product(width, hidden, precision)),
        router=Product(hidden, row.num_experts, PLAIN),
        experts=row.num_experts,
        experts_per_token=row.topk,
    )
    keep = ("mlp/top_k", "mlp/experts", "quantize")
    launches = demands(keep, "decode", row.num_tokens, part=part, hidden=hidden, ep=row.moe_ep_size)
    return launches, row.moe_ep_size * row.moe_tp_size <= 8


def all_reduce(row):
    launches = demands("vocab_embedding/all_reduce", "decode", 1, hidden=row.message_size, tp=row.num_gpus)
    return launches, row.message_size >= 4096


# Each kind's table, which rows, and their launches. Products with block scales and eager all-reduces were timed from
# Python with no graph, so that the host's time hides the device's.
KINDS = {
    "16-bit products": ("gemm", "gemm_dtype in ('bfloat16', 'float16')", product),
    "FP8 products": ("gemm", "gemm_dtype == 'fp8'", product),
    "FP4 products": ("gemm", "gemm_dtype == 'nvfp4'", product),
    "decode attention": ("generation_attention", "latency > 0", attention),
    "prefill attention": ("context_attention", "isl > 1", attention),
    "experts": ("moe", "latency > 0", experts),
    "all-reduce": ("custom_allreduce", "backend == 'vllm_graph'", all_reduce),
}
# Constants are fitted in this order, each on the kind of operator that shows it.
FITS = {
    "16-bit products": ("floor_ns", "bandwidth_share", "compute_share"),
    "FP8 products": ("narrow_factor", "shuffle_bandwidth_share"),
    "prefill attention": ("attention_compute_share",),
    "experts": ("experts_compute_share",),
    "all-reduce": ("collective_floor_ns", "link_share"),
}
# The speed of PCIe is the host's more than the GPU's, so its constants are fitted on every such host that ran vLLM.
PCIE_TABLES = {"l40s": ["0.22.0"], "rtx_pro_6000_server": ["0.19.0", "0.24.0"]}


def measurements(tables, system, kind, version="*"):
    table, wanted, launches_of = KINDS[kind]
    paths = [
        *tables.glob(f"{system}.{table}_perf.parquet"),
        *tables.glob(f"{system}/*/vllm/{version}/{table}_perf.parquet"),
    ]
    if not paths:
        return []
    rows = pandas.read_parquet(max(paths)).query(wanted)
    rows = rows.sample(min(len(rows), ROWS_OF_EACH_KIND), random_state=0)
    return [
        Measurement(found, find_gpu(system), 1e6 * row.latency, usual)
        for row in rows.itertuples()
        for found, usual in [launches_of(row)]
    ]


def ratios(measured, constants):
    return [sum(launch_ns(demand, each.gpu, constants) for demand in each.demands) / each.time_ns for each in measured]


def fitted(constants, names, measured):
    def having(logarithms):
        return constants._replace(**dict(zip(names, map(math.exp, logarithms), strict=True)))

    def loss(logarithms):
        errors = map(math.log, ratios(measured, having(logarithms)))
        return statistics.fmean(math.log1p((error / OUTLIER_FROM) ** 2) for error in errors)

    start = [math.log(getattr(constants, name)) for name in names]
    best = having(minimize(loss, start, method="Nelder-Mead", options={"xatol": 1e-3, "fatol": 1e-5}).x)
    return TimeConstants(*(float(f"{value:.2g}") for value in best))


def fit(tables, system):
    constants = TimeConstants(*(5000 if name.endswith("_ns") else 0.5 for name in TimeConstants._fields))
    for kind, names in FITS.items():
        if typical := [each for each in measurements(tables, system, kind) if each.is_typical]:
            constants = fitted(constants, names, typical)
        else:
            print(f"{system} has no table of {kind}, so the project's {' and '.join(names)} stays")
            constants = constants._replace(**{name: getattr(FITTED, name) for name in names})
    over_pcie = []
    for pcie_system, versions in PCIE_TABLES.items():
        for version in versions:
            over_pcie += [each for each in measurements(tables, pcie_system, "all-reduce", version) if each.is_typical]
    if not over_pcie:
        return constants._replace(pcie_floor_ns=FITTED.pcie_floor_ns, pcie_share=FITTED.pcie_share)
    return fitted(constants, ("pcie_floor_ns", "pcie_share"), over_pcie)


def print_errors(tables, system, constants):
    gpu = find_gpu(system)
    print(f"\n{gpu.name:<18}{'rows':>6}{'median':>8}{'bias':>7}{'9 in 10':>9}{'all sizes':>11}{'ceiling':>9}")
    for kind in KINDS:
        if measured := measurements(tables, system, kind):
            typical = [each for each in measured if each.is_typical]
            own, every, ceiling = (
                [ratio - 1 for ratio in ratios(rows, model)]
                for rows, model in ((typical, constants), (measured, constants), (typical, ROOFLINE))
            )
            median, of_all, of_ceiling = (statistics.median(map(abs, errors)) for errors in (own, every, ceiling))
            worst = statistics.quantiles(map(abs, own), n=10)[-1]
            print(
                f"{kind:<18}{len(typical):>6}{median:>8.1%}{statistics.median(own):>+7.0%}{worst:>9.0%}"
                f"{of_all:>11.1%}{of_ceiling:>9.0%}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--fit", metavar="SYSTEM", help="fit on this one; otherwise the project's constants are used")
    parser.add_argument("systems", nargs="*", metavar="SYSTEM", help="such as b200_sxm or l40s")
    arguments = parser.parse_intermixed_args()
    for system in filter(None, (arguments.fit, *arguments.systems)):
        if not (find_gpu(system) and any(arguments.tables.glob(f"{system}*"))):
            parser.error(f"{system} is no known GPU with tables in {arguments.tables}")
    constants = fit(arguments.tables, arguments.fit) if arguments.fit else FITTED
    print(constants)
    for system in arguments.systems:
        print_errors(arguments.tables, system, constants)


if __name__ == "__main__":
    main()
