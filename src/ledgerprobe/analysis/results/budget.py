"""The result of `budget`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ledgerprobe.analysis.findings.bound import Limit
from ledgerprobe.analysis.results import Terms, about, one_of
from ledgerprobe.analysis.results.figures import FigureFields, Row
from ledgerprobe.analysis.results.findings import AdviceResult, Bound, Finding, Verdict
from ledgerprobe.analysis.results.ranks import Run
from ledgerprobe.analysis.results.steps import PhaseSums
from ledgerprobe.hardware.launch_time import Resource
from ledgerprobe.sources.config.reference_ledger import FusionLevel
from ledgerprobe.store.records.step import Phase

EXPECTED_ERROR = 0.25  # of a step; docs/sizing.md has the measurements that this sums up

Cause = Resource | Literal["host"]
_Rank = Annotated[Any, Meta(extra_json_schema={"type": "object", "required": ["rank", "compile_cache", "fingerprint"]})]


class GpuPeaks(Struct):
    name: str
    bytes_per_second: float | None
    memory_bytes: int | None
    flops_per_second: float | None
    fp8_flops_per_second: float | None
    fp4_flops_per_second: float | None
    reserved_bytes: int
    link_bytes_per_second: float | None
    network_bytes_per_second: float
    node_gpus: int


class LaunchCost(Struct):
    host_launches: int | None
    time_ns: int | None
    bound: Annotated[
        Limit | Cause, about("`launch` if the host would take longer than the device, and else the prediction's.")
    ]


class Memory(Struct):
    """One rank's. `needed_bytes` takes in the estimated `activation_bytes`, `graph_bytes` and `runtime_bytes`.
    Those are null where `cache_room_bytes` is the run's own KV capacity."""

    share: float
    weight_bytes: int | None
    cache_bytes_per_request: int | None
    needed_bytes: int | None
    usable_bytes: int | None
    fits: bool | None
    largest_batch: int | None
    cache_room_bytes: int | None  # It is below 0 where the engine would not start.
    activation_bytes: int | None
    graph_bytes: int | None
    runtime_bytes: int | None


class Achieved(Struct):
    """The run's own steps, with measured time, against the ceiling of their own size and device."""

    requests: float | None
    context: float | None
    step_ns: int
    tokens_per_second: float | None
    bytes_per_second: float | None
    ceiling_tokens_per_second: float | None
    share_of_ceiling: float | None


class BudgetLayout(Struct):
    tp: int
    ep: int
    dp: int
    pp: int
    replicas: int
    replica_ranks: int
    stage: Annotated[int | None, about("That of the rows in a config's pipeline, from 0.")]


class Speculation(Struct):
    draft_tokens: int
    acceptance: float
    tokens_per_step: float


class Calibration(Struct):
    """The run's own mean step beside the model's, and the corrections that follow."""

    measured_step_ns: float
    predicted_step_ns: float
    device_factor: float
    launch_ns: float | None


class Prediction(Struct):
    basis: Literal["predicted"]
    expected_error: Annotated[float, about("As a share of the time.")]
    uncalibrated_step_ns: int
    bound: Annotated[Cause, about("The largest of `time_shares`.")]
    time_shares: Annotated[dict[Cause, float], about("`launch` is the kernels' floors.")]
    calibration: Calibration | None


class TokenRates(Struct):
    """A rank's and a node's are their share of the rate of the replicas that they belong to."""

    request: float
    rank: float
    replica: float
    node: float
    all_replicas: float


class TokensPerSecond(Struct):
    ceiling: TokenRates | None
    predicted: TokenRates | None


class BudgetSummary(Struct):
    phase: Annotated[str, one_of("decode", "prefill")]
    batch: int
    context: int
    fusion: Annotated[FusionLevel | None, about("Null for a run.")]
    ranks: int
    parameters: Annotated[int | None, about("On this rank. Null for a run and for a pipeline.")]
    gpu: GpuPeaks | None
    bytes_per_token: float | None
    bandwidth_ns: Annotated[int | None, about("The step's bytes at peak bandwidth.")]
    compute_ns: Annotated[int | None, about("Its FLOPs, each at the dense peak of its product's dtype.")]
    ceiling_tokens_per_second: Annotated[
        float | None, about("By bandwidth alone, for the requests that this rank works on.")
    ]
    ceiling_is_for: Annotated[Literal["replica", "rank", "attention group"], about("Whose requests those are.")]
    launch_ns: Annotated[float, about("Assumed, for each launch from the host.")]
    without_graphs: LaunchCost
    with_graphs: LaunchCost
    memory: Memory
    fusion_levels: Annotated[
        dict[FusionLevel, FigureFields], about("The step's totals at `none`, `typical` and `ideal`. Empty for a run.")
    ]
    achieved: Achieved | None
    achieved_on: Annotated[str | None, about("The device of `achieved`, which need not be `gpu`.")]
    layout: BudgetLayout
    speculation: Speculation | None
    predicted_step_ns: Annotated[
        int | None,
        about(
            "From one of a request's steps to its next. The rows' `device_ns` add up to it, unless the host is slower "
            "or there are several stages."
        ),
    ]
    prediction: Prediction | None
    tokens_per_second: TokensPerSecond


class BudgetFigures(FigureFields, kw_only=True):
    flops_per_byte: float | None


class BudgetRow(BudgetFigures):
    rank: int
    phase: Phase
    layer: int | None
    terms: Terms


class Budget(Struct):
    """ledgerprobe budget --format json. Rows are one predicted step on one rank."""

    schema: Literal[1]
    run: Annotated[Run, about("For a config, the engine is `reference`.")]
    budget: BudgetSummary
    ranks: Annotated[list[_Rank], about("For a run, the rank as in a report.")]
    phases: list[PhaseSums]
    rows: list[BudgetRow]
    totals: BudgetFigures
    bounds: Annotated[list[Bound], about("These three are of a run's own steps.")]
    verdicts: list[Verdict]
    findings: list[Finding]
    warnings: list[str]


class BudgetResult(Struct):
    document: Budget
    model: str
    by: str
    rows: list[Row]  # Layers that are alike are folded.
    advice: AdviceResult | None
    gained_tokens: float  # These are the step's tokens, less the drafts that are rejected.
    floors_ns: dict[Limit, float]  # The JSON has these rounded.
    arithmetic_ceiling: float | None  # It is in tokens a second, for a replica.
    narrow_peaks: dict[int, float]  # These are FLOPs a second, by the bits of the model's narrow products.
    uses_memory_share: bool  # It is false where the run's own engine took more.
