"""The checks behind `diff --fail-on`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ledgerprobe.analysis.diff import Diff
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.figures import total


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
    if gate.measure == "kernels":
        if not diff.same_kernels:
            yield "the kernels are not the same"
        return
    if not diff.ranks:
        yield f"{gate.measure} could not be compared"
    for rank in diff.ranks:
        if gate.measure == "bytes":
            totals = {step.shape.phase: (total(step.before).bytes, total(step.after).bytes) for step in rank.steps}
            growth = {phase: 100 * (new / old - 1) for phase, (old, new) in totals.items() if old and new}
            if not growth:
                yield f"rank {rank.rank}: bytes could not be compared"
            for phase, percent in growth.items():
                if percent > gate.percent:
                    yield f"rank {rank.rank}: {phase} bytes grew by {percent:.2f}%, over {gate.percent:g}%"
        elif rank.time is None or rank.time.noise_percent is None:
            yield f"rank {rank.rank}: time could not be compared"
        elif rank.time.percent > max(gate.percent, rank.time.noise_percent):
            yield f"rank {rank.rank}: decode time grew by {rank.time.percent:.1f}%, over {gate.percent:g}%"
