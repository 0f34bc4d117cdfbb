"""Like for like where a side is a recording, which has steps only at the sizes that it happened to run."""

from collections import Counter, defaultdict

from ledgerprobe.analysis.compare.coverage import forget_context
from ledgerprobe.analysis.compare.like_for_like import RowTime, SameStep, Shape, forward_and_head, forward_caveats
from ledgerprobe.analysis.compare.step_time import TimeChange, timing_of
from ledgerprobe.analysis.report.phases import NEGLIGIBLE_LOSS
from ledgerprobe.analysis.report.ranks import RankReport
from ledgerprobe.analysis.report.rows import model_order
from ledgerprobe.attribution.traced.placement import segment_of
from ledgerprobe.ledger.figures import Entry, group
from ledgerprobe.ledger.step import Phase
from ledgerprobe.ledger.trace import TracedStep

_SAME_CONTEXT = 0.01
_Size = tuple[int, int]  # requests, tokens
_RowKey = tuple[int | None, tuple[str, ...], bool]


def steps_by_size(rank: RankReport, phase: Phase) -> dict[_Size, list[TracedStep]]:
    steps: dict[_Size, list[TracedStep]] = defaultdict(list)
    for step in rank.log.traced_steps:
        is_whole = rank.traces.missing_share_of([step]) <= NEGLIGIBLE_LOSS
        if is_whole and step.batch.phase == phase and step.batch.requests and step.batch.tokens:
            steps[step.batch.requests, step.batch.tokens].append(step)
    # At one size an engine may still take two paths, with graphs and without. The commoner stands for it.
    usual = {
        size: Counter(len(step.activities) // 50 for step in at).most_common(1)[0][0] for size, at in steps.items()
    }
    return {size: [step for step in at if len(step.activities) // 50 == usual[size]] for size, at in steps.items()}


def same_recorded_step(before: RankReport, after: RankReport, phase: Phase, batch: int | None) -> SameStep | None:
    """The forward pass and the head, at the size with the most steps. A live run is predicted at that size."""
    ranks = (before, after)
    recorded = {rank: steps_by_size(rank, phase) for rank in ranks if rank.is_recording}
    shared = set.intersection(*(set(steps) for steps in recorded.values()))
    sizes = sorted(size for size in shared if phase != "decode" or batch in (None, size[0]))
    if not sizes or any(phase not in rank.phases for rank in ranks):
        return None
    size = max(sizes, key=lambda size: min(len(steps[size]) for steps in recorded.values()))
    contexts = [mean_context(rank, steps[size]) for rank, steps in recorded.items()]
    shape = Shape(phase, size[0], size[1] // size[0] if phase == "prefill" else contexts[0] or 0)
    sides = [
        mean_entries(rank, recorded[rank][size])
        if rank in recorded
        else forward_and_head(rank.ledger, shape._replace(context=shape.context or 1))
        for rank in ranks
    ]
    result = SameStep(
        shape, sides[0], sides[1], caveats=["input preparation and the sampler, which follow a recording's traffic"]
    )
    for rank in (rank for rank in ranks if rank not in recorded):
        result.caveats += forward_caveats(rank.ledger, shape._replace(context=shape.context or 1))
    known = list(filter(None, contexts))
    if len(known) < len(contexts) or max(known) > min(known) * (1 + _SAME_CONTEXT):
        result.caveats.append(f"attention's KV bytes and FLOPs in {phase}: the contexts differ or are unknown")
        forget_context(result)
    if len(recorded) == 1:
        for entry in (entry for side in sides for entry in side):
            entry.figures.values.pop("kernels", None)
    else:
        old, new = (_row_times(rank, recorded[rank][size]) for rank in ranks)
        rows = sorted(old.keys() & new.keys(), key=lambda row: (model_order(*row[:2]), row[2]))
        result.times = [RowTime(*row, TimeChange(size[0], timing_of(old[row]), timing_of(new[row]))) for row in rows]
    return result


def compare_recorded_time(before: RankReport, after: RankReport, decode: SameStep | None) -> TimeChange | None:
    """Only between two recordings: a live run's step time is the host's, and a recording's the device's."""
    if decode is None or not decode.times:
        return None
    batch = decode.shape.batch
    sides = (
        [
            step.wall_ns or 0
            for size, steps in steps_by_size(rank, "decode").items()
            if size[0] == batch
            for step in steps
        ]
        for rank in (before, after)
    )
    return TimeChange(batch, *map(timing_of, sides))


def mean_context(rank: RankReport, steps: list[TracedStep]) -> int | None:
    batches = list(map(rank.traces.batch_of, steps))
    if not all(batch.context_tokens for batch in batches):
        return None
    return round(sum(b.context_tokens or 0 for b in batches) / sum(b.requests or 0 for b in batches))


def mean_entries(rank: RankReport, steps: list[TracedStep]) -> list[Entry]:
    entries = [entry for entry in rank.traces.entries(steps) if entry.segment in ("forward", "head")]
    sums = group(entries, lambda entry: entry._replace(name="", position=0)[:-1])
    return [Entry(*key, figures.times(1 / len(steps))) for key, figures in sums.items()]


def _row_times(rank: RankReport, steps: list[TracedStep]) -> dict[_RowKey, list[int]]:
    times: dict[_RowKey, list[int]] = defaultdict(list)
    for step in steps:
        sums: Counter[_RowKey] = Counter()
        for (layer, terms), time in zip(rank.traces.places(step), step.times_ns, strict=True):
            if time and segment_of(terms) in ("forward", "head"):
                sums.update({(layer, terms, False): time, (None, terms, True): time})
        for row, time in sums.items():
            times[row].append(time)
    return times
