"""One run's metrics as they stand at a scrape."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import prometheus_client
from prometheus_client.utils import floatToGoString

from ledgerprobe.sources.running import RunningLedger
from ledgerprobe.sources.timing.windows import read_windows
from ledgerprobe.store.reader import RankLog, Run
from ledgerprobe.store.records.step import Phase
from ledgerprobe.telemetry import names
from ledgerprobe.telemetry.cumulative import BOUNDS_NS, RisingCounters, StepDurations, recorded_lengths, step_lengths
from ledgerprobe.telemetry.gpu_metrics import gpu_readings
from ledgerprobe.telemetry.identity import RankIdentity, last_step_end_ns, run_name
from ledgerprobe.telemetry.metrics import Labels, readings
from ledgerprobe.telemetry.names import Metric
from ledgerprobe.telemetry.prometheus.translation import labels_of, metric_name

# Prometheus makes the same of an OTLP resource.
_TARGET_INFO = Metric("target.info", "gauge", "", "Always 1; its labels say where the rank ran")
_BUCKETS = [*(floatToGoString(bound / 1e9) for bound in BOUNDS_NS), "+Inf"]  # type: ignore[no-untyped-call]
_REPLACED_RANK_SERVED_NS = 600 * 10**9  # Otherwise each restart would make every later scrape larger.
_Series = tuple[Metric, Labels]


class _Value(NamedTuple):
    suffix: str  # It ends the sample's name.
    number: float
    bucket: str | None = None


class _Stored:
    """What a scraper is known to have of one rank."""

    def __init__(self) -> None:
        self.series: set[_Series] = set()
        self.scraped_ns = 0


class Scrape:
    """All the ranks' samples, with each metric's together.

    With `starts_at_zero`, a counter's first sample is 0, or else its first steps would be in no rate. A scraper that
    times out stores nothing, so each scrape has that 0 again until one is confirmed.
    """

    def __init__(self, starts_at_zero: bool) -> None:
        self.starts_at_zero = starts_at_zero
        self.time_ns = time.time_ns()
        self.zeros: dict[_Stored, list[_Series]] = {}
        self._families: dict[Metric, prometheus_client.Metric] = {}

    def add(self, metric: Metric, suffix: str, labels: dict[str, str], value: float, seconds: float | None) -> None:
        if metric not in self._families:
            self._families[metric] = prometheus_client.Metric(metric_name(metric), metric.description, metric.kind)
        family = self._families[metric]
        family.add_sample(family.name + suffix, labels, value, seconds)

    def collect(self) -> Iterable[prometheus_client.Metric]:
        return self._families.values()

    def confirm(self) -> None:
        """The scraper got the answer in time."""
        for stored, series in self.zeros.items():
            stored.series.update(series)
            stored.scraped_ns = max(stored.scraped_ns, self.time_ns)


class ScrapedRun:
    def __init__(self, directory: Path, name: str, layer_series: int, live: bool) -> None:
        self._run = Run([directory])
        self._name = name
        self._layer_series = layer_series
        self._live = live
        self._ranks: dict[int, _ScrapedRank] = {}
        self._is_read = False

    def read(self) -> None:
        """Takes in what the engine has written since the last call. A stored run is read once."""
        if self._is_read:
            return
        for log, step in self._run.new_steps():
            self._rank(log).add_step(step.phase, step_lengths(log, step))
        read_windows(self._run)
        for log in self._run.logs:
            self._rank(log).count_recorded_steps()
        self._is_read = not self._live

    def add_to(self, scrape: Scrape) -> None:
        for rank in self._ranks.values():
            log = rank.ledger.log
            since_last_step_ns = scrape.time_ns - log.worker.started_ns - last_step_end_ns(log)
            is_gone = self._live and log.replaced_in_life is not None and since_last_step_ns > _REPLACED_RANK_SERVED_NS
            if (log.startup or rank.ledger.phases) and not is_gone:
                rank.add_to(scrape)

    def _rank(self, log: RankLog) -> "_ScrapedRank":
        if log.serial not in self._ranks:
            source = RankIdentity(log, run_name(log, self._name), log.worker.started_ns)
            self._ranks[log.serial] = _ScrapedRank(source, self._layer_series, self._live)
        return self._ranks[log.serial]


class _ScrapedRank:
    def __init__(self, source: RankIdentity, layer_series: int, live: bool) -> None:
        self.ledger = RunningLedger(source.log)
        self._durations: dict[tuple[Metric, Phase], StepDurations] = defaultdict(StepDurations)
        self._source = source
        self._layer_series = layer_series
        self._live = live
        self._counters = RisingCounters()
        self._recorded_steps = 0
        self._stored = _Stored()

    def add_step(self, phase: Phase, lengths: dict[Metric, int]) -> None:
        for metric, length_ns in lengths.items():
            self._durations[metric, phase].add(length_ns)

    def count_recorded_steps(self) -> None:
        steps = self.ledger.log.traced_steps
        for step in steps[self._recorded_steps :]:
            if step.form == "step" and step.wall_ns is not None:
                self.add_step(step.batch.phase, recorded_lengths(step.wall_ns))
        self._recorded_steps = len(steps)

    def add_to(self, scrape: Scrape) -> None:
        shared = labels_of(self._source.attributes)
        zero_seconds = self._zero_ns(scrape.time_ns) / 1e9
        zeros = []
        for metric, labels, values in self._series():
            is_zero = scrape.starts_at_zero and metric.kind != "gauge" and (metric, labels) not in self._stored.series
            if is_zero:
                zeros.append((metric, labels))
            of_series = labels_of(dict(labels)) | shared
            for value in values:
                of_sample = of_series | {"le": value.bucket} if value.bucket else of_series
                if is_zero:
                    scrape.add(metric, value.suffix, of_sample, 0, zero_seconds)
                else:
                    scrape.add(metric, value.suffix, of_sample, value.number, None)
        if scrape.starts_at_zero:
            scrape.zeros[self._stored] = zeros

    def _zero_ns(self, now_ns: int) -> int:
        """When the counters that are new had not yet begun. Dated now, a 0 would crowd their past into one rate."""
        if self._stored.scraped_ns:
            return self._stored.scraped_ns
        if self._live:
            return min(self._source.origin_ns, now_ns)
        first_ns, last_ns = self.ledger.log.span_ns or (0, 0)
        return now_ns - (last_ns - first_ns)  # A stored run counts as having just ended.

    def _series(self) -> Iterator[tuple[Metric, Labels, list[_Value]]]:
        is_over = self.ledger.log.has_ended or not self._live
        of_gpu = gpu_readings(self.ledger, self.ledger.log.latest_ns if is_over else math.inf, is_over)
        for reading in (*readings(self.ledger, self._layer_series, exact=is_over), *of_gpu):
            if reading.value is not None:
                suffix = "_total" if reading.metric.kind == "counter" else ""
                yield reading.metric, reading.labels, [_Value(suffix, self._counters.value_of(reading))]
        for (metric, phase), durations in self._durations.items():
            buckets = zip(_BUCKETS, accumulate(durations.counts), strict=True)
            values = [_Value("_bucket", steps, bucket) for bucket, steps in buckets]
            values += [_Value("_count", sum(durations.counts)), _Value("_sum", durations.sum_ns / 1e9)]
            yield metric, ((names.PHASE, phase),), values
        yield _TARGET_INFO, tuple(self._source.resource_attributes.items()), [_Value("", 1)]
