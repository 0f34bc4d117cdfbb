"""A recording's steps in time, and their sums."""

from collections.abc import Sequence

from ledgerprobe.ledger.figures import Entry, sum_if_known, total
from ledgerprobe.ledger.steps import NEGLIGIBLE_LOSS, HeldStep, PhaseSums, Timeline, TimeSlice
from ledgerprobe.sources.trace.recording import PlacedRecording
from ledgerprobe.store.records.step import PHASES, Phase
from ledgerprobe.store.records.trace import Batch, TracedStep, span_of


class RecordedTimeline(Timeline):
    clock = "device"
    under_profiler = True
    compiles = ()

    def __init__(self, recording: PlacedRecording) -> None:
        self._recording = recording
        self._steps = recording.log.traced_steps

    def span_ns(self) -> tuple[int, int] | None:
        return self._recording.log.span_ns

    def held_steps(self) -> list[HeldStep]:
        return self._held(self._steps)

    def fragments(self) -> list[HeldStep]:
        fragments = (step for step in self._steps if step.form == "fragment")
        return [
            HeldStep(step.start_ns, step.wall_ns, step.batch, None, step, device_ns=step.wall_ns) for step in fragments
        ]

    def one_step(self, stored: TracedStep) -> tuple[Batch, list[Entry]]:
        return self._recording.batch_of(stored), self._recording.entries([stored])

    def kernels_in(self, stored: TracedStep) -> int | None:
        if self._recording.missing_share([stored]):
            return None
        return sum(activity.kind == "kernel" for activity in self._recording.activities(stored))

    def between(self, since_ns: float, until_ns: float) -> TimeSlice | None:
        steps = [step for step in self._steps if step.form == "step" and since_ns <= step.start_ns < until_ns]
        if not steps:
            return None
        slowest_ns = max((step.wall_ns for step in self._held(steps) if step.wall_ns), default=None)
        figures = total(self._recording.entries(steps))
        return TimeSlice(*span_of(steps), phase_sums(self._recording, steps), slowest_ns, figures)

    def _held(self, steps: Sequence[TracedStep]) -> list[HeldStep]:
        recording = self._recording
        timed = {phase for phase, own in _by_phase(steps).items() if recording.missing_share(own) <= NEGLIGIBLE_LOSS}
        held = []
        for step in sorted(steps, key=lambda step: step.start_ns):
            if step.form == "step":
                in_graphs = any(activity.is_replay for activity in recording.activities(step))
                wall_ns = step.wall_ns if step.batch.phase in timed else None
                held.append(HeldStep(step.start_ns, wall_ns, recording.batch_of(step), in_graphs, step, False, wall_ns))
        return held


def phase_sums(recording: PlacedRecording, steps: Sequence[TracedStep]) -> dict[Phase, PhaseSums]:
    return {phase: _sums(recording, own) for phase, own in _by_phase(steps).items()}


def _by_phase(steps: Sequence[TracedStep]) -> dict[Phase, list[TracedStep]]:
    by_phase = {phase: [step for step in steps if step.batch.phase == phase] for phase in PHASES}
    return {phase: own for phase, own in by_phase.items() if own}


def _sums(recording: PlacedRecording, steps: list[TracedStep]) -> PhaseSums:
    count = len(steps) if all(step.form == "step" for step in steps) else None
    batches = [recording.batch_of(step) for step in steps]
    missing = recording.missing_share(steps)
    timed = [step for step in steps if step.wall_ns is not None]
    wall_ns = busy_ns = idle_ns = stall_ns = None
    if timed and missing <= NEGLIGIBLE_LOSS:
        wall_ns = sum_if_known(step.wall_ns for step in timed)
        stall_ns = sum_if_known(step.stall_ns for step in timed)
        if recording.log.worker.device != "cpu":
            busy_ns = sum_if_known(step.busy_ns for step in timed)
    if wall_ns is not None and busy_ns is not None and not missing:  # A lost kernel looks like a gap.
        idle_ns = wall_ns - busy_ns
    return PhaseSums(
        steps=count,
        observed_steps=count,
        tokens=sum_if_known(batch.tokens for batch in batches),
        padded_tokens=sum_if_known(batch.padded_tokens for batch in batches),
        requests=sum_if_known(batch.requests for batch in batches),
        context_tokens=sum_if_known(batch.context_tokens for batch in batches),
        wall_ns=wall_ns,
        busy_ns=busy_ns,
        idle_ns=idle_ns,
        stall_ns=stall_ns,
        device_steps=None if wall_ns is None else count,
        device_time_ns=wall_ns,
    )
