"""A phase's launches: how many ran in CUDA graphs, what padding that took, and why the rest did not."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ledgerprobe.analysis.report.ranks import RankReport
from ledgerprobe.ledger.figures import Entry, total
from ledgerprobe.ledger.step import Phase

_OUTSIDE_THE_FORWARD = {
    "input_prep": "input preparation",
    "head": "the head",
    "sampler": "the sampler",
    "draft": "the drafter",
}
_SCHEDULING = {"async_scheduling": "True", "overlap_scheduler": "True", "disable_overlap_scheduler": "False"}


class GraphCoverage(NamedTuple):
    """Sums over a phase. None is unknown."""

    kernels: int | None
    graph_kernels: int | None
    host_launches: int | None
    steps: int | None
    graph_steps: int | None
    padding_tokens: int | None
    eager_steps: dict[str, int]  # by reason
    eager_kernels: dict[str, int]  # by where they ran


def launch_term(rank: RankReport, phase: Phase) -> GraphCoverage:
    entries, sums = [entry for entry in rank.entries if entry.phase == phase], rank.phases[phase]
    whole = total(entries)
    eager_steps: Counter[str] = Counter()
    for reason, steps in (_recorded_eager_steps if rank.is_recording else _eager_steps)(rank, phase):
        eager_steps[reason] += steps
    eager_kernels: Counter[str] = Counter()
    for entry in entries:
        values = entry.figures.values
        eager_kernels[_where(entry)] += values.get("kernels", 0) - values.get("graph_kernels", values.get("kernels", 0))
    is_plan = rank.is_recording and not rank.log.traced_steps  # which has no steps to tell graphs from
    is_known = not is_plan and sums.steps is not None and whole.get("graph_kernels") is not None
    return GraphCoverage(
        kernels=whole.get("kernels"),
        graph_kernels=whole.get("graph_kernels"),
        host_launches=whole.get("host_launches"),
        steps=sums.steps,
        graph_steps=max((sums.steps or 0) - eager_steps.total(), 0) if is_known else None,
        padding_tokens=sums.padded_tokens - sums.tokens if sums.padded_tokens and sums.tokens else None,
        eager_steps=dict((+eager_steps).most_common()) if is_known else {},
        eager_kernels=dict((+eager_kernels).most_common()),
    )


def overlaps_scheduling(rank: RankReport) -> bool | None:
    """Whether the engine prepares a step while the device runs the one before."""
    settings = rank.log.startup.settings if rank.log.startup else {}
    stated = (settings[name] == on for name, on in _SCHEDULING.items() if settings.get(name) in ("True", "False"))
    return next(stated, None)


def _where(entry: Entry) -> str:
    if entry.segment == "forward" and {"attention", "kv_write", "linear_attention"} & set(entry.terms):
        return "attention"
    return _OUTSIDE_THE_FORWARD.get(entry.segment, "the rest of the forward")


def _eager_steps(rank: RankReport, phase: Phase) -> Iterator[tuple[str, int]]:
    log = rank.log
    forwards = [
        (log.keys[key], tally)
        for (in_phase, key, _), tally in log.passes.items()
        if in_phase == phase and log.keys[key].segment == "forward"
    ]
    settings = log.startup.settings if log.startup else {}
    stated = settings.get("max_cudagraph_capture_size", "")
    largest = int(stated) if stated.isdecimal() else None
    # Without piecewise graphs, a step with a prompt in it runs eagerly at any size.
    if phase != "decode" and settings.get("cudagraph_mode") == "FULL_DECODE_ONLY":
        largest = None
    by_size = sum((tally.by_tokens for key, tally in forwards if not key.replays), Counter[int]())
    for tokens, steps in by_size.items():
        if not log.graphs:
            yield _why_no_graphs(log.worker.device, settings), steps
        elif largest and tokens > largest:
            yield f"more than {largest:,} tokens, the largest graph", steps
        elif any(key.replays for key, _ in forwards):
            yield "no graph fits the batch", steps
        else:
            yield f"no {phase} step has a graph", steps


def _why_no_graphs(device: str, settings: dict[str, str]) -> str:
    if device == "cpu":
        return "a CPU has no CUDA graphs"
    if settings.get("enforce_eager") == "True":
        return "enforce_eager is set"
    return "cudagraph_mode is NONE" if settings.get("cudagraph_mode") == "NONE" else "the engine captured no graph"


def _recorded_eager_steps(rank: RankReport, phase: Phase) -> Iterator[tuple[str, int]]:
    activities = rank.log.activities
    for step in rank.log.traced_steps:
        if step.batch.phase == phase and not any(activities[index].is_replay for index in set(step.activities)):
            yield "a recording does not say why", 1
