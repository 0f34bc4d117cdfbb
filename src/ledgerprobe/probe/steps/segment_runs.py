"""Takes a step's segments through their lives: which are observed, and what is noted of each."""

from collections.abc import Hashable
from time import perf_counter_ns
from typing import Any

from ledgerprobe.ledger.program import Segment
from ledgerprobe.ledger.step import SegmentRun, StepTemplate
from ledgerprobe.probe.cuda.graphs import GraphWatch, Owner
from ledgerprobe.probe.cuda.kernel_timing import KernelTiming
from ledgerprobe.probe.observe.assembly import Assembly
from ledgerprobe.probe.observe.call_log import CallLog
from ledgerprobe.probe.observe.observer import Observer
from ledgerprobe.probe.steps.archive import Archive
from ledgerprobe.probe.steps.observation_limit import ObservationLimit
from ledgerprobe.probe.steps.paths import Keys, Path
from ledgerprobe.probe.steps.schedule import KeyCoverage
from ledgerprobe.store.writer import StreamWriter

Size = tuple[int, ...]


class Passes:
    def __init__(self, owner: Owner, writer: StreamWriter, budget: ObservationLimit, device: int, audits: bool) -> None:
        self.keys = Keys(writer.add)
        self.observer = Observer()
        self.graphs = GraphWatch(owner, self.observer, device)
        self.noted: list[int | SegmentRun] = []
        self.replayed: list[Any] = []  # in the whole step
        self.recording: CallLog | None = None
        self.any_observed = False
        self.all_known = True
        self.tokens = self.padded_tokens = self.requests = 0
        self.graph_size = 0  # the padded tokens of a forward that replayed graphs
        self._owner = owner
        self._writer = writer
        self._budget = budget
        self.audits = audits
        self._archive = Archive(writer)
        self._timing: KernelTiming | None = None
        self._observes_all = False
        self._open: tuple[Path, Size | None, bool] | None = None  # and whether the budget kept it from being observed
        self._expected: int | SegmentRun | None = None  # what is noted of a known eager segment, if it replays nothing
        self._recording_since_ns = 0

    def begin_step(self, tokens: int, requests: int, rechecks: bool, timing: KernelTiming | None) -> None:
        self.tokens = self.padded_tokens = tokens
        self.requests, self.graph_size = requests, 0
        self.noted, self.replayed, self.any_observed, self.all_known = [], [], False, True
        self._timing = timing
        self._observes_all = (rechecks or self.audits or timing is not None) and not self._owner.starting_up
        self.graphs.replayed.clear()

    def pad_to(self, tokens: int) -> None:
        self.end_segment()
        so_far = (self.padded_tokens, self.requests)
        self.noted = [SegmentRun(entry, so_far) if isinstance(entry, int) else entry for entry in self.noted]
        self.padded_tokens = tokens

    def begin_segment(self, name: Segment, variant: Hashable, own_size: Size | None) -> None:
        self.end_segment()
        if self._owner.starting_up and name != "forward":
            return
        size = (self.padded_tokens, self.requests) if own_size is None else own_size
        path = (name, variant, size[0] == 1, self.requests == 1, len(size))
        coverage = self.keys.predict(path, self.padded_tokens, self.graphs.captures > 0)
        is_new, self._expected = True, None
        if coverage and variant is not None:
            is_new = not (coverage.settled or coverage.knows(self._size_for(coverage, own_size)))
            if not (is_new or self._observes_all or coverage.is_graphed):
                self._expected = coverage.id if own_size is None else SegmentRun(coverage.id, size)
        observes = (is_new or self._observes_all) and self._may_observe(name, coverage)
        self._open = (path, own_size, is_new and not observes)
        if observes:
            started_ns = perf_counter_ns()
            self.recording = self._owner.new_recording(self._timing.meter if self._timing else None)
            self.observer.start()
            self.observer.recording = self.recording
            self._recording_since_ns = perf_counter_ns()
            self._budget.charge_observing(self._recording_since_ns - started_ns)

    def end_segment(self) -> None:
        if self._open is None:
            return
        (path, own_size, was_skipped), self._open = self._open, None
        if self._expected is not None and not self.graphs.replayed:
            self.noted.append(self._expected)
            return
        graphs: tuple[Any, ...] = ()
        if replayed := self.graphs.replayed:
            graphs = tuple(replayed)
            self.replayed += graphs
            replayed.clear()
            if path[0] == "forward":
                self.graph_size = self.padded_tokens
        recording, self.recording = self.recording, None
        if recording:
            self.observer.recording = None
        coverage = self.keys.actual(path, self.padded_tokens, graphs)
        size = self._size_for(coverage, own_size)
        if coverage is None or was_skipped:
            self._budget.skipped += 1
            self.noted.append(
                SegmentRun(self.keys.unobserved(coverage.id) if coverage else self.keys.overflow(path), size)
            )
        elif recording:
            self.noted.append(SegmentRun(coverage.id, size, self._store(recording, coverage, size, path[1] is None)))
        else:
            self.noted.append(coverage.id if own_size is None and not graphs else SegmentRun(coverage.id, size))
        if recording or was_skipped or (graphs and not (coverage and coverage.knows(size))):
            self.all_known = False

    def disturb(self) -> None:
        self.all_known = False
        if self.recording:
            self.recording.disturbed = True

    def as_estimates(self, outline: StepTemplate) -> StepTemplate:
        twin = self.keys.unobserved
        passes = (
            twin(each) if isinstance(each, int) else SegmentRun(twin(each.key), each.size) for each in outline.passes
        )
        return outline._replace(passes=tuple(passes))

    def _size_for(self, coverage: KeyCoverage | None, own_size: Size | None) -> Size:
        if own_size is not None:
            return own_size
        return (self.tokens if coverage and coverage.is_graphed else self.padded_tokens, self.requests)

    def _may_observe(self, name: Segment, coverage: KeyCoverage | None) -> bool:
        if self.audits or self._owner.starting_up:
            return True
        if self._archive.is_full or (coverage is None and self.keys.is_full):
            return False
        return self._timing is not None or self._budget.allows(name == "forward")

    def _store(self, recording: CallLog, coverage: KeyCoverage, size: Size, is_irregular: bool) -> int | None:
        started_ns, self.any_observed = perf_counter_ns(), True
        if self.observer.error:
            raise self.observer.error
        observation = None
        if not recording.disturbed:
            is_spare = coverage.knows(size) and not (is_irregular or self.audits or self._timing)
            step_size, assembly = (self.padded_tokens, self.requests), Assembly(recording.notes())
            observation = self._archive.store(assembly, coverage.id, size, step_size, self._owner.starting_up, is_spare)
            coverage.observed_at(size)
            # Graphs alone are the same at every size that they serve.
            coverage.settled |= bool(assembly.replays) and all(each.graph is not None for each in assembly.launches)
            if self._timing and observation is not None:
                self._timing.note(observation, [recording.readings[call] for call in assembly.calls])
        # The engine's own Python between launches cannot be told from ours, so this is an upper bound.
        watching_ns = 0 if recording.disturbed else started_ns - self._recording_since_ns - recording.engine_ns
        self._budget.charge_observing(perf_counter_ns() - started_ns, max(watching_ns, 0))
        return observation
