"""A live rank's steps in time, and their sums."""

from collections.abc import Mapping, Sequence
from typing import Literal

from ledgerprobe.ledger.figures import Entry, Figures, summed, total
from ledgerprobe.ledger.steps import HeldStep, PhaseSums, Timeline, TimeSlice
from ledgerprobe.sources.live.counting import LaunchCounter
from ledgerprobe.sources.live.sampled.work import SampledWork
from ledgerprobe.sources.live.step_times import clock_of, device_sums, span_on_device, spread_of
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.program import SEGMENT_TITLES
from ledgerprobe.store.records.step import NO_WINDOW, PHASES, Phase, Step
from ledgerprobe.store.records.totals import Tally
from ledgerprobe.store.records.trace import Batch


class LiveTimeline(Timeline):
    under_profiler = False

    def __init__(self, counter: LaunchCounter, sampled: SampledWork) -> None:
        self._log, self._counter, self._sampled = counter.log, counter, sampled
        self._kernels: dict[object, int] = {}
        self.compiles = [*self._log.late_compiles, *self._log.kernel_builds]

    @property
    def clock(self) -> Literal["host", "device"]:
        return clock_of(self._log)

    def span_ns(self) -> tuple[int, int] | None:
        return self._log.span_ns

    def held_steps(self) -> list[HeldStep]:
        return self.held(self._log.history.whole_steps() if self._log.history else ())

    def recent_decodes(self) -> Mapping[int, list[HeldStep]]:
        by_size = self._log.recent_decodes.items()
        return {size: self.held([step for step in steps if not step.observed]) for size, steps in by_size}

    def one_step(self, stored: Step) -> tuple[Batch, list[Entry]]:
        entries = in_order_of_a_step(self._counter.step_entries(stored), self._sampled.step_entries(stored))
        return _batch_of(stored), entries

    def kernels_in(self, stored: Step) -> int | None:
        kernels = self._sampled.kernels_in(stored)
        for number, size, observation in self._log.runs_of(stored):
            path = self._log.paths[number]
            # Of one path's runs, only an eager forward's choose their kernels by size.
            follows_size = path.segment == "forward" and not path.replays
            alike = (number, observation, (size or stored.tokens) if follows_size else None)
            if alike not in self._kernels:
                figures = self._sums_of(stored.phase, number, observation, Tally.of([stored], [size]))
                self._kernels[alike] = figures.get("kernels") or 0
            kernels += self._kernels[alike]
        return kernels or None

    def between(self, since_ns: float, until_ns: float) -> TimeSlice | None:
        window = self._log.between(since_ns, until_ns)
        if not (window.span_ns and window.history):
            return None
        longest = [spread_of(window, phase)[1] for phase in window.phases if clock_of(window) == self.clock]
        slowest_ns = max(filter(None, longest), default=None)
        passes = [self._sums_of(*part, tally) for part, tally in window.runs.items()]
        sampled = [total(self._sampled.entries(phase, window)) for phase in window.phases]
        return TimeSlice(*window.span_ns, phase_sums(window), slowest_ns, summed(passes + sampled))

    def held(self, steps: Sequence[Step]) -> list[HeldStep]:
        forwards = {path.id: path.replays > 0 for path in self._log.paths.values() if path.segment == "forward"}
        held = []
        for step in steps:
            in_graphs = max((forwards[run.path] for run in step.segment_runs() if run.path in forwards), default=None)
            device_ns, _, delay_ns = span_on_device(self._log, step) or (None, None, None)
            on_host = (step.start_ns, step.wall_ns)
            held.append(HeldStep(*on_host, _batch_of(step), in_graphs, step, step.observed, device_ns, delay_ns))
        return held

    def _sums_of(self, phase: Phase, path: int, observation: int | None, tally: Tally) -> Figures:
        groups = self._counter.alike_of(phase, self._log.paths[path], tally, observation)
        return summed(figures.times(len(alike.layers)) for figures, alike in groups)


def phase_sums(log: RankLog) -> dict[Phase, PhaseSums]:
    sums = {}
    for phase in PHASES:
        if tally := log.phases.get(phase):
            device_steps, device_ns = device_sums(log, phase)
            sums[phase] = PhaseSums(
                steps=tally.count,
                observed_steps=log.observed_steps[phase],
                tokens=tally.tokens - tally.idle,
                padded_tokens=tally.padded_tokens,
                requests=tally.requests - tally.idle,
                context_tokens=tally.context_tokens[NO_WINDOW],
                wall_ns=tally.wall_ns,
                observed_ns=log.observed_ns.get(phase),
                device_steps=device_steps,
                device_time_ns=device_ns,
            )
    return sums


def in_order_of_a_step(passes: list[Entry], sampled: list[Entry]) -> list[Entry]:
    order = list(SEGMENT_TITLES)
    return sorted([*passes, *sampled], key=lambda entry: order.index(entry.segment)) if sampled else passes


def _batch_of(step: Step) -> Batch:
    context = next((context[1:] for context in step.contexts if context.window == NO_WINDOW), (None, None))
    return Batch(step.phase, step.tokens, step.padded_tokens, step.requests, *context)
