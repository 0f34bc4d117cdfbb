"""`ledgerprobe top`"""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ledgerprobe.cli.common import PATH
from ledgerprobe.errors import InputError
from ledgerprobe.store.records.step import PHASES, Phase

if TYPE_CHECKING:
    from ledgerprobe.analysis.recent import RecentRank
    from ledgerprobe.analysis.results.top import TopResult
    from ledgerprobe.analysis.top_result import Choice


@click.command()
@click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN...")
@click.option("--by", type=click.Choice(["term", "layer"]), default="term", show_default=True)
@click.option("--phase", type=click.Choice(PHASES), help="[default: decode]")
@click.option("--rank", type=int, metavar="N", help="[default: the first that runs]")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=2.0,
    metavar="SECONDS",
    help="[default: 2]",
)
@click.option("--once", is_flag=True, help="Print one frame, as when the output is not a terminal.")
def top(runs: tuple[Path, ...], by: str, phase: Phase | None, rank: int | None, interval: float, once: bool) -> None:
    """Watch the ledger of a running engine."""
    from ledgerprobe.analysis.recent import RecentRank
    from ledgerprobe.analysis.top_result import Choice, top_result
    from ledgerprobe.render import terminal
    from ledgerprobe.render.tables.top import top_sections
    from ledgerprobe.sources.running import RunningLedger
    from ledgerprobe.sources.timing.windows import read_windows
    from ledgerprobe.store.reader import Run

    if not interval > 0:
        raise InputError("--interval: expected a number of seconds")
    run, choice, known = Run(runs, every_life=False), Choice(rank, phase, by), dict[int, RecentRank]()

    def read() -> list[RecentRank]:
        deque(run.new_steps(), maxlen=0)
        read_windows(run)
        known.update({log.serial: RecentRank(RunningLedger(log)) for log in run.ranks if log.serial not in known})
        return [known[log.serial] for log in run.ranks]

    ranks, watching = read(), sys.stdout.isatty() and not once
    ended = ranks and all(each.ledger.is_closed for each in ranks)
    if rank is not None and all(log.rank != rank for log in run.ranks) and (ended or not watching):
        raise InputError(f"{runs[0]}: has no rank {rank}")
    if watching:
        with suppress(KeyboardInterrupt):
            _watch(read, choice, interval)
        return
    if not ended:
        top_result(ranks, choice)  # Rates need two readings.
        time.sleep(interval)
    terminal.show(top_sections(top_result(read(), choice)))


def _watch(read: Callable[[], list["RecentRank"]], choice: "Choice", interval: float) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    from ledgerprobe.analysis.top_result import top_result
    from ledgerprobe.render import terminal
    from ledgerprobe.render.tables.top import KEYS, top_sections

    output = terminal.console()

    def frame(result: "TopResult | None", fewer_rows: int = 0) -> Group:
        return Group(*terminal.renderables(top_sections(result, fewer_rows), output.width), Text(KEYS, "dim"))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The terminal must be put back.
    with _keyboard() as keyboard, Live(console=output, screen=True, auto_refresh=False) as screen:
        while True:
            ranks = read()
            result = top_result(ranks, choice)
            excess = len(output.render_lines(frame(result))) - output.height
            screen.update(frame(result, max(excess, 0)), refresh=True)
            for source in select.select(keyboard, [], [], interval)[0]:
                for key in os.read(source, 64).decode(errors="replace").lower() or "q":
                    if key == "q":
                        return
                    choice.press(key, ranks)


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Yields standard input, which then gives each key at once; or nothing, if it is not a terminal."""
    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
