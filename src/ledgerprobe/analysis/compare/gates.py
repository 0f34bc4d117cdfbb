"""The checks behind `diff --fail-on`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ledgerprobe.analysis.compare.coverage import why_bytes_are_not_comparable
from ledgerprobe.analysis.compare.diff import Diff, RankDiff
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.checks import Check
from ledgerprobe.ledger.figures import BYTE_COLUMNS, error_of_difference, total
from ledgerprobe.ledger.ledger import Ledger

_ERROR_WORTH_SHOWING = 0.005  # per cent


class Gate(NamedTuple):
    measure: str
    percent: float = 0.0


def parse_gate(text: str) -> Gate:
    if text == "kernels":
        return Gate(text)
    measure, _, limit = text.partition("=")
    try:
        percent = float(limit.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if measure not in ("bytes", "time") or not 0 <= percent < math.inf:
        raise InputError(f"--fail-on {text}: expected kernels, bytes=PCT or time=PCT")
    return Gate(measure, percent)


def failures(diff: Diff, gate: Gate) -> Iterator[str]:
    """A gate that cannot be checked fails: passing it would hide a regression."""
    for path in diff.damaged_files:
        yield f"{gate.measure} could not be compared: {path} is damaged, and may be of the latest engine"
    for rank in diff.ranks:
        yield from (f"rank {rank.rank}: {gate.measure} could not be compared: {cause}" for cause in rank.unplaced)
        for side, ledger in (("A", rank.before), ("B", rank.after)):
            if failed := _failed_check(ledger, gate):
                yield f"rank {rank.rank}: {gate.measure} could not be compared: in {side}, {failed.in_words}"
    if gate.measure == "kernels":
        if diff.lone_ranks or not all(rank.same_fingerprint for rank in diff.ranks):
            yield "the kernels are not the same"
        return
    for number in diff.lone_ranks:
        yield f"rank {number}: {gate.measure} could not be compared, as only one run has this rank"
    check = _bytes_failures if gate.measure == "bytes" else _time_failures
    for rank in diff.ranks:
        yield from (f"rank {rank.rank}: {failure}" for failure in check(rank, gate.percent))


def _failed_check(ledger: Ledger, gate: Gate) -> Check | None:
    """Any check bears on the bytes. Only some do on the launches, and on the time."""
    if gate.measure == "bytes":
        return ledger.failed_check()
    bearing = ("passes", "device") if gate.measure == "kernels" else ("speed",)
    return next((check for check in ledger.checks if not check.holds and check.name in bearing), None)


def left_out(diff: Diff, gates: list[Gate]) -> list[str]:
    """What a gate on bytes passed without seeing."""
    if all(gate.measure != "bytes" for gate in gates):
        return []
    return list(dict.fromkeys(gap for rank in diff.ranks for gap in rank.gaps_in_steps()))


def _bytes_failures(rank: RankDiff, most_percent: float) -> Iterator[str]:
    has_decode = any("decode" in side.phases for side in (rank.before, rank.after))
    if not rank.steps:
        yield "bytes could not be compared"
    elif has_decode and all(step.shape.phase != "decode" for step in rank.steps):
        yield "decode bytes could not be compared, as the runs share no such step"
    for step in rank.steps:
        old, new, phase = total(step.before).bytes, total(step.after).bytes, step.shape.phase
        if (cause := why_bytes_are_not_comparable(step)) or not (old and new):
            yield f"{phase} bytes could not be compared: {cause or 'none are known'}"
            continue
        percent = 100 * (new / old - 1)
        error = 100 * error_of_difference(total(step.before), total(step.after), *BYTE_COLUMNS) / old
        if percent - error > most_percent:
            sampled = f" (±{error:.2f}% from sampling)" if error >= _ERROR_WORTH_SHOWING else ""
            yield f"{phase} bytes grew by {percent:.2f}%{sampled}, over {most_percent:g}%"


def _time_failures(rank: RankDiff, most_percent: float) -> Iterator[str]:
    if rank.time is None or (rank.time.noise_percent is None and rank.time.basis == "measured"):
        yield "time could not be compared"
    elif rank.time.percent > max(most_percent, rank.time.noise_percent or 0):
        yield f"decode time grew by {rank.time.percent:.1f}%, over {most_percent:g}%"
