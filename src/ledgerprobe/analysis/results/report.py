"""The result of `report`."""

import math
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from ledgerprobe.analysis.report.skew import Across
from ledgerprobe.analysis.results import SCHEMA, Terms, about, one_of
from ledgerprobe.analysis.results.figures import FigureFields, Row, fields_of
from ledgerprobe.analysis.results.findings import AdviceResult, Bound, Finding, Verdict
from ledgerprobe.analysis.results.gpu_use import GpuCounters
from ledgerprobe.analysis.results.ranks import Rank, Run
from ledgerprobe.analysis.results.requests import Request
from ledgerprobe.analysis.results.steps import Clock, PhaseSums, RankStepsResult, Step, TimeAxis, TimedPhase, TimeSlice
from ledgerprobe.analysis.results.steps import Per as Per
from ledgerprobe.hardware.gpus import Gpu
from ledgerprobe.ledger.checks import CHECKS
from ledgerprobe.ledger.compile_cache import State
from ledgerprobe.ledger.figures import Figures
from ledgerprobe.store.records.step import Phase

_SKEWED = (
    "steps",
    "tokens",
    "kernels",
    "bytes",
    "collective_bytes",
    "flops",
    "work_ns",
    "collective_ns",
    "wall_ns",
    "device_time_ns",
)


class ReportRow(FigureFields):
    rank: int
    phase: Phase
    layer: int | None
    terms: Terms
    name: Annotated[str | UnsetType, about("With --by kernel.")] = UNSET


class DeviceTime(Struct):
    """Measured with CUDA events, on the steps that were not observed. `idle_ns` is over `gaps` of them."""

    steps: int
    host_ns: int
    device_ns: int
    hidden_ns: int
    gaps: int
    idle_ns: int


class Launches(Struct):
    """The launch term: sums over each rank's phase, whatever --per and --layer say."""

    rank: int
    phase: Phase
    kernels: int | None
    graph_kernels: int | None
    host_launches: int | None
    steps: int | None
    graph_steps: int | None
    padding_tokens: int | None
    eager_steps: Annotated[dict[str, int], about("Steps with no graph, by reason.")]
    eager_kernels: Annotated[dict[str, int], about("Kernels outside graphs, by where they ran.")]
    device_time: DeviceTime | None


class Skew(Struct):
    """One figure of one phase, on ranks that share a job."""

    phase: Phase
    across: Across
    figure: Annotated[str, one_of(*_SKEWED)]
    per: Literal["step", "run"]
    basis: str
    percent: Annotated[float, about("The highest value above the mean.")]
    ranks: Annotated[list[int], Meta(min_length=2)]
    values: Annotated[list[float], about("In the order of ranks.")]


class Check(Struct):
    """One thing that must be true of any ledger. Where it fails, the figures in doubt are null or partial."""

    name: Annotated[str, one_of(*CHECKS)]
    holds: bool
    rank: int
    phase: Phase
    detail: Annotated[str, about("What holds, or else what fails, where and by how much.")]


class Report(Struct):
    """ledgerprobe report --format json"""

    schema: Literal[1]
    per: Per
    run: Run
    ranks: list[Rank]
    time: TimeAxis | None
    phases: list[TimedPhase]
    rows: list[ReportRow]
    totals: FigureFields
    checks: list[Check]
    bounds: list[Bound]
    verdicts: list[Verdict]
    findings: Annotated[list[Finding], about("By rank, the largest saving first.")]
    launches: list[Launches]
    skew: Annotated[list[Skew], about("Empty for one rank.")]
    gpu_counters: GpuCounters
    warnings: list[str]
    steps: Annotated[
        list[Step] | UnsetType, about("With --by step: every step that the run holds whole, by rank and then in order.")
    ] = UNSET
    requests: Annotated[
        list[Request] | UnsetType, about("With --by request: every request that the run keeps, the slowest first.")
    ] = UNSET


class PhaseResult(Struct):
    sums: TimedPhase
    launches: Launches
    rows: list[Row]
    whole: Figures  # These are of every layer, whatever --layer says.
    launch_bases: set[str]

    def json_rows(self, per: Per) -> list[ReportRow]:
        rank, phase, divisor = self.sums.rank, self.sums.phase, self.sums.divisor(per)
        rows = []
        for row in self.rows:
            fields = fields_of(row.figures, divisor)
            fields["estimated_share"] = row.figures.estimated_shares()
            fields["name"] = UNSET if row.name is None else row.name
            rows.append(ReportRow(rank, phase, row.layers[0], row.terms, **fields))
        return rows


class RankResult(Struct):
    rank: Rank
    stands_for: list[int]  # Its own number comes first, and then those of the ranks that are alike and left out.
    phases: list[PhaseResult]
    advice: AdviceResult | None  # It is on the phase with the most steps.
    clock: Clock
    counts_operators: bool
    steps_run: int
    checks: list[Check]


class RankPlace(Struct):
    rank: int
    host: str
    position: dict[str, int]  # It has the replica, stage and shard, where the run says how the engine was split.
    layers: list[int]
    cache_state: State | None
    startup_ns: int | None


class ReportResult(Struct):
    by: str
    ranks: list[RankResult]
    places: list[RankPlace]
    skews: list[Skew]
    time: TimeAxis | None
    warnings: list[str]
    gpu_counters: GpuCounters

    def document(self, per: Per) -> Report:
        first = self.ranks[0].rank
        phases = [phase for rank in self.ranks for phase in rank.phases]
        advice = [rank.advice for rank in self.ranks if rank.advice]
        rows = [row for phase in phases for row in phase.json_rows(per)]
        return Report(
            schema=SCHEMA,
            per=per,
            run=Run(**{name: getattr(first, name) for name in Run.__struct_fields__}),
            ranks=[rank.rank for rank in self.ranks],
            time=self.time,
            phases=[phase.sums for phase in phases],
            rows=rows,
            totals=_totals(phases, rows, per),
            checks=[check for rank in self.ranks for check in rank.checks],
            bounds=[own.bound for own in advice],
            verdicts=[verdict for own in advice for verdict in own.verdicts],
            findings=[finding for own in advice for finding in own.findings],
            launches=[phase.launches for phase in phases],
            skew=self.skews,
            gpu_counters=self.gpu_counters,
            warnings=self.warnings,
        )


class StacksResult(Struct):
    """One phase of one rank, for a flame graph. Every row has a name, and has no terms with --by kernel."""

    sums: PhaseSums
    emulated: bool
    rows: list[Row]


class PhasePageResult(Struct):
    """What a page draws of one phase, beside its kernels."""

    by_layer: list[Row]
    advice: AdviceResult
    knows_bytes: bool
    time_ns: float  # It is summed over the steps, and is 0 if unknown.
    clock: Clock


class RankPageResult(Struct):
    phases: list[PhasePageResult]
    steps: RankStepsResult
    slices: list[TimeSlice]
    knows_bytes: bool
    gpu: Gpu | None


class PageResult(Struct):
    report: ReportResult  # Its rows are by kernel.
    ranks: list[RankPageResult]  # These and their phases are in the report's order.


def _totals(phases: list[PhaseResult], rows: list[ReportRow], per: Per) -> FigureFields:
    whole, divided = Figures(), Figures()
    for phase in phases:
        for row in phase.rows:
            whole.add(row.figures)
            if per != "run":
                divided.add(row.figures.times(1 / (phase.sums.divisor(per) or math.inf)))
    fields = fields_of(whole)
    if per != "run":
        # Each phase has its own divisor, so the totals are the sums of the divided rows.
        for column in whole.values:
            known = [getattr(row, column) for row in rows if getattr(row, column) is not None]
            fields[column] = sum(known) if known else None
        fields["weight_bytes_range"] = None
        fields["sampling_error"] = {column: divided.error(column) for column in divided.deviations}
    return FigureFields(**fields, estimated_share=whole.estimated_shares())
