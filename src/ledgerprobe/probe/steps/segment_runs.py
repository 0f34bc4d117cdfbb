"""Takes a step's segments through their lives: which are observed, and what is noted of each.

What the adapter said of a pass of the model is looked up, which gives the path that it took last time. Only a pass that
this path's observations do not cover, or that then replays other graphs, is looked into. All other work is left to
`Samples`.
"""

from collections.abc import Hashable
from time import perf_counter_ns, thread_time_ns
from typing import Any

import torch

from ledgerprobe.probe import arguments
from ledgerprobe.probe.compiles import CompileWatch
from ledgerprobe.probe.cuda.graphs import GraphWatch, Reporter
from ledgerprobe.probe.cuda.kernel_timing import KernelTiming
from ledgerprobe.probe.observe.assembly import Assembly
from ledgerprobe.probe.observe.call_log import CallLog, Meter
from ledgerprobe.probe.observe.observer import Observer
from ledgerprobe.probe.observe.tensors import TensorMap
from ledgerprobe.probe.steps.archive import Archive, Spare
from ledgerprobe.probe.steps.observation_limit import ObservationLimit, watching_ns
from ledgerprobe.probe.steps.paths import Paths, PathTraits
from ledgerprobe.probe.steps.samples import Samples
from ledgerprobe.probe.steps.schedule import PathCoverage
from ledgerprobe.store.records.program import LATER_PASS, MODEL_PASSES, Segment
from ledgerprobe.store.records.startup import LateCompile
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.writer import StreamWriter

SegmentSize = tuple[int, ...]
NotedRun = Any  # a path's number, or the fields of a `SegmentRun` in a plain tuple, which is quicker to make
# A run's traits and its own size. Then the path that it is expected to take, and what to note of it if it does.
_OpenRun = tuple[PathTraits, SegmentSize | None, PathCoverage | None, NotedRun]
_SAMPLED = ("input_prep", "sampler", "kv_transfer")


class SegmentRuns:
    def __init__(
        self,
        probe: Reporter,
        observer: Observer,
        writer: StreamWriter,
        limit: ObservationLimit,
        device: torch.device,
        audits: bool,
        origin_ns: int,
    ) -> None:
        self.observer = observer
        observer.call_sites.on_new = lambda site: writer.add("site", site)
        self.graphs = GraphWatch(probe, self, self.observer, device.index or 0)
        self.tensors = TensorMap(torch.nn.Module())
        self.starting_up = False  # while set, only the forward is observed
        self.announces_captures = False
        self.other_work: Segment | None = None  # the open segment, if it is no pass
        self.is_between_steps = False  # where that work is
        self.phase: Phase = "unknown"
        self.sizes = (0, 0, 0)  # the step's tokens, padded tokens and requests
        self.draft_tokens: int | None = None  # in each of the drafter's passes from now on, if not the step's
        self.noted: list[NotedRun] = []
        self.was_watched = False  # some of the step, which has then been slowed
        self.recording: CallLog | None = None
        self._probe = probe
        self._limit = limit
        self._on_cpu = device.type == "cpu"
        self._audits = audits
        self._paths = Paths(writer.add)
        self._archive = Archive(writer)
        self.samples = Samples(observer, self.new_recording, self._paths, self._archive, limit, audits)
        self._compiles = CompileWatch(self._on_compile_start, self._on_compile_end, origin_ns)
        self._replayed = self.graphs.replayed
        self._timing: KernelTiming | None = None
        self._looks_into_all = False
        self._open: _OpenRun | None = None
        self._is_skipped = False  # the limit keeps the open segment from being observed
        self._recording_since_ns = 0
        self._set_aside: list[CallLog | None] = []  # the segment's recording, for each call in it that is another's

    def begin_step(
        self, start_ns: int, phase: Phase, tokens: int, requests: int, rechecks: bool, timing: KernelTiming | None
    ) -> None:
        self.sizes, self.noted, self._timing = (tokens, tokens, requests), [], timing
        self._looks_into_all = rechecks or self._audits or timing is not None or self.starting_up
        self.phase, self.was_watched, self.draft_tokens = phase, False, None
        if not self.starting_up:
            self.samples.begin_step(start_ns, phase, tokens, requests, timing)

    def pad_to(self, padded_tokens: int) -> None:
        tokens, so_far, requests = self.sizes
        if padded_tokens <= so_far:
            return
        if self._open:
            self.end_segment()
        if self.noted:
            self.noted = [(run, (so_far, requests), None) if isinstance(run, int) else run for run in self.noted]
        self.sizes = (tokens, padded_tokens, requests)

    def begin_segment(self, name: Segment, variant: Hashable, own_size: SegmentSize | None) -> None:
        self.end_segment()
        if name in _SAMPLED or (variant is None and name == "draft"):
            self.begin_other_work(name, is_in_step=True)
            return
        self._replayed.clear()
        if own_size is not None:
            own_size = arguments.size(own_size)
            if self.draft_tokens is not None and name == "draft" and len(own_size) > 1:
                variant = (*variant, LATER_PASS) if type(variant) is tuple else (variant, LATER_PASS)
                own_size = (*own_size[:2], self.draft_tokens)
        tokens, padded_tokens, requests = self.sizes
        size, paths = own_size or (padded_tokens, requests), self._paths
        traits = (name, variant, size[0] == 1, requests == 1, len(size))
        try:
            path = paths.latest.get((traits, self._graph_size(name, own_size) if name in paths.graphed_segments else 0))
        except TypeError:
            path = None
        if path and variant is not None and not self._looks_into_all:
            if path.graphs:
                size = own_size or (tokens, requests)
            if path.settled or path.knows(size):
                self._open = (traits, own_size, path, (path.id, size, None) if own_size or path.graphs else path.id)
                return
        # What was found above has been checked before.
        traits = (arguments.segment(name), arguments.variant(variant), *traits[2:])
        if name == "forward" or not self.starting_up:
            self._observe_if_new(traits, own_size)
            self._open = (traits, own_size, None, 0)

    def begin_other_work(self, name: Segment, is_in_step: bool) -> None:
        self.other_work, self.is_between_steps = name, not is_in_step
        if self.samples.is_open and not self.starting_up:
            self.samples.watch(name, is_in_step)
            self.was_watched = True

    def end_segment(self) -> None:
        if self._open:
            (traits, own_size, expected, run), self._open = self._open, None
            graphs = [*self._replayed]
            self.noted.append(
                run if expected and expected.graphs == graphs else self._work_out(traits, own_size, graphs)
            )
        elif self.other_work:
            self.other_work = None
            if self.samples.is_open:
                self.samples.stop_watching()

    def leave_segment(self, other: Segment) -> None:
        """Until `rejoin_segment`, what is launched belongs to the sample, under that name."""
        observer = self.observer
        self._set_aside.append(observer.recording)
        if (self._open or self.other_work) and not self.graphs.is_capturing:
            observer.recording = None
            if self.samples.is_open and not self.starting_up:
                if observer.thread is None:
                    observer.start()
                observer.recording = self.samples.recording_of(other)

    def rejoin_segment(self) -> None:
        recording = self._set_aside.pop()
        if (self._open or self.other_work) and not self.graphs.is_capturing:
            self.observer.recording = recording

    def stop_observing(self) -> None:
        started_ns = perf_counter_ns()
        self.observer.stop()
        self._limit.charge(perf_counter_ns() - started_ns, is_sample=self.samples.is_open and self.samples.is_used)

    def forget(self, only_graphs: bool = False) -> None:
        """Paths are observed afresh."""
        self._paths.forget(only_graphs)

    def disturb(self) -> None:
        if self._timing and (self._open or self.other_work):
            self._timing.disturb()
        if self.recording:
            self.recording.disturbed = True

    def close(self) -> None:
        self._compiles.close()
        self.graphs.close()

    def new_recording(self, meter: Meter | None) -> CallLog:
        self._compiles.listen()
        return CallLog(self.tensors, self._on_cpu, meter)

    def on_capture(self, replaces_graph: bool) -> None:
        self.disturb()
        self._paths.forget_eager_sizes()  # a segment that ran eagerly may now have a graph
        if replaces_graph:
            self.forget(only_graphs=True)

    def _on_compile_start(self) -> None:
        self.disturb()
        self.samples.look_away(is_compiling=True)

    def _on_compile_end(self, record: str, late: LateCompile) -> None:
        if record == "compile":
            self.samples.look_away(is_compiling=False)
        if self._probe.active and not self.starting_up:
            self._probe.record(record, late)

    def _observe_if_new(self, traits: PathTraits, own_size: SegmentSize | None) -> None:
        name, variant, *_ = traits
        coverage = self._paths.predict(traits, self._graph_size(name, own_size), self.graphs.captures > 0)
        is_new = variant is None or not (coverage and coverage.knows(self._size_for(coverage, own_size)))
        observes = (is_new or (self._looks_into_all and not self.starting_up)) and self._may_observe(coverage)
        self._is_skipped = is_new and not observes
        if observes:
            self.was_watched = True
            started_ns = perf_counter_ns()
            self.recording = self.new_recording(self._timing.meter if self._timing else None)
            self.observer.start()
            self.observer.recording = self.recording
            self.recording.thread_ns = thread_time_ns()
            self._recording_since_ns = perf_counter_ns()
            self._limit.charge(self._recording_since_ns - started_ns)

    def _work_out(self, traits: PathTraits, own_size: SegmentSize | None, graphs: list[Any]) -> NotedRun:
        """What to note of a run that has ended, and that was observed or did not go as expected."""
        recording, self.recording = self.recording, None
        was_skipped, self._is_skipped = self._is_skipped, False
        if recording:
            self.observer.recording = None
        coverage = self._paths.actual(traits, self._graph_size(traits[0], own_size), graphs)
        size = self._size_for(coverage, own_size)
        if self._timing and not (recording and coverage):
            self._timing.disturb()
        if coverage is None or was_skipped:
            self._limit.skipped += 1
            return self._paths.unobserved(coverage.id) if coverage else self._paths.overflow(traits), size, None
        if recording:
            return coverage.id, size, self._store(recording, coverage, size, traits)
        return (coverage.id, size, None) if own_size or graphs else coverage.id

    def _graph_size(self, name: Segment, own_size: SegmentSize | None) -> int:
        """The padded tokens by which the engine picks a graph. A drafter's later passes have fewer than the step."""
        return own_size[0] if own_size and name in ("draft", "encoder") else self.sizes[1]

    def _size_for(self, coverage: PathCoverage | None, own_size: SegmentSize | None) -> SegmentSize:
        tokens, padded_tokens, requests = self.sizes
        return own_size or (tokens if coverage and coverage.graphs else padded_tokens, requests)

    def _may_observe(self, coverage: PathCoverage | None) -> bool:
        if self._audits or self.starting_up:
            return True
        if coverage is None and self._paths.is_full:
            return False
        return self._timing is not None or (not self._archive.is_full and self._limit.allows_pass())

    def _spare(self, is_known: bool) -> Spare | None:
        if self._audits or (self._timing and not self._timing.limit):
            return None
        if self._timing:
            return "timed pass" if is_known or self._archive.is_full else None
        return "re-check" if is_known else None

    def _store(self, recording: CallLog, coverage: PathCoverage, size: SegmentSize, traits: PathTraits) -> int | None:
        started_ns, busy_ns = perf_counter_ns(), thread_time_ns() - recording.thread_ns
        if self.observer.error:
            raise self.observer.error
        observation = None
        if not recording.disturbed:
            spare = self._spare(coverage.knows(size) and traits[1] is not None)
            if self.observer.is_blind:
                recording.add_unseen_work()
            assembly = Assembly(recording.notes())
            observation = self._archive.store(assembly, coverage.id, size, self.sizes[1:], self.starting_up, spare)
            if assembly.replays:
                eager = tuple([(each.name, each.module) for each in assembly.launches if each.graph is None])
                coverage.settled |= not eager  # graphs alone are the same at every size that they serve
                if eager and traits[0] in MODEL_PASSES:
                    self._paths.share_between_graphs(traits, coverage, hash((assembly.replays, eager)))
            coverage.observed_at(size)
            if self._timing:
                self._timing.note(self._archive.timed_run(assembly, recording, coverage.id, size, observation))
        watched_ns = watching_ns(started_ns - self._recording_since_ns, recording.engine_ns, busy_ns)
        self._limit.charge(perf_counter_ns() - started_ns, 0 if recording.disturbed else watched_ns)
        return observation
