"""`ledgerprobe export`"""

import os
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ledgerprobe.cli.common import PATH, tell
from ledgerprobe.cli.telemetry import LAYER_SERIES, PROMETHEUS, SPAN_INTERVAL, listen_for_scrapes, settings_of
from ledgerprobe.errors import CheckFailed, InputError

if TYPE_CHECKING:
    from ledgerprobe.telemetry.exporting import Export

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_OLD_SECONDS = 3600


@click.command()
@click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN...")
@click.option("--otlp", metavar="URL", help="The collector. OTEL_* variables work too.")
@PROMETHEUS
@click.option("--follow", is_flag=True, help="Wait for the run, and send it as it grows, until SIGTERM or Ctrl-C.")
@click.option("--again", is_flag=True, help="Also send what this collector has already taken.")
@click.option("--as-now", is_flag=True, help="Send a copy that ends now, for a backend that refuses old data.")
@click.option(
    "--patience",
    type=click.FloatRange(min=0),
    default=30.0,
    metavar="SECONDS",
    help="Give up once the collector has taken nothing for this long.  [default: 30]",
)
@SPAN_INTERVAL
@LAYER_SERIES
def export(
    runs: tuple[Path, ...],
    otlp: str | None,
    prometheus: str | None,
    follow: bool,
    again: bool,
    as_now: bool,
    patience: float,
    span_interval: float | None,
    layer_series: int,
) -> None:
    """Send runs to an OpenTelemetry collector, from where the last export stopped, or serve them to Prometheus."""
    from ledgerprobe.telemetry.destinations import destinations
    from ledgerprobe.telemetry.exporting import Export
    from ledgerprobe.telemetry.progress import Progress

    if follow and as_now:
        raise InputError("--as-now: is for a run that is over, so not for --follow")
    stays = follow or prometheus is not None
    if stays:  # Threads inherit the mask, so it is set before any starts.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    collectors = destinations(otlp)
    if not collectors and prometheus is None:
        choices = "give --otlp URL or set OTEL_EXPORTER_OTLP_ENDPOINT, or give --prometheus HOST:PORT to be scraped"
        raise InputError(f"no collector is named; {choices}")
    directories = list({directory.resolve(): directory for directory in runs}.values())
    age_ns = 0 if follow else _age_ns(directories)
    settings = settings_of(span_interval, layer_series, age_ns if as_now else 0)
    endpoint = listen_for_scrapes(prometheus, layer_series)
    if endpoint:
        tell(f"serving metrics at {endpoint.url} until SIGTERM or Ctrl-C")

    def start(directory: Path) -> Export | None:
        progress = Progress(directory, copy=as_now)
        if endpoint:
            endpoint.serve(directory, live=follow, name=progress.run)
        if again:
            for collector in collectors.values():
                progress.forget(collector.label)
        return Export(directory, collectors, settings, progress, tell, live=follow) if collectors else None

    if stays:
        outcomes = [_conclude(export) for export in _follow(directories, start)]
    else:
        outcomes = [_conclude(_send(export, patience)) for export in map(start, directories) if export]
        if age_ns > _OLD_SECONDS * 1e9 and not as_now:
            ended = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time.time() - age_ns / 1e9))
            tell(f"the data is dated {ended}; --as-now sends a copy that ends now")
    advice = dict.fromkeys(filter(None, outcomes))
    if advice:
        raise CheckFailed(f"not all was sent: {'; '.join(advice)}")


def _age_ns(directories: Sequence[Path]) -> int:
    """The time since the last step of any run. It also checks each run before anything is sent."""
    from ledgerprobe.sources.ledgers import check_has_ranks
    from ledgerprobe.store.reader import read_run
    from ledgerprobe.telemetry.identity import has_a_clock, last_step_end_ns

    ends: list[int] = []
    for directory in directories:
        if directory.is_file():
            raise InputError(f"{directory}: is a file; make a run of a recording with `ledgerprobe import` first")
        run = read_run([directory], every_life=True)
        check_has_ranks(run)
        ends += (log.worker.started_ns + last_step_end_ns(log) for log in run.logs if has_a_clock(log))
    return time.time_ns() - max(ends) if ends else 0


def _send(export: "Export", patience: float) -> "Export":
    export.wait(lambda outbox: float("inf") if outbox.is_empty else outbox.answered_at + patience)
    return export


def _follow(directories: Sequence[Path], start: Callable[[Path], "Export | None"]) -> list["Export"]:
    """Starts each run once it is there, and waits to be stopped. A run that is only scraped has no export."""
    from ledgerprobe.sources.timing.summing import WindowSumming
    from ledgerprobe.store.directory import MANIFEST, check_run

    started: dict[Path, Export | None] = {}
    for directory in directories:
        if directory.is_file():
            raise InputError(f"{directory}: is a file, not a run directory")
        if os.path.exists(directory) and not os.access(directory, os.X_OK):
            check_run(directory)  # Its error says how to be let in.
        if not (directory / MANIFEST).exists():
            tell(f"{directory}: waiting for an engine to start the run")
    stopping = False
    while True:
        for path in directories:
            if path not in started and (path / MANIFEST).exists():
                started[path] = start(path)
                WindowSumming(path).start()  # An engine that no launcher started has nothing else to do this.
        exports = list(filter(None, started.values()))
        if stopping or any(export.failure for export in exports):
            break
        # Python's sigtimedwait reports a signal that never came if the process is suspended past its timeout.
        time.sleep(0.25)
        stopping = signal.sigtimedwait(_STOP_SIGNALS, 0) is not None
    since = time.monotonic()
    for export in exports:
        export.finish()
    for export in exports:
        export.close(since)
    return exports


def _conclude(export: "Export") -> str | None:
    """Returns what to do about anything that is unsent."""
    unsent, sent = export.unsent(), export.sent()
    if not sent and not unsent:
        tell(f"{export.directory}: nothing new to send; --again sends it all")
    if sent:
        tell(f"{export.directory}: sent {sent}")
        tell("sent means taken by the collector; if a backend behind it drops data, only their logs say so")
    for line in unsent:
        tell(f"{export.directory}: {line}")
    if export.progress.problem:
        tell(export.progress.problem)
    return (export.final_refusal() or "the same command sends the rest") if unsent else None
