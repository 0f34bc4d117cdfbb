"""What a GPU's own counters showed over time. The launcher keeps one file of it for each GPU."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.store.records.model import Worker
from ledgerprobe.store.sums_file import SumsFile

READ_EVERY_NS = 10**9
MOST_BYTES = 1_000_000
_PLAIN_NAME = re.compile(r"[\w-]{1,100}", re.ASCII)
_LARGEST = 10**29  # No sum gets there, and a far larger number would overflow a float.


class CounterSpan(NamedTuple):
    """Its times are the machine's uptime, which no change of the calendar moves."""

    first_ns: int
    latest_ns: int
    millijoules: int = 0
    energy_ns: int = 0  # the part of the span that `millijoules` covers
    dram_bytes: int = 0
    dram_ns: int = 0  # the part that `dram_bytes` covers


def joined(spans: Sequence[CounterSpan]) -> CounterSpan:
    firsts, latests, *amounts = zip(*spans, strict=True)
    return CounterSpan(min(firsts), max(latests), *map(sum, amounts))


def counters_file(run: Path, worker: Worker) -> SumsFile[CounterSpan] | None:
    """Ranks that share a GPU share its file. None where the worker is on no real GPU."""
    if worker.emulated or not (worker.device_uuid and worker.start_mark):
        return None
    name = f"counters-{worker.start_mark.boot}-{worker.device_uuid}"
    return SumsFile(run / f"{name}.jsonl", CounterSpan) if _PLAIN_NAME.fullmatch(name) else None


def read_spans(run: Path, worker: Worker) -> list[CounterSpan]:
    with suppress(OSError):
        if file := counters_file(run, worker):
            return file.read_on()[0]
    return []


def spans_within(spans: Iterable[CounterSpan], since_ns: float, until_ns: float) -> Iterator[CounterSpan]:
    """Only whole spans are taken, so that none brings in start-up's work. No moment is taken twice."""
    for span in spans:
        if since_ns <= span.first_ns and span.latest_ns <= until_ns and _is_possible(span):
            since_ns = span.latest_ns
            yield span


def _is_possible(span: CounterSpan) -> bool:
    is_in_range = min(span) >= 0 and max(span) < _LARGEST
    return is_in_range and max(span.energy_ns, span.dram_ns, 1) <= span.latest_ns - span.first_ns
