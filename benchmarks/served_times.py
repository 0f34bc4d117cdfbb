"""Holds the latencies that `size` predicts against those of real servers.

    python benchmarks/served_times.py PACKAGE [--fit]

PACKAGE is the folder `aiconfigurator_core` of NVIDIA's aiconfigurator 0.12.0 (Apache-2.0). Its silicon_sample.csv has
the mean TTFT and TPOT of servers under a fixed number of clients, and it has the models' configs.

The servers are split in two by their set-up, so that no set-up is in both halves at different loads. `--fit` finds the
fixed time of a request on one half. Without it, the errors are those of the other half. They are medians, and
`expected` is the share of the servers that are within the expected error.
"""

import argparse
import csv
import itertools
import re
import statistics
import zlib
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.analysis.capacity.config_replica import ConfigReplica
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.mixed_steps import MixedSteps
from ledgerprobe.analysis.capacity.replica import Speculation
from ledgerprobe.analysis.capacity.serving import FIXED_MS, FIXED_STEPS_WITH_EXPERTS, ServingReplica
from ledgerprobe.analysis.capacity.workload import Workload
from ledgerprobe.analysis.results.size import ExpectedErrors
from ledgerprobe.hardware.gpus import find_gpu
from ledgerprobe.model.architecture import read_architecture
from ledgerprobe.model.parallelism import Parallelism, spread
from ledgerprobe.sources.config.reader import read_config

SAME_SHAPE = {
    "deepseek-ai/DeepSeek-R1": "deepseek-ai/DeepSeek-V3",
    "meta-llama/Llama-3.1-70B": "meta-llama/Meta-Llama-3.1-70B",
}
SET_UP = ("backend", "model_path", "system", "precision", "tp_size", "attention_dp_size", "moe_ep_size")
FEWEST_SHOWN = 40


class Predicted(NamedTuple):
    row: dict
    clients: int
    has_experts: bool
    ttft_ms: float
    tpot_ms: float

    @property
    def errors(self):
        row = self.row
        return self.ttft_ms / float(row["silicon_ttft_ms"]) - 1, self.tpot_ms / float(row["silicon_tpot_ms"]) - 1


def is_fitted_on(row):
    return zlib.crc32(" ".join(row[name] for name in SET_UP).encode()) % 2 == 0


@cache
def shard(path, weight_dtype, ranks):
    """The file does not say the cache's dtype. Servers of quantised weights mostly quantise it too."""
    return read_architecture(read_config(path), ranks, weight_dtype, "fp8" if weight_dtype else None)


@cache
def serving_of(path, dtype, parallelism, system, prompt, answer):
    replica = ConfigReplica(spread(partial(shard, path, dtype), parallelism), parallelism, Speculation())
    workload = Workload(prompt, answer, concurrency=1)
    return ServingReplica(MixedSteps(replica, Machine(find_gpu(system)), workload.context), workload, "together")


def predicted(package, row):
    """Raises ValueError, with the cause, for a measurement that cannot be predicted."""
    tp, pp, dp, ep, batch = (
        int(float(row[name] or 1)) or 1
        for name in ("tp_size", "pp_size", "attention_dp_size", "moe_ep_size", "batch_size")
    )
    model = SAME_SHAPE.get(row["model_path"], row["model_path"])
    path = package / f"model_configs/{model.replace('/', '--')}_config.json"
    if not path.exists():
        raise ValueError("no config")
    if (parallelism := Parallelism.of(tp, ep, pp)).groups != dp:
        raise ValueError("experts split, not dealt out, among copies of attention")
    # gpt-oss and Kimi have 4-bit experts by their own configs.
    keeps_own = "gpt-oss" in model or row["precision"] in ("int4", "bf16")
    dtype = None if keeps_own else row["precision"].replace("fp4", "nvfp4")
    serving = serving_of(str(path), dtype, parallelism, row["system"], int(row["isl"]), int(row["osl"]))
    if batch > serving.limits["memory"]:
        raise ValueError("more requests than fit")
    ttft, tpot = (serving.serve(batch).mean_ms[name] for name in ("ttft", "tpot"))
    return Predicted(row, batch, bool(serving.steps.replica.traits.experts), ttft, tpot)


def fit(servers):
    def median_error(constants):
        more_ms, more_steps = constants[0] - FIXED_MS, constants[1] - FIXED_STEPS_WITH_EXPERTS
        errors = []
        for server in servers:
            more = more_ms + (more_steps * server.tpot_ms if server.has_experts else 0)
            errors.append(abs(server._replace(ttft_ms=server.ttft_ms + more).errors[0]))
        return statistics.median(errors)

    best = min(itertools.product(range(0, 55, 5), range(11)), key=median_error)
    print(f"{best[0]} ms, and {best[1]} steps with experts, leave a median error of {median_error(best):.0%} in TTFT")


def print_errors(servers):
    errors, expected = defaultdict(list), ExpectedErrors()
    for server in servers:
        row, load = server.row, "at up to 4 clients" if server.clients <= 4 else "at more clients"
        model = "models with experts" if server.has_experts else "models that are dense"
        for kind in ("all", load, model, f"by {row['backend']}", f"on {row['system']}", row["model_path"]):
            errors[kind].append(server.errors)
    print(f"{'':<36}{'servers':>8}{'TTFT':>7}{'bias':>7}{'expected':>10}{'TPOT':>7}{'bias':>7}{'expected':>10}")
    for kind, pairs in sorted(errors.items(), key=lambda item: ("/" in item[0], item[0])):
        if len(pairs) >= FEWEST_SHOWN or kind == "all":
            line = f"{kind:<36}{len(pairs):>8}"
            for own, most in zip(zip(*pairs, strict=True), (expected.ttft, expected.tpot), strict=True):
                within = statistics.fmean(abs(error) <= most for error in own)
                line += f"{statistics.median(map(abs, own)):>7.1%}{statistics.median(own):>+7.0%}{within:>10.0%}"
            print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    with (arguments.package / "systems/silicon_sample.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["mode"] == "agg" and is_fitted_on(row) == arguments.fit]
    servers, skipped = [], Counter()
    for row in rows:
        try:
            servers.append(predicted(arguments.package, row))
        except ValueError as error:
            skipped[re.sub(r"\d+", "N", str(error))] += 1
    if arguments.fit:
        fit(servers)
    print_errors(servers)
    for cause, count in skipped.items():
        print(f"left out, {count}: {cause}")


if __name__ == "__main__":
    main()
