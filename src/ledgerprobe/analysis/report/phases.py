"""Sums over a phase's steps, whether they were counted live or read from a recording."""

from collections.abc import Iterable
from dataclasses import dataclass

from ledgerprobe.attribution.traced.ledger import TraceLedger
from ledgerprobe.ledger.step import NO_WINDOW, PHASES, Phase
from ledgerprobe.store.reader import RankLog

NEGLIGIBLE_LOSS = 0.01  # of a phase's launches; with more of them missing, its times are unknown


@dataclass(frozen=True)
class PhaseSums:
    """None is unknown."""

    steps: int | None
    observed_steps: int | None
    tokens: int | None
    padded_tokens: int | None
    requests: int | None
    context_tokens: int | None
    wall_ns: int | None
    busy_ns: int | None = None
    idle_ns: int | None = None
    stall_ns: int | None = None


def phase_sums(log: RankLog, traces: TraceLedger) -> dict[Phase, PhaseSums]:
    sums = {
        phase: PhaseSums(
            *(tally.count, log.observed_steps[phase], tally.tokens, tally.padded_tokens, tally.requests),
            *(tally.context_tokens[NO_WINDOW], tally.wall_ns),
        )
        for phase, tally in log.phases.items()
    }
    for phase in {step.batch.phase for step in log.traced_steps} - sums.keys():
        steps = [step for step in log.traced_steps if step.batch.phase == phase]
        batches = list(map(traces.batch_of, steps))
        timed = [step for step in steps if step.wall_ns is not None]
        count = len(steps) if all(step.form == "step" for step in steps) else None
        wall, busy = _sum(step.wall_ns for step in timed), _sum(step.busy_ns for step in timed)
        busy = None if log.worker.device == "cpu" else busy
        stalled, missing = _sum(step.stall_ns for step in timed), traces.missing_share(phase)
        if missing > NEGLIGIBLE_LOSS:
            wall = busy = stalled = None
        sums[phase] = PhaseSums(
            steps=count,
            observed_steps=count,
            tokens=_sum(batch.tokens for batch in batches),
            padded_tokens=_sum(batch.padded_tokens for batch in batches),
            requests=_sum(batch.requests for batch in batches),
            context_tokens=_sum(batch.context_tokens for batch in batches),
            wall_ns=wall,
            busy_ns=busy,
            idle_ns=None if wall is None or busy is None or missing else wall - busy,  # a lost kernel looks like a gap
            stall_ns=stalled,
        )
    if traces.plan and not log.traced_steps:
        (phase, *sizes, _), count = traces.plan.batch, traces.plan.steps
        tokens, padded, requests, context = (size and size * count for size in sizes)
        sums[phase] = PhaseSums(count, traces.plan.plan.profiled_steps or 0, tokens, padded, requests, context, None)
    return {phase: sums[phase] for phase in PHASES if phase in sums}


def _sum(values: Iterable[int | None]) -> int | None:
    known = list(values)
    return None if not known or None in known else sum(filter(None, known))
