"""Exports one run directory, stored or growing, from a thread. The engine only ever writes to its files."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

from ledgerprobe.render.text import plural
from ledgerprobe.sources.timing.windows import read_windows, read_windows_of
from ledgerprobe.store.reader import RankLog, Run
from ledgerprobe.store.records.step import Step
from ledgerprobe.telemetry.destinations import Destination, Signal
from ledgerprobe.telemetry.feeds import ExportSettings, Feed, Ledgers, MetricFeed, TraceFeed
from ledgerprobe.telemetry.outbox import Outbox
from ledgerprobe.telemetry.progress import Progress
from ledgerprobe.telemetry.sender import TOO_OLD

_EXIT_SECONDS = 4.0  # All is then over within 5 s.
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 5.0  # Waking costs more than reading does.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000  # Steps are many small tuples, and form no cycles.
_NOUNS = {"traces": "trace", "metrics": "metric reading"}


class _Reader:
    """Shows a run to its feeds, and stands still while one of them has no room."""

    def __init__(self, directory: Path, feeds: list[Feed]) -> None:
        self.feeds = feeds
        self.is_read = self.done = False
        self.run = Run([directory])
        self._round: Iterator[None] | None = None

    @property
    def is_paused(self) -> bool:
        return self._round is not None

    def advance(self, live: bool) -> None:
        if self.done or any(feed.outbox.is_full for feed in self.feeds):
            return
        self._round = self._round or self._read(live)
        for _ in self._round:
            if any(feed.outbox.is_full for feed in self.feeds):
                return
        self._round = None

    def _read(self, live: bool) -> Iterator[None]:
        for log, steps in _new_batches(self.run):
            read_windows_of(log)
            for feed in self.feeds:
                yield from self._while_ours(feed, feed.take(log, steps))
        self.is_read = not live
        read_windows(self.run)
        for log in self.run.logs:
            for feed in self.feeds:
                yield from self._while_ours(feed, feed.caught_up(log, live))
        self.done = not live

    def _while_ours(self, feed: Feed, work: Iterator[None]) -> Iterator[None]:
        """During a pause, the feed may have been handed to another reader."""
        if feed not in self.feeds:
            return
        for _ in work:
            yield
            if feed not in self.feeds:
                return


def _new_batches(run: Run) -> Iterator[tuple[RankLog, list[Step]]]:
    """Steps as they were written together. After each batch, the log's sums stand at its last step."""
    for _, pairs in groupby(run.new_steps(), lambda pair: pair[0].serial):
        batch: list[Step] = []
        for log, step in pairs:
            batch.append(step)
            if step.start_ns + step.wall_ns >= log.latest_ns:
                yield log, batch
                batch = []
        if batch:  # These are the samples of a roll-up.
            yield log, batch


class Export:
    """It follows the run until `finish` is called, unless `live` is false."""

    def __init__(
        self,
        directory: Path,
        destinations: dict[Signal, Destination],
        settings: ExportSettings,
        progress: Progress,
        tell: Callable[[str], None],
        live: bool,
    ) -> None:
        self.directory = directory
        self.progress = progress
        self.failure: Exception | None = None
        self._tell, self._told = tell, set[object]()
        self._live, self._stopped = live, False
        self._poll_seconds = min(max(settings.metric_interval_ns / 6e9, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
        self._wake = threading.Event()
        self._feeds: dict[Signal, Feed] = {}
        ledgers = Ledgers()
        for signal, destination in destinations.items():
            outbox = Outbox(destination, progress, self._wake_if_paused)
            kind = MetricFeed if signal == "metrics" else TraceFeed
            feed = self._feeds[signal] = kind(outbox, progress, settings, ledgers)
            if isinstance(feed, MetricFeed):
                feed.links_traces = "traces" in destinations
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        self._readers = [_Reader(directory, list(self._feeds.values()))]
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Send the rest without delay. `wait` for it."""
        self._live = False
        self._wake.set()

    def close(self, since: float | None = None) -> None:
        """Finish, within a few seconds."""
        deadline = (since or time.monotonic()) + _EXIT_SECONDS
        self.finish()
        self.wait(lambda _: deadline)

    def wait(self, deadline: Callable[[Outbox], float]) -> None:
        """Waits until each signal is sent, or is past its deadline."""

        def is_pending(feed: Feed) -> bool:
            return not self._is_over(feed) and time.monotonic() < deadline(feed.outbox)

        try:
            while any(map(is_pending, self._feeds.values())):
                time.sleep(0.02)
        finally:
            self._stopped = True
            for feed in self._feeds.values():
                feed.outbox.stop()
        self._tell_of_warnings()

    @property
    def whole_run(self) -> Run | None:
        """The run, if all of it has been read."""
        return next((reader.run for reader in self._readers if reader.is_read), None)

    def sent(self) -> str | None:
        counts = [plural(feed.outbox.sent, _NOUNS[signal]) for signal, feed in self._feeds.items() if feed.outbox.sent]
        return " and ".join(counts) or None

    def unsent(self) -> list[str]:
        """One line for each signal that is incomplete."""
        lines = []
        for signal, feed in self._feeds.items():
            outbox, all_read = feed.outbox, self._reader_of(feed).done
            missing = outbox.queued - outbox.sent
            if missing or not all_read:
                what = plural(missing, _NOUNS[signal]) if missing else signal
                if missing and not all_read:
                    what += " and the rest of the run's"
                cause = self.failure or outbox.error or outbox.refusal or "no answer in time"
                lines.append(f"not sent to {outbox.destination.label}: {what} ({cause})")
        return lines

    def final_refusal(self) -> str | None:
        """What to tell the user, if sending the rest again would not help."""
        incomplete = [feed.outbox for feed in self._feeds.values() if feed.outbox.sent < feed.outbox.queued]
        refusals = [outbox.refusal for outbox in incomplete if outbox.refusal and not outbox.error]
        final = [refusal for refusal in refusals if refusal.failure != "misconfigured"]
        if not final or len(final) < len(incomplete):
            return None
        if any(TOO_OLD.search(str(refusal)) for refusal in final):
            return "the backend takes no data this old; `ledgerprobe export --as-now` sends a copy that ends now"
        return "the collector refused the data itself; its log may say why"

    def _reader_of(self, feed: Feed) -> _Reader:
        return next(reader for reader in self._readers if feed in reader.feeds)

    def _is_over(self, feed: Feed) -> bool:
        return (self._reader_of(feed).done or self.failure is not None) and feed.outbox.is_empty

    def _wake_if_paused(self) -> None:
        if any(reader.is_paused for reader in self._readers):
            self._wake.set()

    def _follow(self) -> None:
        try:
            while not (self._stopped or all(reader.done for reader in self._readers)):
                self._wake.clear()
                live = self._live
                for reader in self._readers:
                    reader.advance(live)
                self._part_ways()
                if live:
                    self._tell_of_trouble()
                if live == self._live:
                    self._wake.wait(self._poll_seconds if live else 0.05)
        except Exception as error:
            self.failure = error
            if self._live:
                self._tell(f"the export stopped; the engine and its run are unaffected ({error})")

    def _part_ways(self) -> None:
        """A signal whose collector is stuck gets a reader of its own, so as not to hold up the other."""
        shared = self._readers[0]
        stuck = [feed for feed in shared.feeds if feed.outbox.is_full and feed.outbox.error]
        flowing = [feed for feed in shared.feeds if not feed.outbox.error and feed.outbox.is_empty]
        if stuck and flowing and not shared.done:
            self._readers.append(_Reader(self.directory, stuck))
            shared.feeds = flowing

    def _tell_of_trouble(self) -> None:
        for feed in self._feeds.values():
            outbox = feed.outbox
            for error, outlook in ((outbox.error, "still trying"), (outbox.refusal, "going on with the rest")):
                if error:
                    self._tell_once((outbox, error.failure), f"{outbox.destination.label}: {error}; {outlook}")
        self._tell_of_warnings()

    def _tell_of_warnings(self) -> None:
        for feed in self._feeds.values():
            outbox = feed.outbox
            if outbox.warning:
                self._tell_once((outbox, "warning"), f"{outbox.destination.label} warns: {outbox.warning}")

    def _tell_once(self, topic: object, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._tell(message)
