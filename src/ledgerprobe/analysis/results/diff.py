"""The results of `diff` and `warm-cold`. A is the first run, and B the second."""

from typing import Annotated, Literal

from msgspec import UNSET, Struct, UnsetType

from ledgerprobe.analysis.compare.by_term import PORTABLE_WITHIN as PORTABLE_WITHIN
from ledgerprobe.analysis.compare.by_term import TERM_COLUMNS as TERM_COLUMNS
from ledgerprobe.analysis.compare.by_term import TermTable as TermTable
from ledgerprobe.analysis.compare.kernel_forms import Aspect
from ledgerprobe.analysis.compare.kernels import Status
from ledgerprobe.analysis.compare.warm_cold import Outcome
from ledgerprobe.analysis.results import SCHEMA, Terms, about, one_of
from ledgerprobe.analysis.results.figures import FigureFields, Row
from ledgerprobe.analysis.results.findings import AdviceResult
from ledgerprobe.analysis.results.ranks import ChangedValue, Engine
from ledgerprobe.analysis.results.steps import Percentiles, StepSums, TimeAxis
from ledgerprobe.hardware.gpus import Gpu
from ledgerprobe.ledger.compile_cache import State
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.step import Phase

LedgerVerdict = Literal[
    "departs", "as_planned", "unknown", "other_kernels", "same_forward", "other_figures", "same_kernels", "same"
]
_Launches = Annotated[
    int, about("Launches in a forward pass, or in the whole of a summary. Outside the forward pass, in one step.")
]
_Symbols = Annotated[tuple[str, ...], about("The whole names of the kernels that it was seen to launch.")]
_Caller = Annotated[str | None, about("The function that launches it, if one stands out.")]


class KernelDifference(Struct):
    """Each value is that of a launch which the other run lacks. Null where there is none to show."""

    aspect: Aspect
    a: str | None
    b: str | None


class KernelStep(Struct):
    """Its sums in one of the compared steps."""

    phase: Phase
    a: FigureFields
    b: FigureFields


class ComparedKernel(Struct):
    rank: int
    name: Annotated[str, about("Its operator, where the run knows that, and else the kernel's own name in A.")]
    terms: Terms
    a: _Launches
    b: _Launches
    status: Status
    segment: Annotated[Segment | None, about("Null if only a captured graph shows it, and it then has no launches.")]
    differences: list[KernelDifference]
    symbols_a: _Symbols
    symbols_b: _Symbols
    caller_a: _Caller
    caller_b: _Caller
    steps: list[KernelStep]


class KernelChange(ComparedKernel, tag_field="kind", tag="kernel_changed"):
    pass


class KernelAdded(KernelChange, tag="kernel_added"):
    pass


class KernelRemoved(KernelChange, tag="kernel_removed"):
    pass


class Fusion(Struct):
    launches: int
    fused_with: Terms


class FusionChange(Struct, tag_field="kind", tag="fusion"):
    rank: int
    term: str
    verdict: Annotated[str, one_of("fused", "unfused", "regrouped", "added", "removed")]
    a: Fusion
    b: Fusion


class RowChange(Struct, tag_field="kind", tag="row"):
    rank: int
    phase: Phase
    layer: int | None
    terms: Terms
    a: FigureFields
    b: FigureFields


class Side(Engine, kw_only=True):
    cache_state: State | None
    cache_key: str | None
    fingerprint: str | None
    startup_ns: int | None
    kv_cache_tokens: int | None


class Timing(Struct):
    median_ns: int
    noise_ns: int | None
    steps: int


class TimeChange(Struct, kw_only=True):
    batch: int
    a: Timing
    b: Timing
    percent: float
    noise_percent: float | None
    basis: Annotated[
        Literal["measured", "sampled"],
        about("Sampled where a run has only the mean of some steps, which then stands for the median."),
    ]


class RowTime(TimeChange):
    layer: int | None
    terms: Terms


class SameStep(Struct):
    phase: Phase
    batch: int
    context: int | None
    a: FigureFields
    b: FigureFields
    times: list[RowTime]


class ServedSide(StepSums, kw_only=True):
    step_ns: Percentiles | None
    totals: FigureFields


class Served(Struct):
    """A phase as each side served it. Null where a side had no such step."""

    phase: Phase
    a: ServedSide | None
    b: ServedSide | None


class StepCounts(Struct):
    """That each side's figures are summed over: 1, but for two summaries."""

    a: int | None
    b: int | None


class TermRow(Struct):
    terms: Terms
    a: FigureFields
    b: FigureFields


class ByTerm(Struct):
    phase: Phase
    steps: StepCounts
    rows: list[TermRow]
    portability: dict[str, Literal["portable", "not_portable", "unknown"]]


class RankDiff(Struct):
    rank: int
    same_kernels: bool
    a: Side
    b: Side
    steps: list[SameStep]
    served: list[Served]
    by_term: list[ByTerm]
    set_up: Annotated[list[ChangedValue], about("Number formats and parallelism.")]
    decode_time: TimeChange | None
    settings: list[ChangedValue]
    cache_key_changes: list[ChangedValue]
    why_cold: str | None
    why_unnamed: Annotated[str | None, about("Where the fingerprints differ, if no kernel can be named for it.")]


class Windows(Struct):
    a: TimeAxis | None
    b: TimeAxis | None


class Diff(Struct):
    """ledgerprobe diff --format json"""

    schema: Literal[1]
    same_kernels: bool
    changes: list[KernelAdded | KernelRemoved | KernelChange | FusionChange | RowChange]
    ranks: list[RankDiff]
    windows: Annotated[Windows | None, about("With --window.")]
    not_compared: list[str]
    warnings: list[str]
    gate_failures: list[str]
    kernels: Annotated[list[ComparedKernel] | UnsetType, about("With --by kernel: all of them, changed or not.")] = (
        UNSET
    )


class Start(Struct):
    name: str
    run: str
    ranks: list[Side]


class Comparison(Struct):
    a: str
    b: str
    control: bool
    diff: Diff


class WarmCold(Struct):
    """ledgerprobe warm-cold --format json"""

    schema: Literal[1]
    outcome: Outcome
    verdict: str
    time_caveat: Annotated[str | None, about("Why the decode times say nothing about the cache.")]
    starts: list[Start]
    comparisons: list[Comparison]


class SameStepResult(Struct):
    step: SameStep
    term_times: list[RowTime]  # Each is summed over all layers.
    bytes_compare: bool
    flops_compare: bool


class RankDiffResult(Struct):
    rank: RankDiff
    stands_for: list[int]  # Its own number comes first, and then those of the ranks that are alike and left out.
    steps: list[SameStepResult]
    kernels: list[KernelChange]
    every_kernel: list[ComparedKernel]
    fusions: list[FusionChange]
    rows: list[RowChange]
    term_tables: list[TermTable]
    summaries: int  # So many of the two runs keep only each kernel's totals.


class DiffResult(Struct):
    ranks: list[RankDiffResult]
    verdict: LedgerVerdict
    same_kernels: bool
    lone_ranks: list[int]
    capacity_change: str | None
    windows: Windows | None
    not_compared: list[str]
    warnings: list[str]
    gate_failures: list[str]

    def document(self, by_kernel: bool = False) -> Diff:
        changes: list[KernelChange | FusionChange | RowChange] = []
        for rank in self.ranks:
            changes += [*rank.kernels, *rank.fusions, *rank.rows]
        return Diff(
            schema=SCHEMA,
            same_kernels=self.same_kernels,
            changes=changes,
            ranks=[rank.rank for rank in self.ranks],
            windows=self.windows,
            not_compared=self.not_compared,
            warnings=self.warnings,
            gate_failures=self.gate_failures,
            kernels=[kernel for rank in self.ranks for kernel in rank.every_kernel] if by_kernel else UNSET,
        )


class DiffViewResult(Struct):
    """What a page draws of one step of one rank. Where the runs share no step, it has no rows."""

    rank: RankDiffResult
    step: SameStepResult | None
    rows_a: list[Row]
    rows_b: list[Row]
    know_the_same_bytes: bool
    advice_a: AdviceResult | None
    advice_b: AdviceResult | None
    gpu: Gpu | None  # It is None unless both ran on the same kind.


class DiffPageResult(Struct):
    diff: DiffResult
    views: list[DiffViewResult]
