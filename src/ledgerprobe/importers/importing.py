"""Turns recordings and plans into a run."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ledgerprobe.attribution.dram import DramJoin
from ledgerprobe.attribution.kernel_rules import KernelRules
from ledgerprobe.errors import InputError
from ledgerprobe.importers import ncu
from ledgerprobe.importers.capture import Captures
from ledgerprobe.importers.device_time import describe_stalls, time_steps
from ledgerprobe.importers.formats import Inputs, files_in
from ledgerprobe.importers.plans import Plans, RankPlan
from ledgerprobe.importers.steps import cut_into_steps
from ledgerprobe.importers.timeline import Recording, Timeline
from ledgerprobe.ledger.model import Worker
from ledgerprobe.ledger.trace import Activities, Activity, Assumptions, DramSample, TracedStep
from ledgerprobe.store.directory import MANIFEST, STREAM_PATTERN, create_run
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.writer import append_records, stream_path


@dataclass(frozen=True)
class Options:
    assumptions: Assumptions
    model_name: str | None = None
    gpu: str | None = None
    captures: Sequence[Path] = ()
    profile: int | None = None  # of a TensorRT engine's optimisation profiles
    counts_operators: bool = False  # in a trace that has no GPU


def import_recordings(paths: Sequence[Path], run: Path, options: Options) -> list[str]:
    """Returns notes on the files that were skipped. A failed import leaves no run behind."""
    existed = run.exists()
    create_run(run)
    try:
        return _Import(run, options).read(paths)
    except BaseException as error:
        for path in list(run.iterdir()):
            path.unlink()
        if not existed:
            run.rmdir()
        if isinstance(error, OSError):
            raise InputError(f"{error.filename or run}: {error.strerror}") from error
        raise


class _Import:
    def __init__(self, run: Path, options: Options) -> None:
        self._run = run
        self._options = options
        self._rules = KernelRules(options.assumptions.kernel_rules)
        self._captures = _read_captures(options.captures)
        self._written = 0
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
        if not self._written:
            for rank, planned in self._plans.items():
                self._append(rank, [("worker", planned.worker), *_plan_records(planned)], planned.warnings)
        if inputs.counters and (self._written or earlier_runs):
            self._join_counters(inputs)
        elif inputs.counters:
            recordings = [ncu.as_recording(*counters) for counters in inputs.counters]
            summaries = [summary for recording in recordings for summary in recording.summaries]
            warnings = [f"{r.source.name}: {warning}" for r in recordings for warning in r.warnings]
            self._write(replace(recordings[0], summaries=summaries, warnings=warnings))
        elif not self._written:
            if len(inputs.skipped) == 1:
                raise inputs.skipped[0]
            raise InputError(
                f"{paths[0]}: {'is already a run' if earlier_runs else 'holds no recording of GPU kernels'}"
            )
        return [*plans.notes, *(f"skipped {error}" for error in inputs.skipped)]

    def _check_options(self) -> None:
        if self._plans:
            return
        given = self._options.assumptions
        if given.config is None and (given.weight_dtype or given.kv_dtype or given.tensor_parallel > 1):
            raise InputError("--weight-dtype, --kv-dtype and --tp describe a model, so they need --model")
        if given.phase or self._options.profile is not None:
            raise InputError("--phase and --profile are for a TensorRT plan, and none was given")

    def _join_counters(self, inputs: Inputs) -> None:
        samples = [
            DramSample(activity.name, activity.grid, dram_bytes)
            for _, measurements in inputs.counters
            for activity, _, dram_bytes, _ in measurements
            if dram_bytes is not None
        ]
        name, join = inputs.counters[0][0].source.path, DramJoin(samples)
        if not samples:
            raise InputError(f"{name}: {ncu.NO_DRAM_BYTES}")
        if not any(join.bytes_of(a) for log in read_run([self._run]).ranks for a in log.activities.values()):
            raise InputError(f"{name}: none of its kernels is in the other recording, with the same grid")
        for stream in self._run.glob(STREAM_PATTERN):
            append_records(stream, [("dram", samples)])

    def _write(self, recording: Recording) -> None:
        options, steps, engine = self._options, list(recording.summaries), None
        warnings = list(recording.warnings)
        if recording.timeline:
            engine = self._add_timeline(recording.timeline, steps, warnings)
        rank = self._written if recording.rank is None else recording.rank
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
        ids: dict[Activity, int] = {}
        numbered = [
            replace(step, activities=tuple(ids.setdefault(activity, len(ids)) for activity in activities))
            for step, activities in steps
        ]
        # A separate list of all launch calls leaves none for the kernels to count.
        items = [
            a._replace(host_launches=a.host_launches or 0) if recording.counts_all_launch_calls else a for a in ids
        ]
        records = [("worker", worker), *described, ("activities", Activities(0, tuple(items)))]
        self._append(rank, [*records, *(("traced_step", step) for step in numbered)], warnings)

    def _append(self, rank: int, records: list[tuple[str, object]], warnings: list[str]) -> None:
        ending = [*(("warning", warning) for warning in warnings), ("closed", True)]
        append_records(stream_path(self._run, rank), [*records, *ending])
        self._written += 1

    def _add_timeline(
        self, timeline: Timeline, steps: list[tuple[TracedStep, list[Activity]]], warnings: list[str]
    ) -> str | None:
        cut = cut_into_steps(timeline, self._rules, self._captures)
        times = time_steps([[item.event for item in draft.items if item.event] for draft in cut.drafts])
        for draft, time in zip(cut.drafts, times, strict=True):
            step = TracedStep(
                draft.form,
                draft.batch,
                activities=(),
                times_ns=tuple(item.event.duration_ns if item.event else 0 for item in draft.items),
                start_ns=time.start_ns,
                wall_ns=time.wall_ns,
                busy_ns=time.busy_ns,
                stall_ns=sum(length for _, length in time.stalls),
            )
            steps.append((step, [item.activity for item in draft.items]))
        warnings += filter(None, (*cut.warnings, describe_stalls(times, timeline.calls)))
        return cut.engine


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
