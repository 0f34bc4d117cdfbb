"""Reads one GPU's energy and DRAM traffic through NVML."""

import time
from typing import Any, NamedTuple

import pynvml

from ledgerprobe.store.gpu_counters import CounterSpan

_LONGEST_READING_NS = 250 * 10**6  # Of a slower one, nobody knows which moment it shows.
_TRANSFERS_A_CYCLE = 2


class _Reading(NamedTuple):
    """None could not be read."""

    time_ns: int
    millijoules: int | None
    peak_bytes_per_second: int | None  # It is given only if GPM took its sample.


class NvmlGpu:
    """Raises NVMLError if NVML does not offer the whole of that GPU."""

    def __init__(self, uuid: str) -> None:
        pynvml.nvmlInit()
        self._device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        if self._is_partitioned():  # Its counters would be mostly those of other people's partitions.
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._samples = self._new_samples()  # The older of the two comes first.
        self._previous: _Reading | None = None

    def read(self) -> CounterSpan | None:
        """What the GPU did since the last call, if any of that is known."""
        started_ns = time.monotonic_ns()
        peak, millijoules = self._take_sample(), self._millijoules()
        ended_ns = time.monotonic_ns()
        before, now = self._previous, _Reading((started_ns + ended_ns) // 2, millijoules, peak)
        self._previous = now if ended_ns - started_ns <= _LONGEST_READING_NS else None
        if before is None or self._previous is None:
            return None
        span, length_ns = CounterSpan(before.time_ns, now.time_ns), now.time_ns - before.time_ns
        # A counter that fell was reset, and one that stood still does not work.
        if before.millijoules and millijoules and millijoules > before.millijoules:
            span = span._replace(millijoules=millijoules - before.millijoules, energy_ns=length_ns)
        # If the memory's clock changed, there is no one peak of which the utilisation is a share.
        share = self._dram_share() if peak == before.peak_bytes_per_second and peak else None
        if peak and share is not None:
            span = span._replace(dram_bytes=round(share * peak * length_ns / 1e9), dram_ns=length_ns)
        return span if span.energy_ns or span.dram_ns else None

    def _is_partitioned(self) -> bool:
        try:
            mode, _pending = pynvml.nvmlDeviceGetMigMode(self._device)
        except pynvml.NVMLError:  # A GPU that has no MIG refuses the question.
            return False
        return bool(mode == pynvml.NVML_DEVICE_MIG_ENABLE)

    def _new_samples(self) -> list[Any]:
        try:
            if pynvml.nvmlGpmQueryDeviceSupport(self._device).isSupportedDevice:
                return [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        except pynvml.NVMLError:
            pass
        return []

    def _take_sample(self) -> int | None:
        """Returns the memory's peak at its present clock."""
        if not self._samples:
            return None
        self._samples.reverse()
        try:
            pynvml.nvmlGpmSampleGet(self._device, self._samples[1])
            megahertz: int = pynvml.nvmlDeviceGetClockInfo(self._device, pynvml.NVML_CLOCK_MEM)
            bits: int = pynvml.nvmlDeviceGetMemoryBusWidth(self._device)
        except pynvml.NVMLError:
            return None
        return megahertz * 10**6 * _TRANSFERS_A_CYCLE * bits // 8

    def _millijoules(self) -> int | None:
        try:
            return int(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._device))
        except pynvml.NVMLError:
            return None

    def _dram_share(self) -> float | None:
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        request.sample1, request.sample2 = self._samples
        metric = request.metrics[0]
        metric.metricId = pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL
        try:
            pynvml.nvmlGpmMetricsGet(request)
        except pynvml.NVMLError:
            return None
        is_valid = metric.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= metric.value <= 100
        return metric.value / 100 if is_valid else None
