"""What a rank's windows of `--kernel-timing` have shown: their sums, and the windows that are yet to be summed."""

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from pathlib import Path

from ledgerprobe.store.directory import timed_sums_path, window_numbers
from ledgerprobe.store.records.timed_sums import Sightings, TimedSums, TimedTotals, one_of_each_topic
from ledgerprobe.store.records.timing import WINDOWS_KEPT, Window
from ledgerprobe.store.sums_file import SumsFile, inside


class TimedLog:
    def __init__(self, stream: Path | None = None, keeps_history: bool = True) -> None:
        self.stream = stream
        self.version = 0  # It rises with every change.
        self.waiting: list[int] = []  # the numbers of windows that are in files of their own
        self.of_earlier_release: deque[Window] = deque(maxlen=WINDOWS_KEPT)
        self.sightings: dict[int, Sightings] = {}  # by observation. They are of the whole run, even in a window of it.
        self.warnings: tuple[str, ...] = ()
        self.spans: deque[TimedSums] = deque(maxlen=None if keeps_history else WINDOWS_KEPT)
        self._file = SumsFile(timed_sums_path(stream), TimedSums) if stream else None
        self._unread: deque[TimedSums] = deque()
        self.totals = TimedTotals()
        self.last_number = self._windows = self._refused = 0
        self._last_start_ns = -1

    def find_windows(self, names: Iterable[str]) -> None:
        """The sums are read after this, so that a window which is summed meanwhile is in one or the other."""
        self.waiting = window_numbers(self.stream, names) if self.stream else []

    def read_sums(self, checked: Callable[[TimedSums], TimedSums | None]) -> None:
        """`checked` gives None for a span whose observations are not read yet, and raises for a damaged one."""
        if self._file is None:
            return
        spans, replace_all = self._file.read_on()
        if replace_all:
            self._unread.clear()
            self._forget()
        self._unread += spans
        while self._unread:
            try:
                if (span := checked(self._unread[0])) is None:
                    return
                self.add(span)
            except (ValueError, KeyError):
                self._refused += 1
            self._unread.popleft()

    def add(self, span: TimedSums) -> None:
        """One that has been added before is left out."""
        if span.first_ns > self._last_start_ns:
            self._last_start_ns, self.last_number = span.first_ns, max(self.last_number, span.last_number)
            self._windows += span.windows
            self.spans.append(span)
            self.totals.add(span)
            for sightings in span.sightings:
                self.sightings.setdefault(sightings.observation, sightings)
            self.warnings = one_of_each_topic((*self.warnings, *span.warnings))
            self.version += 1

    @property
    def lost_windows(self) -> int:
        """Those that were removed before anything had summed them."""
        return max(self.last_number - self._windows - self.damaged_records, 0)

    @property
    def damaged_records(self) -> int:
        return self._refused + (self._file.damaged if self._file else 0)

    def single_steps(self) -> dict[int, TimedSums]:
        """By their start, the timed steps that have not been summed with others."""
        return {span.first_ns: span for span in self.spans if span.windows == 1 and span.steps}

    def between(self, since_ns: float, until_ns: float) -> "TimedLog":
        part = copy(self)
        singles = [span for span in self.spans if span.windows == 1 and since_ns <= span.first_ns < until_ns]
        older = inside((span for span in self.spans if span.windows > 1), since_ns, until_ns)
        part.spans = deque(sorted([*older, *singles], key=lambda span: span.first_ns))
        part.totals = TimedTotals(part.spans)
        return part

    def _forget(self) -> None:
        self.spans.clear()
        self.totals = TimedTotals()
        self.last_number = self._windows = self._refused = 0
        self._last_start_ns = -1
