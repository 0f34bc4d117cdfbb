"""A run's steps one by one, the slowest of them, and what set those apart from the usual step."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from ledgerprobe.analysis.report.ranks import Report
from ledgerprobe.analysis.timeline.percentiles import percentile
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.totals import SLOWEST_KEPT
from ledgerprobe.store.records.trace import Batch

SLOW = 1.5  # times the median step
_LARGE = 2  # times the usual step's size
_SHORT_PROMPT = 128  # tokens; fewer hardly lengthen a step, whose time goes into reading weights
_SHORT_CONTEXT = 1024
_SHORT_COMPILE = 0.05  # of the step's time on the host


class Cause(NamedTuple):
    kind: Literal["compile", "prompt", "eager", "large_batch", "long_context", "observed"]
    detail: str


class RankSteps:
    def __init__(self, rank: Ledger, phases: list[Phase], offset_ns: int) -> None:
        self.rank = rank
        self.offset_ns = offset_ns  # of its worker's start, from the run's
        self._all = rank.timeline.held_steps() if rank.timeline else []
        self.steps = [step for step in self._all if step.batch.phase in phases]
        self.phases = phases
        self._on_host = rank.timeline is not None and rank.timeline.clock == "host"

    @property
    def steps_run(self) -> int:
        return sum(self.rank.phases[phase].steps or 0 for phase in self.phases)

    @cached_property
    def median_ns(self) -> int | None:
        """Of all phases together, since a request waits for every step."""
        times = sum((details.step_times for details in self.rank.details.values()), Counter[int]())
        return percentile(times, 0.5) if times else None

    def time_of(self, step: HeldStep) -> int:
        """By the rank's clock, and 0 if that is unknown."""
        return (step.wall_ns if self._on_host else step.device_ns) or 0

    def slowest(self) -> list[HeldStep]:
        """Each phase's slowest is among them."""
        timed = sorted(filter(self.time_of, self.steps), key=self.time_of, reverse=True)
        of_phases = {step.batch.phase: step for step in reversed(timed)}
        return [step for at, step in enumerate(timed) if at < SLOWEST_KEPT or step is of_phases[step.batch.phase]]

    def kernels_in(self, step: HeldStep) -> int | None:
        return self.rank.timeline.kernels_in(step.stored) if self.rank.timeline else None

    def entries_of(self, step: HeldStep) -> list[Entry]:
        return self.rank.timeline.one_step(step.stored)[1] if self.rank.timeline else []

    def is_slow(self, step: HeldStep) -> bool:
        return bool(self.median_ns and self.time_of(step) >= SLOW * self.median_ns)

    def causes(self, step: HeldStep) -> list[Cause]:
        """What a slow step had that the usual one has not. These go with its time, and do not prove its cause."""
        return list(self._causes(step)) if self.is_slow(step) else []

    @cached_property
    def _usual(self) -> tuple[float | None, float | None, float | None]:
        """The tokens, requests and context of the commonest phase's mean step."""
        sums = max(self.rank.phases.values(), key=lambda sums: sums.steps or 0)
        tokens, requests = (size / sums.steps if size and sums.steps else None for size in (sums.tokens, sums.requests))
        return tokens, requests, sums.context_tokens / sums.requests if sums.context_tokens and sums.requests else None

    @cached_property
    def _graphs_are_usual(self) -> bool:
        return 2 * sum(bool(step.in_graphs) for step in self._all) >= len(self._all)

    def _causes(self, step: HeldStep) -> Iterator[Cause]:
        batch, (tokens, requests, context) = step.batch, self._usual
        compiles = [
            late
            for late in (self.rank.timeline.compiles if self.rank.timeline else ())
            if late.start_ns is not None and 0 <= late.start_ns - step.start_ns < (step.wall_ns or 0)
        ]
        if sum(late.wall_ns for late in compiles) > _SHORT_COMPILE * (step.wall_ns or 0):
            longest = max(compiles, key=lambda late: late.wall_ns)
            others = f", and {len(compiles) - 1} more" if len(compiles) > 1 else ""
            yield Cause(
                "compile", f"a compile ({longest.function or 'unnamed'}, {longest.wall_ns / 1e9:.3g} s{others})"
            )
        if prompt := _prompt_words(batch, tokens):
            yield Cause("prompt", prompt)
        if step.in_graphs is False and self._graphs_are_usual:
            yield Cause("eager", "an eager step")
        if batch.requests and requests and batch.requests >= _LARGE * requests + 1:
            yield Cause("large_batch", f"a large batch ({batch.requests:,} requests, usually {requests:,.0f})")
        own = context_of(batch)
        if not prompt and own and context and own >= max(_LARGE * context, _SHORT_CONTEXT):
            yield Cause("long_context", f"a long context ({own:,.0f} tokens, usually {context:,.0f})")
        if step.was_observed:
            yield Cause("observed", "the probe observed it")


def context_of(batch: Batch) -> float | None:
    """Of one request, on average."""
    return batch.context_tokens / batch.requests if batch.context_tokens and batch.requests else None


def steps_of_rank(report: Report, rank: Ledger) -> RankSteps:
    return RankSteps(rank, report.phases_of(rank), report.axis.time_of(rank.worker, 0) if report.axis else 0)


def steps_by_rank(report: Report) -> list[RankSteps]:
    return [steps_of_rank(report, rank) for rank in report.ranks]


def _prompt_words(batch: Batch, usual_tokens: float | None) -> str | None:
    if batch.phase not in ("prefill", "mixed"):
        return None
    if not (batch.tokens and batch.requests):
        return "a prompt in the batch"
    longest = batch.tokens - batch.requests + 1  # if all the other requests decode
    if usual_tokens and batch.tokens < _LARGE * usual_tokens:
        return None
    sizes = f"{batch.tokens:,} tokens" + (f", usually {usual_tokens:,.0f}" if usual_tokens else "")
    if longest < _SHORT_PROMPT:
        return f"a prompt in the batch ({sizes})"
    if batch.requests > 1 and not (batch.context_pairs and batch.context_tokens):
        return f"a long prompt in the batch, or several ({sizes})"
    # One prompt of that length alone would have had more query-key pairs.
    is_several = batch.requests > 1 and (batch.context_pairs or 0) < longest * (longest + 1) // 2
    return f"{'several prompts' if is_several else 'a long prompt'} in the batch ({sizes})"
