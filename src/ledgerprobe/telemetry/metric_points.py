"""Turns one rank's successive readings into cumulative points that Prometheus can take a rate of."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as sdk

from ledgerprobe.store.records.step import Phase
from ledgerprobe.telemetry import names
from ledgerprobe.telemetry.cumulative import BOUNDS_NS, RisingCounters, StepDurations
from ledgerprobe.telemetry.identity import SCOPE, RankIdentity, sendable, sendable_number
from ledgerprobe.telemetry.metrics import Reading
from ledgerprobe.telemetry.names import Metric
from ledgerprobe.telemetry.outbox import REQUEST_SIZE
from ledgerprobe.telemetry.spans import span_id

MILLISECOND = 10**6  # Prometheus tells no finer times apart.
_CUMULATIVE = sdk.AggregationTemporality.CUMULATIVE
_Point = tuple[Metric, sdk.NumberDataPoint | sdk.HistogramDataPoint]


class RankSeries:
    def __init__(self, source: RankIdentity, start_ns: int, resumed: bool) -> None:
        self._source = source
        self._start_ns = start_ns
        self._resumed = resumed  # If so, a series that is new to us may not be new to the backend.
        self._counters = RisingCounters()
        self._durations: dict[tuple[Metric, Phase], StepDurations] = defaultdict(StepDurations)
        self._durations_sent: set[tuple[Metric, Phase]] = set()
        self._exemplars: dict[tuple[Metric, Phase], Exemplar] = {}

    def add_step(self, phase: Phase, lengths: dict[Metric, int]) -> None:
        for metric, length_ns in lengths.items():
            self._durations[metric, phase].add(length_ns)

    def link_trace(self, phase: Phase, trace_id: int, end_ns: int, lengths: dict[Metric, int]) -> None:
        for metric, length_ns in lengths.items():
            self._exemplars[metric, phase] = Exemplar({}, length_ns / 1e9, end_ns, span_id(trace_id), trace_id)

    def requests(self, readings: Iterable[Reading], previous_ns: int, time_ns: int) -> list[sdk.ResourceMetrics]:
        """A new counter is first sent as 0 at `previous_ns`, or else its first steps would be in no rate."""
        shared = sendable(self._source.attributes)
        zeros: list[_Point] = []
        current: list[_Point] = []
        for reading in readings:
            if reading.value is None:
                continue
            metric, attributes = reading.metric, shared | sendable(dict(reading.labels))
            if self._counters.is_new(reading):
                zeros.append((metric, self._number(attributes, 0.0 if metric.unit == "s" else 0, previous_ns)))
            current.append((metric, self._number(attributes, self._counters.value_of(reading), time_ns)))
        for (metric, phase), durations in self._durations.items():
            attributes = shared | {names.PHASE: phase}
            if (metric, phase) not in self._durations_sent:
                zeros.append((metric, self._histogram(attributes, StepDurations(), None, previous_ns)))
            exemplar = self._exemplars.pop((metric, phase), None)
            current.append((metric, self._histogram(attributes, durations, exemplar, time_ns)))
        if self._resumed:
            zeros = []
        self._resumed, self._durations_sent = False, set(self._durations)
        return self._in_requests(zeros) + self._in_requests(current)

    def _number(self, attributes: dict[str, Any], value: float, time_ns: int) -> sdk.NumberDataPoint:
        return sdk.NumberDataPoint(attributes, min(self._start_ns, time_ns), time_ns, sendable_number(value))

    def _histogram(
        self, attributes: dict[str, Any], durations: StepDurations, exemplar: Exemplar | None, time_ns: int
    ) -> sdk.HistogramDataPoint:
        unknown: Any = None  # The encoder leaves such a field out.
        return sdk.HistogramDataPoint(
            attributes,
            start_time_unix_nano=min(self._start_ns, time_ns),
            time_unix_nano=time_ns,
            count=sum(durations.counts),
            sum=durations.sum_ns / 1e9,
            bucket_counts=tuple(durations.counts),
            explicit_bounds=[bound / 1e9 for bound in BOUNDS_NS],
            min=unknown,
            max=unknown,
            exemplars=[exemplar] if exemplar else [],
        )

    def _in_requests(self, points: list[_Point]) -> list[sdk.ResourceMetrics]:
        requests = []
        for first in range(0, len(points), REQUEST_SIZE):
            by_metric = defaultdict(list)
            for metric, point in points[first : first + REQUEST_SIZE]:
                by_metric[metric].append(point)
            metrics = [_with_points(metric, own) for metric, own in by_metric.items()]
            requests.append(sdk.ResourceMetrics(self._source.resource, [sdk.ScopeMetrics(SCOPE, metrics, "")], ""))
        return requests


def count_points(requests: list[sdk.ResourceMetrics]) -> int:
    return sum(len(metric.data.data_points) for request in requests for metric in request.scope_metrics[0].metrics)


def _with_points(metric: Metric, points: list[Any]) -> sdk.Metric:
    data: sdk.Sum | sdk.Gauge | sdk.Histogram
    if metric.kind == "counter":
        data = sdk.Sum(points, _CUMULATIVE, is_monotonic=True)
    elif metric.kind == "gauge":
        data = sdk.Gauge(points)
    else:
        data = sdk.Histogram(points, _CUMULATIVE)
    return sdk.Metric(metric.name, metric.description, metric.unit, data)
