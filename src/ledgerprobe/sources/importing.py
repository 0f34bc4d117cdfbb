"""Turns recordings and plans into a run."""

import gc
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from ledgerprobe.errors import InputError
from ledgerprobe.ledger.rules.kernels import KernelRules
from ledgerprobe.sources.formats import Inputs, files_in
from ledgerprobe.sources.plan.readers.plans import Plans, RankPlan
from ledgerprobe.sources.rank_stream import RankStream, RecordedPeriod
from ledgerprobe.sources.trace.dram import DramJoin
from ledgerprobe.sources.trace.nsight import ncu
from ledgerprobe.sources.trace.timeline.capture import Captures
from ledgerprobe.sources.trace.timeline.events import Recording, Timeline
from ledgerprobe.sources.trace.timeline.steps import TimelineSteps
from ledgerprobe.store.directory import MANIFEST, STREAM_PATTERN, create_run
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.model import Worker
from ledgerprobe.store.records.trace import Assumptions, DramSample
from ledgerprobe.store.writer import append_records

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000  # events hold no cycles, and searching them takes a seventh of the time


@dataclass(frozen=True)
class ImportOptions:
    assumptions: Assumptions
    model_name: str | None = None
    gpu: str | None = None
    captures: Sequence[Path] = ()
    profile: int | None = None  # of a TensorRT engine's optimisation profiles
    counts_operators: bool = False  # in a trace that has no GPU


def import_recordings(paths: Sequence[Path], run: Path, options: ImportOptions) -> list[str]:
    """Returns notes, such as on the files that were skipped. A failed import leaves no run behind."""
    existed = run.exists()
    create_run(run)
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        return _Import(run, options).read(paths)
    except BaseException as error:
        for path in [path for path in run.iterdir() if path.is_file()]:
            path.unlink()
        if not existed:
            run.rmdir()
        if isinstance(error, OSError):
            raise InputError(f"{error.filename or run}: {error.strerror}") from error
        raise
    finally:
        gc.set_threshold(*thresholds)


class _Import:
    def __init__(self, run: Path, options: ImportOptions) -> None:
        self._run = run
        self._options = options
        self._rules = KernelRules(options.assumptions.kernel_rules)
        self._captures = _read_captures(options.captures)
        self._streams: dict[int, RankStream] = {}
        self._notes: list[str] = []
        self._plans: dict[int, RankPlan] = {}

    def read(self, paths: Sequence[Path]) -> list[str]:
        runs = [path for path in paths if (path / MANIFEST).is_file()]
        others = [path for path in paths if path not in runs]
        plans = Plans(self._options.assumptions, self._options.profile)
        earlier_runs = [run for run in runs if not plans.take_run(run, read_run([run]).ranks)]
        taken = {file for file in files_in(others) if plans.take_file(file, named=file in others)}
        self._plans = plans.by_rank(self._options.model_name, self._options.gpu)
        self._check_options()
        for earlier in earlier_runs:
            for file in earlier.glob("*-*"):
                shutil.copy(file, self._run)
        inputs = Inputs(self._write, self._options.counts_operators)
        inputs.read(others, taken=taken)
        if not self._streams:
            for rank, planned in self._plans.items():
                self._streams[rank] = RankStream(self._run, planned.worker, _plan_records(planned))
                self._streams[rank].warn(planned.warnings)
        if inputs.counters and (self._streams or earlier_runs):
            self._join_counters(inputs.counters)
        elif inputs.counters:
            self._write(ncu.as_recording(inputs.counters))
        elif not self._streams:
            if len(inputs.skipped) == 1:
                raise inputs.skipped[0]
            cause = "is already a run" if earlier_runs else "holds no recording of GPU kernels"
            raise InputError(f"{paths[0]}: {cause}")
        self._warn_of_unused_rules()
        return [*plans.notes, *self._notes, *(f"skipped {error}" for error in inputs.skipped)]

    def _warn_of_unused_rules(self) -> None:
        listed = (layer for planned in self._plans.values() if planned.plan for layer in planned.plan.layers)
        names = [name for layer in listed for name in (layer.name, layer.tactic) if name]
        names += [name for stream in self._streams.values() for name in stream.kernel_names]
        warnings = [
            f"your rule {pattern!r} matches no kernel, or none that an earlier rule leaves; `name` is searched in the "
            "function's name, and `template` in what follows it"
            for pattern in self._rules.unused_patterns(names)
        ]
        self._notes += warnings
        for stream in list(self._streams.values())[:1]:
            stream.warn(warnings)

    def _check_options(self) -> None:
        if self._plans:
            return
        given = self._options.assumptions
        if given.config is None and (given.weight_dtype or given.kv_dtype or given.tensor_parallel > 1):
            raise InputError("--weight-dtype, --kv-dtype and --tp describe a model, so they need --model")
        if given.phase or self._options.profile is not None:
            raise InputError("--phase and --profile are for a TensorRT plan, and none was given")

    def _join_counters(self, files: list[ncu.Counters]) -> None:
        samples = [
            DramSample(activity.name, activity.grid, dram_bytes)
            for file in files
            for activity, _, dram_bytes, _ in file.measurements
            if dram_bytes is not None
        ]
        name, join = files[0].path, DramJoin(samples)
        if not samples:
            raise InputError(f"{name}: {ncu.NO_DRAM_BYTES}")
        activities = [activity for log in read_run([self._run]).ranks for activity in log.activities.values()]
        if (unjoined := join.count_unjoined(activities)) == len(samples):
            raise InputError(f"{name}: none of its kernels is in the other recording, with the same grid")
        self._notes += [warning for file in files for warning in file.warnings]
        if unjoined:
            self._notes.append(f"{unjoined:,} of Nsight Compute's {len(samples):,} launches match no kernel and grid")
        for stream in self._run.glob(STREAM_PATTERN):
            append_records(stream, [("dram", samples)])

    def _write(self, recording: Recording) -> None:
        steps = TimelineSteps(recording.timeline or Timeline(), self._rules, self._captures, not recording.emulated)
        extent = RecordedPeriod.of(recording, steps.marks)
        stream = next((each for each in self._streams.values() if each.is_continued_by(extent)), None)
        if stream:
            self._notes.append(f"{recording.source}: continues rank {stream.worker.rank}, being of the same process")
        source = f"{recording.source.name}: " if stream else ""
        stream = stream or self._new_stream(recording, steps.engine)
        stream.add(recording, chain(recording.summaries, steps), extent)
        stream.warn(source + warning for warning in (*recording.warnings, *steps.warnings()))

    def _new_stream(self, recording: Recording, engine: str | None) -> RankStream:
        options, rank = self._options, recording.rank or 0
        while rank in self._streams:
            rank += max(recording.world_size or 1, 1)
        if recording.rank not in (None, rank):
            recording.warnings.append(f"{recording.source.name} is of rank {recording.rank}, as another file is")
        worker = Worker(
            engine=engine or "unknown",
            engine_version=None,
            model=options.model_name or "unknown",
            device=options.gpu or recording.device or "unknown",
            rank=rank,
            world_size=recording.world_size or 1,
            host="unknown",
            started_ns=recording.started_ns,
            observe="import",
            source=recording.source.name,
        )
        described: list[tuple[str, object]] = [("assumptions", options.assumptions)]
        if planned := self._plans.get(rank):
            device = recording.device if planned.worker.device == "unknown" else None
            worker = replace(planned.worker, device=device or planned.worker.device, started_ns=worker.started_ns)
            described = _plan_records(planned)
        elif self._plans:
            raise InputError(f"{recording.source}: holds rank {rank}, and the plan's last is {max(self._plans)}")
        self._streams[rank] = RankStream(self._run, replace(worker, emulated=recording.emulated), described)
        return self._streams[rank]


def _plan_records(planned: RankPlan) -> list[tuple[str, object]]:
    records = {"assumptions": planned.assumptions, "plan": planned.plan, "startup": planned.startup}
    return [(kind, record) for kind, record in records.items() if record]


def _read_captures(paths: Sequence[Path]) -> Captures | None:
    if not paths:
        return None
    captures = Captures()
    Inputs(lambda recording: captures.add(recording.timeline or Timeline())).read(paths, needs_kernels=False)
    if not captures.graphs:
        raise InputError(f"{paths[0]}: records no graph capture")
    return captures
