"""A rank's ledger as metric readings: sums since it started, over every step."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ledgerprobe.hardware.gpus import peak_bytes_per_second
from ledgerprobe.ledger.figures import BYTE_COLUMNS, COLUMNS
from ledgerprobe.ledger.steps import PhaseSums
from ledgerprobe.sources.live.step_times import unobserved_times
from ledgerprobe.sources.running import RunningLedger, Sums
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import PHASES, Phase
from ledgerprobe.telemetry import names
from ledgerprobe.telemetry.identity import Value
from ledgerprobe.telemetry.names import Metric
from ledgerprobe.telemetry.spans import startup_stages

Labels = tuple[tuple[str, Value], ...]

_OF_PHASES = {
    "steps": names.STEPS,
    "wall_ns": names.STEP_TIME,
    "device_time_ns": names.STEP_DEVICE_TIME,
    "device_steps": names.DEVICE_STEPS,
    "tokens": names.STEP_TOKENS,
    "padded_tokens": names.STEP_PADDED_TOKENS,
    "requests": names.STEP_REQUESTS,
    "context_tokens": names.STEP_CONTEXT,
    "observed_steps": names.PROBE_OBSERVED,
}
_OF_THE_DEVICE = (names.DEVICE_BUSY, names.DEVICE_GAPS, names.DEVICE_IDLE)
_OF_TERMS = {
    "kernels": names.KERNELS,
    "graph_kernels": names.GRAPH_KERNELS,
    "host_launches": names.HOST_LAUNCHES,
    "copies": names.COPIES,
    "dram_bytes": names.DRAM_TRAFFIC,
    "flops": names.FLOPS,
    "device_ns": names.KERNEL_TIME,
    "waiting_ns": names.WAITING_TIME,
    "copy_ns": names.COPY_TIME,
}
_OF_LAYERS = {"kernels": names.LAYER_KERNELS, "flops": names.LAYER_FLOPS, "device_ns": names.LAYER_KERNEL_TIME}
# Room is kept for phases and figures that come later, since regrouping layers would break every series.
SERIES_PER_LAYER = (len(_OF_LAYERS) + 1) * len(PHASES)


class Reading(NamedTuple):
    metric: Metric
    labels: Labels
    value: float | None  # None is unknown, and is not sent.


def readings(ledger: RunningLedger, layer_series: int, exact: bool) -> Iterator[Reading]:
    """At most `layer_series` of them are by layer."""
    sums, groups = ledger.update(exact), layer_series // SERIES_PER_LAYER
    together = math.ceil(sums.layers / groups) if groups else 0
    yield from _of_phases(ledger.phases)
    yield from _of_device(ledger)
    yield from _of_terms(sums)
    if together:
        yield from _of_layers(sums, together)
    yield from _of_bases(sums)
    yield from _of_checks(ledger, sums)
    yield from _of_rank(ledger, together or None)
    yield from _of_probe(ledger.log)


def _of_phases(phases: dict[Phase, PhaseSums]) -> Iterator[Reading]:
    for phase, sums in phases.items():
        for field, metric in _OF_PHASES.items():
            yield Reading(metric, ((names.PHASE, phase),), getattr(sums, field))


def _of_device(ledger: RunningLedger) -> Iterator[Reading]:
    """A recording has the gaps between kernels too. A live run has those between steps, unless it slowed them."""
    for phase, sums in ledger.phases.items():
        values: tuple[int | None, ...] = (None, None, None)
        if sums.busy_ns is not None:
            values = (sums.busy_ns, sums.steps, sums.idle_ns)
        elif times := unobserved_times(ledger.log, phase):
            values = (sums.device_time_ns, times.gaps, times.idle_ns)
        for metric, value in zip(_OF_THE_DEVICE, values, strict=True):
            yield Reading(metric, ((names.PHASE, phase),), value)


def _of_terms(sums: Sums) -> Iterator[Reading]:
    for (phase, terms), figures in sums.by_terms.items():
        labels = ((names.PHASE, phase), (names.TERMS, "+".join(terms)))
        for column, metric in _OF_TERMS.items():
            yield Reading(metric, labels, figures.get(column))
        yield Reading(names.TERM_BANDWIDTH, labels, figures.bytes_per_second)
        for column in BYTE_COLUMNS:
            yield Reading(names.TRAFFIC, (*labels, (names.OPERAND, column.removesuffix("_bytes"))), figures.get(column))


def _of_layers(sums: Sums, together: int) -> Iterator[Reading]:
    for (phase, layer), figures in sums.by_layer(together).items():
        if layer is not None:
            labels = ((names.PHASE, phase), (names.LAYER, layer))
            yield Reading(names.LAYER_TRAFFIC, labels, figures.bytes)
            for column, metric in _OF_LAYERS.items():
                yield Reading(metric, labels, figures.get(column))


def _of_bases(sums: Sums) -> Iterator[Reading]:
    """A basis is no label of the counters: when it changed, the whole sum would move to a new series."""
    for phase, figures in sums.by_phase().items():
        if figures.bytes:
            exact_bytes = sum(map(figures.exact_part, BYTE_COLUMNS))
            yield Reading(names.PROBE_COVERAGE, ((names.PHASE, phase),), exact_bytes / figures.bytes)
        for column in COLUMNS:
            if column in figures.basis or column in figures.partial:
                basis = ((names.FIGURE_BASIS, figures.basis.get(column)), (names.PARTIAL, column in figures.partial))
                yield Reading(names.BASIS_INFO, ((names.PHASE, phase), (names.FIGURE, column), *basis), 1)


def _of_checks(ledger: RunningLedger, sums: Sums) -> Iterator[Reading]:
    by_phase = sums.by_phase()
    for phase, phase_sums in ledger.phases.items():
        failed = {doubt.check for doubt in by_phase[phase].doubts}
        for name in sorted({*ledger.checked_in(phase_sums), *failed}):
            yield Reading(names.CHECK_HOLDS, ((names.PHASE, phase), (names.CHECK, name)), int(name not in failed))


def _of_rank(ledger: RunningLedger, layers_per_series: int | None) -> Iterator[Reading]:
    log, startup = ledger.log, ledger.log.startup
    facts = {
        names.FINGERPRINT: ledger.rank.fingerprint,
        names.CACHE_KEY: startup.cache.key if startup and startup.cache else None,
        names.GRAPH_MODE: startup.settings.get("cudagraph_mode") if startup else None,
        names.LAYERS_PER_SERIES: layers_per_series,
    }
    yield Reading(names.RANK_INFO, tuple(facts.items()), 1)
    yield Reading(names.PEAK_BANDWIDTH, (), peak_bytes_per_second(log.worker.device))
    if startup:
        yield Reading(names.KV_CAPACITY, (), startup.kv_cache_tokens)
        stages = startup_stages(startup)
        for stage, length in {**stages, "other": max(startup.wall_ns - sum(stages.values()), 0)}.items():
            yield Reading(names.STARTUP_TIME, ((names.STAGE, stage),), length)
    if ledger.rank.late_compiles is not None:
        yield Reading(names.LATE_COMPILES, (), len(log.late_compiles))
        yield Reading(names.LATE_COMPILE_TIME, (), sum(late.wall_ns for late in log.late_compiles))


def _of_probe(log: RankLog) -> Iterator[Reading]:
    yield Reading(names.PROBE_DROPS, ((names.LOST, "damaged_records"),), log.damaged_records)
    overhead = log.overhead
    if overhead:
        for activity in ("counting", "observing", "writing", "kernel_timing"):
            yield Reading(names.PROBE_TIME, ((names.ACTIVITY, activity),), getattr(overhead, f"{activity}_ns"))
        yield Reading(names.PROBE_DROPS, ((names.LOST, "observations"),), overhead.skipped_observations)
        yield Reading(names.PROBE_DROPS, ((names.LOST, "steps"),), overhead.dropped_steps)
