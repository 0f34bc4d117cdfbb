"""Narrows a run to the steps between two times."""

import math
import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from ledgerprobe.errors import InputError
from ledgerprobe.store.history import start_of
from ledgerprobe.store.reader import RankLog, Run
from ledgerprobe.store.records.model import FIRST_CALENDAR_NS, Worker

_UNIT_NS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "min": 60 * 10**9, "h": 3600 * 10**9, "d": 86_400 * 10**9}
_PART = r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*(ms|s|min|m|h|d)\s*"
Edges = tuple[str | None, str | None]  # since and until, as the user typed them


class Window(NamedTuple):
    """Its edges count from the run's start. None is open."""

    since_ns: int | None = None
    until_ns: int | None = None

    @property
    def edges(self) -> tuple[float, float]:
        since_ns = -math.inf if self.since_ns is None else self.since_ns
        return since_ns, math.inf if self.until_ns is None else self.until_ns

    def holds(self, time_ns: int) -> bool:
        return self.edges[0] <= time_ns < self.edges[1]


class _Stretch(NamedTuple):
    """The time of an interval that is kept only as totals, from the run's start."""

    first_ns: int
    last_ns: int

    @property
    def middle_ns(self) -> int:
        return (self.first_ns + self.last_ns) // 2

    def is_cut_by(self, window: Window) -> bool:
        return any(self.first_ns < edge < self.last_ns for edge in window.edges)


class TimeAxis(NamedTuple):
    """Where a run lies in time. A live run starts with its first worker, and a recording with its first step."""

    origin_ns: int  # since the epoch
    length_ns: int  # to the end of the last step
    window: Window = Window()  # that its steps are from, which may differ from the one asked for
    warnings: tuple[str, ...] = ()  # where the window is not just what was asked for
    is_narrowed: bool = False  # A window was asked for, though it may hold every step.

    @property
    def has_dates(self) -> bool:
        return self.origin_ns >= FIRST_CALENDAR_NS

    def time_of(self, worker: Worker, start_ns: int) -> int:
        """From the run's start, for a time that counts from a worker's."""
        return worker.started_ns + start_ns - self.origin_ns


def time_axis(run: Run) -> TimeAxis | None:
    """None for a plan or a summary, and for an engine that ran no step."""
    spans = [(log.worker, span) for log in run.ranks if (span := log.span_ns)]
    if not spans:
        return None
    origin_ns = min(worker.started_ns + (first if worker.source else 0) for worker, (first, _) in spans)
    return TimeAxis(origin_ns, max(worker.started_ns + last for worker, (_, last) in spans) - origin_ns)


def narrow(run: Run, since: str | None, until: str | None) -> TimeAxis | None:
    """The run forgets the steps outside these times."""
    axis, name = time_axis(run), run.directories[0]
    if since is None and until is None:
        return axis
    if axis is None:
        raise InputError(f"{name}: has no steps in time, so it has no windows")
    asked = Window(*(None if text is None else moment(text, axis) for text in (since, until)))
    if asked.edges[0] >= asked.edges[1]:
        raise InputError(f"the window from {since} to {until} ends before it begins")
    intervals = [each for log in run.ranks for each in _intervals(log, axis)]
    window = asked
    for log in run.ranks:
        if _is_empty(log, axis, window):  # although the engine may have run then
            window = _around(window, [each for each in _intervals(log, axis) if each.is_cut_by(window)])
    notes = tuple(f"rank {log.rank}: {note}" for log in run.ranks for note in _coarse_edges(log, axis, asked, window))
    first_ns = min(axis.time_of(log.worker, span[0]) for log in run.ranks if (span := log.span_ns))
    run.keep_between(*(axis.origin_ns + edge for edge in window.edges))
    if not any(log.span_ns for log in run.ranks):
        cause = notes[0] if notes else f"its steps ran from {seconds(first_ns)} to {seconds(axis.length_ns)}"
        raise InputError(f"{name}: has no step in that window: {cause}")
    return axis._replace(window=_covered(window, intervals), warnings=notes, is_narrowed=True)


def edges_of(window: str) -> Edges:
    """From SINCE..UNTIL, of which either may be left out."""
    since, dots, until = window.partition("..")
    if not dots:
        raise InputError(f"{window!r} is not a window; give two times as in 5m..6m, or one as in ..5m or -5m..")
    return since.strip() or None, until.strip() or None


def seconds(time_ns: float) -> str:
    """As `--since` takes it."""
    return f"{time_ns / 1e9:.3f}".rstrip("0").rstrip(".") + "s"


def moment(text: str, axis: TimeAxis) -> int:
    plain = text.strip().lower()
    if match := re.fullmatch(rf"([-+]?)((?:{_PART})+|0)", plain):
        length_ns = round(sum(float(number) * _UNIT_NS[unit] for number, unit in re.findall(_PART, match[2])))
        return axis.length_ns - length_ns if match[1] == "-" else length_ns
    try:
        if "-" not in plain[1:]:  # Python would read the number 20260101 as a date
            raise ValueError(text)
        date = datetime.fromisoformat(plain.upper().replace("Z", "+00:00"))
        date_ns = round(date.timestamp() * 1e6) * 1000
    except (ValueError, OverflowError, OSError):
        forms = "90s or 5m from the run's start, -5m from its end, or a date such as 2026-01-31T14:05Z"
        raise InputError(f"{text!r} is not a time; give {forms}") from None
    if not axis.has_dates:
        raise InputError(f"{text}: the recording's clock has no dates; give a time from its start, such as 2s")
    return date_ns - axis.origin_ns


def _intervals(log: RankLog, axis: TimeAxis) -> list[_Stretch]:
    own = log.history.intervals if log.history else []
    return [
        _Stretch(axis.time_of(log.worker, start_of(each)), axis.time_of(log.worker, each.latest_ns)) for each in own
    ]


def _is_empty(log: RankLog, axis: TimeAxis, window: Window) -> bool:
    since_ns, until_ns = (edge - axis.time_of(log.worker, 0) for edge in window.edges)
    return log.history is not None and not log.history.between(since_ns, until_ns).step_count


def _around(window: Window, intervals: list[_Stretch]) -> Window:
    since_ns, until_ns = window
    for each in intervals:
        since_ns = None if since_ns is None else min(since_ns, each.first_ns)
        until_ns = None if until_ns is None else max(until_ns, each.last_ns)
    return Window(since_ns, until_ns)


def _covered(window: Window, intervals: list[_Stretch]) -> Window:
    """The time whose steps it takes: an edge that cuts an interval moves to one of that interval's ends."""
    since_ns, until_ns = window
    cut = [each for each in intervals if each.is_cut_by(window)]
    for each in cut:
        if since_ns is not None and each.middle_ns < since_ns < each.last_ns:
            since_ns = each.last_ns
        if until_ns is not None and each.first_ns < until_ns <= each.middle_ns:
            until_ns = each.first_ns
    return _around(Window(since_ns, until_ns), [each for each in cut if window.holds(each.middle_ns)])


def _coarse_edges(log: RankLog, axis: TimeAxis, asked: Window, taken: Window) -> Iterator[str]:
    for each in _intervals(log, axis):
        if each.is_cut_by(asked):
            yield (
                f"the steps from {seconds(each.first_ns)} to {seconds(each.last_ns)} are kept only as totals, "
                f"so the window takes {'all' if taken.holds(each.middle_ns) else 'none'} of them"
            )
    if log.overhead and log.overhead.dropped_steps:
        yield f"{log.overhead.dropped_steps:,} steps are missing from the run, and may have been in this window"
