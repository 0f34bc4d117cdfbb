"""One eager step of the small model at each of several batches, for the probe and for Nsight Compute."""

from pathlib import Path

from gpu_check import BATCHES
from ledgerprobe import CacheLayer, Probe
from ledgerprobe.probe.selfcheck.model import HEADS, HIDDEN, LAYERS
from ledgerprobe.probe.selfcheck.runs import WARM_UP_STEPS, Trial

_SIZE = HIDDEN // HEADS
_CACHES = [CacheLayer(f"layers.{at}", 2 * HIDDEN * 2, 0, None, HEADS, HEADS, _SIZE, _SIZE) for at in range(LAYERS)]


def record_ledgers(directory: Path) -> None:
    """Kernel timing tells how many kernels each launch is."""
    for batch in BATCHES:
        trial, run = Trial("eager", batch), directory / f"batch-{batch}"
        with Probe(trial.model, run, caches=_CACHES, engine="gpu-check", kernel_timing=True) as probe:
            for _ in range(WARM_UP_STEPS):
                trial.run(trial.prepare(), probe)


def run_for_counters(_directory: Path) -> None:
    for batch in BATCHES:
        Trial("eager", batch).run_for_counters()
