"""The sums of a GPU's counters since a rank's first step, kept up to date while its run grows."""

from bisect import bisect_right
from contextlib import suppress

from ledgerprobe.store.gpu_counters import CounterSpan, counters_file, joined, spans_within
from ledgerprobe.store.reader import RankLog


class RunningCounters:
    def __init__(self, log: RankLog) -> None:
        self._log = log
        self._file = counters_file(log.directory, log.worker)
        self._uncounted: list[CounterSpan] = []
        self._sums: CounterSpan | None = None
        self._ended_ns: float | None = None

    def until(self, time_ns: float, is_last: bool) -> CounterSpan | None:
        """That time counts from the worker's start. The sums only grow, although the file joins its old spans."""
        mark, served = self._log.worker.start_mark, self._log.span_ns
        if not (self._file and mark and served) or time_ns == self._ended_ns:
            return self._sums
        with suppress(OSError):
            added, replaces = self._file.read_on()
            self._uncounted = added if replaces else self._uncounted + added
        until_ns = mark.uptime_ns + time_ns
        due = bisect_right(self._uncounted, until_ns, key=lambda span: span.latest_ns)
        since_ns = self._sums.latest_ns if self._sums else mark.uptime_ns + served[0]
        spans = list(spans_within(self._uncounted[:due], since_ns, until_ns))
        del self._uncounted[:due]
        if is_last:  # Each start of an engine would otherwise keep the spans of all the later ones.
            self._file, self._uncounted = counters_file(self._log.directory, self._log.worker), []
            self._ended_ns = time_ns
        if spans:
            self._sums = joined([self._sums, *spans] if self._sums else spans)
        return self._sums
