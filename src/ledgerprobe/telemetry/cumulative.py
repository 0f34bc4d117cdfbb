"""What a rank's metrics remember from one reading to the next, whether they are sent or scraped."""

from bisect import bisect_left

from ledgerprobe.sources.live.step_times import span_on_device
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import Step
from ledgerprobe.telemetry.metrics import Labels, Reading
from ledgerprobe.telemetry.names import STEP_DEVICE_DURATION, STEP_DURATION, Metric

BOUNDS_NS = [tenths * 10**power for power in range(5, 9) for tenths in (10, 15, 20, 30, 50, 70)] + [10**10]


class StepDurations:
    """A histogram. Its last bucket has no upper bound."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_NS) + 1)
        self.sum_ns = 0

    def add(self, wall_ns: int) -> None:
        self.counts[bisect_left(BOUNDS_NS, wall_ns)] += 1
        self.sum_ns += wall_ns


def step_lengths(log: RankLog, step: Step) -> dict[Metric, int]:
    """What a live step adds to each histogram."""
    if on_device := span_on_device(log, step):
        return {STEP_DURATION: step.wall_ns, STEP_DEVICE_DURATION: on_device.ns}
    return {STEP_DURATION: step.wall_ns}


def recorded_lengths(wall_ns: int) -> dict[Metric, int]:
    """A recording has only the device's clock."""
    return {STEP_DURATION: wall_ns, STEP_DEVICE_DURATION: wall_ns}


class RisingCounters:
    """A revised estimate can lower a sum, and Prometheus would take any fall for a restart from 0."""

    def __init__(self) -> None:
        self._highest: dict[tuple[Metric, Labels], float] = {}

    def is_new(self, reading: Reading) -> bool:
        return reading.metric.kind == "counter" and reading[:2] not in self._highest

    def value_of(self, reading: Reading) -> float:
        """In the metric's unit. The reading must be known."""
        metric, labels, value = reading
        assert value is not None
        if metric.kind == "counter":
            value = self._highest[metric, labels] = max(value, self._highest.get((metric, labels), 0))
        return value / 1e9 if metric.unit == "s" else value
