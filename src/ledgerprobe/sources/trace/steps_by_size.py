"""A recording's steps by size. It is exact only at the sizes that it happened to run."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property

from ledgerprobe.errors import InputError
from ledgerprobe.ledger.entries import grow, segment_of, table_movers
from ledgerprobe.ledger.figures import Entry, group
from ledgerprobe.ledger.steps import NEGLIGIBLE_LOSS, PhaseSteps, Shape, StepSize, TimedRow
from ledgerprobe.sources.config.batches import equal_requests
from ledgerprobe.sources.trace.recording import PlacedRecording
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.trace import TracedStep

_COMPARED = ("forward", "head")


class RecordedSteps(PhaseSteps):
    leaves_out = "which follow a recording's traffic"
    sizes = "recorded"

    def __init__(self, recording: PlacedRecording, phase: Phase) -> None:
        self._recording, self._phase = recording, phase

    @cached_property
    def _steps(self) -> dict[tuple[int, int], list[TracedStep]]:
        """They are listed by their requests and tokens."""
        by_size: dict[tuple[int, int], list[TracedStep]] = defaultdict(list)
        for step in self._recording.steps_in(self._phase):
            is_whole = self._recording.missing_share([step]) <= NEGLIGIBLE_LOSS
            if step.batch.requests and step.batch.tokens and is_whole:
                by_size[step.batch.requests, step.batch.tokens].append(step)
        # At one size an engine may still take two paths, with graphs and without. The commoner stands for it.
        for steps in by_size.values():
            usual = Counter(len(step.activities) // 50 for step in steps).most_common(1)[0][0]
            steps[:] = [step for step in steps if len(step.activities) // 50 == usual]
        return by_size

    def usual_sizes(self) -> Counter[StepSize]:
        return Counter({StepSize(*size, self._mean_context(at)): len(at) for size, at in self._steps.items()})

    def _mean_context(self, steps: list[TracedStep]) -> int | None:
        batches = list(map(self._recording.batch_of, steps))
        if not all(batch.context_tokens for batch in batches):
            return None
        return round(sum(b.context_tokens or 0 for b in batches) / sum(b.requests or 0 for b in batches))

    def segment_at(self, size: StepSize, segment: Segment, path: str) -> tuple[list[Entry], bool]:
        """The mean of the steps, with the head."""
        steps = self._steps[size[:2]]
        entries = [entry for entry in self._recording.entries(steps) if entry.segment in _COMPARED]
        sums = group(entries, lambda entry: entry._replace(name="", position=0)[:6])
        return [Entry(*place, figures.times(1 / len(steps))) for place, figures in sums.items()], True

    def row_times(self, size: StepSize) -> dict[TimedRow, list[int]]:
        times: dict[TimedRow, list[int]] = defaultdict(list)
        for step in self._steps[size[:2]]:
            sums: Counter[TimedRow] = Counter()
            for (layer, terms), time in zip(self._recording.places(step), step.times_ns, strict=True):
                if time and segment_of(terms) in _COMPARED:
                    sums.update({(layer, terms, False): time, (None, terms, True): time})
            for row, time in sums.items():
                times[row].append(time)
        return times

    def step_times(self, requests: int) -> list[int]:
        alike = (step for size, steps in self._steps.items() if size[0] == requests for step in steps)
        return [step.wall_ns for step in alike if step.wall_ns is not None]


def resized_step(recording: PlacedRecording, shape: Shape) -> list[Entry]:
    """The commonest step is costed again at the new size. What came from its shapes stays put, and is scaled."""
    steps = [step for step in recording.steps_in(shape.phase) if step.form == "step"]
    if not steps:
        raise InputError(f"{recording.log.worker.source}: has no whole step of a language model to make a budget from")
    usual = Counter(len(step.activities) for step in steps).most_common(1)[0][0]
    step = next(step for step in reversed(steps) if len(step.activities) == usual)
    old, new = recording.batch_of(step), equal_requests(*shape)
    old = old._replace(tokens=old.padded_tokens or old.tokens)
    before, after = (recording.entries([replace(step, batch=batch)]) for batch in (old, new))
    by_tokens = (new.tokens or 0) / old.tokens if old.tokens else None
    by_requests = shape.batch / old.requests if old.requests else None
    tables = {(entry.layer, entry.position) for term in ("copy", "embedding") for entry in table_movers(before, term)}
    for was, entry in zip(before, after, strict=True):
        growing = ["flops"]
        if (entry.layer, entry.position) not in tables:
            growing.append("activation_bytes")
        if "kv_write" in entry.terms:
            growing.append("kv_bytes")
        if entry.terms == ("embedding",):
            growing.append("weight_bytes")
        for column in growing:
            if was.figures.get(column) == entry.figures.get(column):
                grow(entry.figures, column, by_tokens if entry.segment == "forward" else by_requests)
    return after
