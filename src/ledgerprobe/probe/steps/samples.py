"""Observes what a drawn step launches outside the model's passes, until the next step begins."""

from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns, thread_time_ns

from ledgerprobe.probe.cuda.kernel_timing import KernelTiming
from ledgerprobe.probe.observe.assembly import Assembly
from ledgerprobe.probe.observe.call_log import CallLog, Meter
from ledgerprobe.probe.observe.observer import Observer
from ledgerprobe.probe.steps.archive import Archive
from ledgerprobe.probe.steps.observation_limit import ObservationLimit, watching_ns
from ledgerprobe.probe.steps.paths import Paths
from ledgerprobe.probe.steps.sample_schedule import SampleSchedule
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.step import Phase, Sample

# An idle engine may launch for hours between two steps.
_MOST_CALLS, _MOST_CALLS_BETWEEN_STEPS = 50_000, 5000


class Samples:
    def __init__(
        self,
        observer: Observer,
        new_recording: Callable[[Meter | None], CallLog],
        paths: Paths,
        archive: Archive,
        limit: ObservationLimit,
        audits: bool,
    ) -> None:
        self.is_open = True  # what comes before the first step counts with it
        self.is_used = False  # a plain model's steps have nothing but passes
        self.timing: KernelTiming | None = None
        self._observer = observer
        self._new_recording = new_recording
        self._paths = paths
        self._archive = archive
        self._limit = limit
        self._audits = audits
        self._schedules: dict[Phase, SampleSchedule] = defaultdict(lambda: SampleSchedule(limit.least_block))
        self._sample: Sample | None = None
        self._is_written = False
        self._is_drawn = True  # If not, it is observed only to be timed.
        self._recordings: dict[Segment, CallLog] = {}
        self._watching: tuple[CallLog, int, int] | None = None  # and since when, by the clock and the thread's

    def begin_step(self, start_ns: int, phase: Phase, tokens: int, requests: int, timing: KernelTiming | None) -> None:
        stands_for = 1 if self._audits else self._schedules[phase].next_step()
        if stands_for or timing or self.is_open:
            self._is_drawn = bool(stands_for) and (self._audits or not self._archive.is_full)
            self.is_open = self._is_drawn or timing is not None
            self._sample = Sample(start_ns, phase, tokens, requests, max(stands_for, 1), ())
            self.timing, self._is_written = timing, False

    def watch(self, segment: Segment, is_in_step: bool) -> None:
        """Only time inside a step is charged to the limit, as between two the engine may wait for requests."""
        self.stop_watching()
        started_ns, self.is_used = perf_counter_ns(), True
        recording = self.recording_of(segment)
        recording.most_calls = _MOST_CALLS if is_in_step else _MOST_CALLS_BETWEEN_STEPS
        if self._observer.thread != get_ident():
            self._observer.start()
        self._observer.recording = recording
        self._limit.charge(perf_counter_ns() - started_ns, is_sample=True)
        if is_in_step:
            recording.engine_ns = 0
            self._watching = (recording, perf_counter_ns(), thread_time_ns())

    def recording_of(self, segment: Segment) -> CallLog:
        if segment not in self._recordings:
            self._recordings[segment] = self._new_recording(self.timing.meter if self.timing else None)
        return self._recordings[segment]

    def stop_watching(self) -> None:
        if self._observer.recording in self._recordings.values():
            self._observer.recording = None
        if self._watching:
            (recording, since_ns, thread_ns), self._watching = self._watching, None
            watched_ns = watching_ns(perf_counter_ns() - since_ns, recording.engine_ns, thread_time_ns() - thread_ns)
            self._limit.charge(0, watched_ns, is_sample=True)

    def look_away(self, is_compiling: bool) -> None:
        """What a compiler launches to try its kernels is not the step's, but what comes before and after it is."""
        for recording in self._recordings.values():
            recording.disturbed = is_compiling
        if is_compiling:
            self._watching = None
        elif self._observer.recording in self._recordings.values():
            self._observer.start()  # which finds the new kernels

    def drop(self) -> None:
        self.stop_watching()
        self.is_open, self._recordings = False, {}

    def write(self) -> None:
        """All that has been seen since the last call."""
        self.stop_watching()
        if self._observer.error:
            raise self._observer.error
        if not (self.is_open and self._sample):
            return
        started_ns = perf_counter_ns()
        recordings, self._recordings = self._recordings, {}
        stored = (self._store(segment, recording, self._sample) for segment, recording in recordings.items())
        observations = tuple(number for number in stored if number is not None)
        if self._is_drawn and (observations or not self._is_written):
            self._archive.store_sample(self._sample._replace(observations=observations))
        self._is_written = True
        if not (self.timing and self.timing.limit is None):  # The window closes with its step.
            self.timing, self.is_open = None, self._is_drawn
        if recordings:
            self._limit.charge(perf_counter_ns() - started_ns, is_sample=True)

    def _store(self, segment: Segment, recording: CallLog, sample: Sample) -> int | None:
        if self._observer.is_blind or recording.disturbed or len(recording.calls) >= recording.most_calls:
            recording.add_unseen_work()
        assembly = Assembly(recording.notes())
        if not assembly.launches:
            return None
        path, sizes = self._paths.sampled(segment), (sample.tokens, sample.requests)
        number = self._archive.store(assembly, path, (), sizes, False, None if self._is_drawn else "timed sample")
        if self.timing and recording.meter is self.timing.meter:
            self.timing.note(self._archive.timed_run(assembly, recording, path, (), number))
        return number
