"""Whether the fleets that `size` finds on its small sample hold under a long run of other arrivals.

    python benchmarks/size_holds.py CONFIG...

Each fleet is simulated again with 20,000 requests from another seed. This tests the search and the sample, and says
nothing of the step times.
"""

import dataclasses
import itertools
import statistics
import sys
from functools import cache, partial

from ledgerprobe.analysis.capacity.config_replica import replicas_to_try
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.replica import Speculation
from ledgerprobe.analysis.capacity.serving import ServingReplica
from ledgerprobe.analysis.capacity.sizing import search
from ledgerprobe.analysis.capacity.workload import Workload
from ledgerprobe.hardware.gpus import find_gpu
from ledgerprobe.model.architecture import read_architecture
from ledgerprobe.sources.config.reader import read_config

# At these rates a fleet has many replicas, so rounding up adds little room.
WORKLOADS = (
    Workload(4000, 500, 200, ttft_ms=1000, tpot_ms=30),
    Workload(1000, 200, 1000, ttft_ms=300, tpot_ms=50, spread=0.8),
    Workload(6000, 1000, 300, ttft_ms=2000, prefix_hit_rate=0.8),
    Workload(2000, 300, 300, ttft_ms=1000, tpot_ms=40, spread=0.5, percentile=99),
)


def main(paths):
    worst, errors = [], {"ttft": [], "tpot": []}
    for path, workload in itertools.product(paths, WORKLOADS):
        families = replicas_to_try(cache(partial(read_architecture, read_config(path))), Speculation(), (), (), ())
        fleets, _ = search(families, Machine(find_gpu("H100")), workload, ("together", "apart"), wanted=2)
        longer = dataclasses.replace(workload, sample=20_000, seed=1)
        for pool in {pool for fleet in fleets for pool in fleet if pool}:
            again = ServingReplica(pool.serving.steps, longer, pool.serving.role).serve(pool.load)
            worst.append(1 / min(again.margins.values()))
            for name, mean_ms in again.mean_ms.items():
                errors[name].append(pool.served.mean_ms[name] / mean_ms - 1)
    held = sum(share <= 1 for share in worst)
    print(f"{held} of {len(worst)} pools meet their targets, and the worst takes {max(worst):.2f} times a target")
    for name, own in errors.items():
        median, bias = statistics.median(map(abs, own)), statistics.median(own)
        print(f"the sample's mean {name.upper()} is off by a median of {median:.1%}, with a bias of {bias:+.1%}")


if __name__ == "__main__":
    main(sys.argv[1:])
