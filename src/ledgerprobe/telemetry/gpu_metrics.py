"""The counters of a rank's GPU as metric readings. They are the whole device's, so ranks that share it repeat them."""

from collections.abc import Iterator

from ledgerprobe.analysis.report.gpu_use import token_share
from ledgerprobe.sources.running import RunningLedger
from ledgerprobe.telemetry import names
from ledgerprobe.telemetry.metrics import Reading


def gpu_readings(ledger: RunningLedger, time_ns: float, is_all_read: bool) -> Iterator[Reading]:
    """That time counts from the worker's start. A rank that is idle goes on counting, and one that ended does not."""
    if ledger.has_ended:
        time_ns = min(time_ns, ledger.log.latest_ns)
    sums = ledger.counters.until(time_ns, is_last=ledger.has_ended and is_all_read)
    if sums is None:
        return
    labels = ((names.GPU, ledger.log.worker.device_uuid),)
    if sums.millijoules:
        yield Reading(names.GPU_ENERGY, labels, sums.millijoules / 1000)
        yield Reading(names.GPU_ENERGY_TIME, labels, sums.energy_ns)
        yield Reading(names.GPU_TOKEN_SHARE, labels, token_share(ledger.rank))
    if sums.dram_bytes:
        yield Reading(names.GPU_TRAFFIC, labels, sums.dram_bytes)
        yield Reading(names.GPU_TRAFFIC_TIME, labels, sums.dram_ns)
