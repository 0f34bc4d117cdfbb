"""A digest of the kernels that a rank's start-up fixed."""

import hashlib
import json
from collections import Counter

from ledgerprobe.ledger.ledger import KernelUse
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.program import serving_graphs


def fingerprint(kernels: Counter[KernelUse], log: RankLog) -> str | None:
    # Terms stay out, so that better attribution rules leave a run's fingerprint alone.
    launches: Counter[str] = Counter()
    for kernel, count in kernels.items():
        launches[json.dumps([kernel.name, kernel.code, kernel.dtypes])] += count
    compiled = log.startup.cache.kernels if log.startup and log.startup.cache else ()
    graphs = sorted({graph.digest for graph in serving_graphs(log.graphs)})
    if graphs and not any(observation.during_startup for observation in log.observations.values()):
        launches.clear()  # they are of served steps, which follow the traffic
    if not (launches or compiled or graphs):
        return None
    return hashlib.sha256(json.dumps([sorted(launches.items()), compiled, graphs]).encode()).hexdigest()[:16]
