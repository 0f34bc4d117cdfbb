"""Takes in the windows that are still in files of their own."""

from collections.abc import Iterator

import msgspec

from ledgerprobe.store.directory import window_path
from ledgerprobe.store.reader import RankLog, Run
from ledgerprobe.store.records.timed_sums import TimedSums
from ledgerprobe.store.records.timing import Window

_decode = msgspec.json.Decoder(Window).decode


def read_windows(run: Run) -> None:
    """Each is read once, so a follower can call this as often as it likes."""
    for log in run.logs:
        read_windows_of(log)


def read_windows_of(log: RankLog) -> None:
    for sums in new_sums(log):
        log.timed.add(sums)


def new_sums(log: RankLog) -> Iterator[TimedSums]:
    """Of each window that is not among the log's sums, in order. The caller adds each to the log."""
    timed = log.timed
    while timed.of_earlier_release:
        yield _sums_of(timed.of_earlier_release.popleft(), log)
    while timed.waiting and timed.stream:
        number = timed.waiting.pop(0)
        if number <= timed.last_number:
            continue
        path, sums = window_path(timed.stream, number), None
        try:
            window = _decode(path.read_bytes())
            if log.lacks_observations(run.observation for run in window.runs):
                return
            log.check_window(window)
            sums = _sums_of(window, log)
        except FileNotFoundError:
            pass
        except (msgspec.DecodeError, ValueError, KeyError, RecursionError):
            log.damaged_records += 1
            timed.last_number = number
            continue
        if sums and path.exists():
            yield sums
        else:  # Another process has summed it meanwhile.
            timed.read_sums(log.checked_sums)


def _sums_of(window: Window, log: RankLog) -> TimedSums:
    from ledgerprobe.sources.timing.window_sums import sums_of  # Most runs have no window, and need no trace reader.

    return sums_of(window, log)
