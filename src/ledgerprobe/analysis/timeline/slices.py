"""A rank's figures over time, in slices of about equal length."""

import math
from itertools import pairwise

from ledgerprobe.analysis.results.steps import TimeSlice
from ledgerprobe.ledger.figures import sum_if_known
from ledgerprobe.ledger.ledger import Ledger

_SLICES = 60


def time_slices(rank: Ledger, offset_ns: int) -> list[TimeSlice]:
    """Those with no step are left out. One that holds an old interval is as long as that interval."""
    span = rank.timeline.span_ns() if rank.timeline else None
    if not (rank.timeline and span):
        return []
    width, slices = (span[1] - span[0]) / _SLICES, []
    for since_ns, until_ns in pairwise([-math.inf, *(span[0] + width * at for at in range(1, _SLICES)), math.inf]):
        if part := rank.timeline.between(since_ns, until_ns):
            phases = part.phases.values()
            steps = sum(sums.steps or 0 for sums in phases)
            if rank.timeline.clock == "device":
                timed = sum(sums.device_steps or 0 for sums in phases)
                mean_ns = _mean(sum_if_known(sums.device_time_ns for sums in phases), timed)
            else:
                mean_ns = _mean(sum_if_known(sums.wall_ns for sums in phases), steps)
            requests = _mean(sum_if_known(sums.requests for sums in phases), steps)
            start_ns, end_ns = offset_ns + part.start_ns, offset_ns + part.end_ns
            slices.append(TimeSlice(start_ns, end_ns, steps, mean_ns, part.slowest_ns, requests, part.figures))
    return slices


def _mean(whole: int | None, steps: int) -> float | None:
    return None if whole is None or not steps else whole / steps
