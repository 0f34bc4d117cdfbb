"""A rank's sampled work as entries: over a phase, in one step, and at any size."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter

from ledgerprobe.ledger.detail import Describe
from ledgerprobe.ledger.entries import forget
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures
from ledgerprobe.sources.live.counting import LaunchCounter
from ledgerprobe.sources.live.launch_times import has_times, sum_of, unclaimed_entries, with_time
from ledgerprobe.sources.live.sampled.any_size import AnySize
from ledgerprobe.sources.live.sampled.launches import COLUMNS, RUNS, SampledLaunches, Values
from ledgerprobe.sources.live.sampled.mean_step import SampledStep
from ledgerprobe.sources.live.sampled.sums import FEWEST_DRAWN, SampleSums
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import Phase, Sample, Step
from ledgerprobe.store.records.timed_sums import LaunchTime, TimedRuns, TimedTotals

_NEAREST = 64  # records
_KERNELS = COLUMNS.index("kernels")
_start_ns = attrgetter("start_ns")


class SampledWork:
    """Follows its log, so it can be kept while a run grows."""

    def __init__(self, counter: LaunchCounter) -> None:
        self._counter, self._log = counter, counter.log
        self._follows: object = None

    def entries(self, phase: Phase, window: RankLog | None = None) -> list[Entry]:
        """Over the log's steps of that phase, or over those in a window of it."""
        log, samples = window or self._log, self._samples_of(phase)
        if phase not in log.phases:
            return []
        if log.has_only_timed_steps:
            return self._timed_entries(phase, log.timed.totals)
        unclaimed = list(unclaimed_entries(log, log.timed.totals, phase, log.phases[phase].count))
        if not samples:
            return unclaimed
        first, end = self._range_in(samples, log)
        sums = SampleSums(self._launches) if window else self._sums[phase]
        for sample in samples[first + sums.records : end]:
            sums.add(sample)
        unobserved, drawn = max(log.phases[phase].count - sums.steps, 0), sums
        if unobserved and sums.drawn_steps < FEWEST_DRAWN:
            nearest = samples[max(end - _NEAREST, 0) : max(end, _NEAREST)]
            drawn = SampleSums(self._launches, is_borrowed=True)
            for sample in nearest:
                drawn.add(sample._replace(stands_for=2))
        timed, labelled = log.timed.totals, list(sums.with_unobserved(unobserved, drawn))
        times, own_times = (self._times(phase, timed, by_label) for by_label in (False, True))
        is_all_timed = not unobserved and phase in timed.steps.phases and timed.steps.phases[phase].count == sums.steps
        entries = []
        for label, figures in labelled:
            time = own_times.get(label) or times.get(self._launches.labels[label].launch)
            entries.append(self._entry(phase, label, figures, time, is_all_timed and label in own_times))
        return entries + unclaimed

    def step_entries(self, step: Step) -> list[Entry]:
        own, entries = self._standing_for(step), []
        if window := self._log.timed.single_steps().get(step.start_ns):
            return self._timed_entries(step.phase, TimedTotals([window]))
        times = self._times(step.phase, self._log.timed.totals, by_label=False)
        for observation in [number for sample in own for number in sample.observations]:
            for index, (label, values) in enumerate(self._launches.of(observation)):
                figures = self._figures(label, values)
                if own[0].start_ns != step.start_ns:
                    figures.basis = dict.fromkeys(figures.basis, "sampled")
                entry = self._entry(step.phase, label, figures, times.get(self._launches.labels[label].launch), False)
                entries.append(entry._replace(describe=partial(self._launches.detail_of, observation, index)))
        return [*entries, *unclaimed_entries(self._log, self._log.timed.totals, step.phase, 1)]

    def kernels_in(self, step: Step) -> int:
        return sum([values[_KERNELS] for _, values in self._launches_in(self._standing_for(step))])

    def any_size(self, phase: Phase) -> AnySize:
        samples = self._samples_of(phase)
        if phase not in self._any_size:
            inside = samples[slice(*self._range_in(samples, self._log))] or samples
            by_step = (list(records) for _, records in groupby(inside, _start_ns))
            steps = [
                SampledStep(own[0].requests, own[0].tokens, own[0].stands_for, list(self._launches_in(own)))
                for own in by_step
            ]
            self._any_size[phase] = AnySize(self._launches, steps, phase)
        return self._any_size[phase]

    def _standing_for(self, step: Step) -> list[Sample]:
        """A step's own records. One that was not observed is given those of the last one that was."""
        samples = self._samples_of(step.phase)
        if not samples:
            return []
        end = max(bisect_right(samples, step.start_ns, key=_start_ns), 1)
        return samples[bisect_left(samples, samples[end - 1].start_ns, key=_start_ns) : end]

    def _launches_in(self, samples: list[Sample]) -> Iterator[tuple[int, Values]]:
        for sample in samples:
            for observation in sample.observations:
                yield from self._launches.of(observation)

    def _samples_of(self, phase: Phase) -> list[Sample]:
        log = self._log
        follows = (id(log.model), id(log.samples), log.first_ns, self._counter.device_counts.version)
        if self._follows != follows:
            self._follows, self._taken = follows, 0
            self._launches = launches = SampledLaunches(self._counter)
            self._by_phase: dict[Phase, list[Sample]] = defaultdict(list)
            self._sums: dict[Phase, SampleSums] = defaultdict(lambda: SampleSums(launches))
            self._any_size: dict[Phase, AnySize] = {}
        for sample in log.samples[self._taken :]:
            self._by_phase[sample.phase].append(sample)
            self._any_size.pop(sample.phase, None)
        self._taken = len(log.samples)
        return self._by_phase[phase]

    @staticmethod
    def _range_in(samples: list[Sample], log: RankLog) -> tuple[int, int]:
        """A sample is written before its step, and a window has only some of the steps."""
        first, end = (bisect_left(samples, edge, key=_start_ns) for edge in (log.first_ns or 0, log.latest_ns))
        return first, end

    def _timed_launches(self, phase: Phase, timed: TimedTotals) -> Iterator[tuple[TimedRuns, int, int, Values]]:
        """Each with its place in its program, its label and its values in one run."""
        for runs in timed.runs:
            if runs.tally.phase == phase and not self._log.observations[runs.observation].size:
                for index, launch in enumerate(self._launches.of(runs.observation)):
                    yield runs, index, *launch

    def _times(self, phase: Phase, timed: TimedTotals, by_label: bool) -> dict[Hashable, tuple[LaunchTime, int]]:
        """By label or by launch, the time in the timed steps and how many runs that sums."""
        times: dict[Hashable, list[tuple[LaunchTime, int]]] = defaultdict(list)
        for runs, index, label, _ in self._timed_launches(phase, timed):
            if (time := runs.time_of(index))[1]:
                times[label if by_label else self._launches.labels[label].launch].append(time)
        return {key: sum_of(own) for key, own in times.items()}

    def _timed_entries(self, phase: Phase, timed: TimedTotals) -> list[Entry]:
        """Of the timed steps alone. Those whose sizes were not stored have the bytes of one that launched the same."""
        sums: dict[int, Figures] = defaultdict(Figures)
        describe: dict[int, Describe] = {}
        for runs, index, label, values in self._timed_launches(phase, timed):
            describe[label] = partial(self._launches.detail_of, runs.observation, index)
            figures = self._figures(label, values).times(runs.runs)
            if runs.tally.observation is None:
                figures.basis |= dict.fromkeys(figures.basis.keys() & BYTE_COLUMNS, "estimated")
            sums[label].add(figures)
        times = self._times(phase, timed, by_label=True)
        entries = [self._entry(phase, label, figures, times.get(label), True) for label, figures in sums.items()]
        steps = timed.steps.phases[phase].count if phase in timed.steps.phases else 0
        if steps == 1:
            entries = [entry._replace(describe=own) for entry, own in zip(entries, describe.values(), strict=True)]
        return [*entries, *unclaimed_entries(self._log, timed, phase, steps)]

    def _figures(self, label: int, values: Values) -> Figures:
        return self._launches.labels[label].figures(dict(zip(COLUMNS, values, strict=True)))

    def _entry(
        self, phase: Phase, number: int, figures: Figures, time: tuple[LaunchTime, int] | None, is_own: bool
    ) -> Entry:
        """`is_own` says that `time` is of the very runs that `figures` sums, less any that CUPTI lost."""
        label, runs = self._launches.labels[number], figures.values[RUNS]
        forget(figures, RUNS)
        if time and has_times(self._log):
            basis = "measured" if is_own and time[1] == runs else "estimated"
            figures = with_time(figures, time[0], basis, runs / time[1])
        return Entry(phase, label.segment, None, label.terms, label.name, number, figures)
