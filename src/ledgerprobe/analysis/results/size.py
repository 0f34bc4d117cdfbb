"""The result of `size`."""

from typing import Annotated, Literal

from msgspec import Struct

from ledgerprobe.analysis.results import about, one_of
from ledgerprobe.analysis.results.budget import EXPECTED_ERROR, Cause, Speculation

Mode = Literal["together", "apart"]
BatchLimit = Literal["memory", "ttft", "tpot", "max_requests", "max_tokens"]


class Workload(Struct):
    prompt: int
    answer: int
    requests_per_second: Annotated[float | None, about("Of Poisson arrivals. Null with `concurrency`.")]
    concurrency: Annotated[int | None, about("Clients that each send a request when their last one ends.")]
    prefix_hit_rate: Annotated[float, about("The share of the prompts' tokens that are cached already.")]
    spread: Annotated[float | None, about("The lengths' deviation over their mean. Null with a run's own requests.")]
    ttft_ms: float | None
    tpot_ms: float | None
    percentile: Annotated[float, about("Of the requests, at which the targets are judged.")]
    max_load: float
    from_run: list[Annotated[str, one_of("prompt", "answer", "requests_per_second", "prefix_hit_rate")]]


class ExpectedErrors(Struct):
    """About four real servers in five were within these shares. A percentile is given the error of its mean."""

    ttft: float = 0.65
    tpot: float = EXPECTED_ERROR
    throughput: Annotated[float, about("Also of the costs.")] = EXPECTED_ERROR


class Pool(Struct, kw_only=True):
    gpus: int
    tp: int
    ep: int
    dp: Annotated[int, about("Copies of attention in all replicas, so the pool has tp * dp * pp GPUs.")]
    pp: int
    replicas: int
    batch: Annotated[int, about("Requests in one rank's step, on average under the workload.")]
    max_batch: Annotated[int, about("The largest that meets the targets.")]
    limit: Annotated[BatchLimit, about("What sets `max_batch`.")]
    bound: Annotated[Cause, about("What takes most of a step's time. `launch` is the kernels' floors.")]


class Layout(Pool):
    """The pool's keys are those of the replicas that decode, but `gpus` counts those of `prefill` too."""

    gpu: str
    mode: Mode
    ttft_ms: Annotated[float, about("The mean, with the time in the queue.")]
    tpot_ms: Annotated[float, about("The mean.")]
    ttft_percentile_ms: Annotated[float, about("At the workload's `percentile`.")]
    tpot_percentile_ms: Annotated[float, about("At the workload's `percentile`.")]
    requests_per_second: Annotated[float, about("The workload's rate, or that which its clients reach.")]
    preemptions_per_request: float
    max_requests_per_second: Annotated[float, about("Of the whole fleet, within the targets.")]
    tokens_per_second_per_gpu: Annotated[float, about("Of answers, at the workload's rate.")]
    cost_per_hour: float | None
    cost_per_million_tokens: Annotated[float | None, about("Of answers, at the workload's rate.")]
    calibrated: bool
    prefill: Pool | None
    warnings: list[str]


class Miss(Struct):
    """For a GPU that has no layout: the target that its nearest misses, and its time for one request."""

    gpu: str
    limit: Annotated[str, one_of("memory", "ttft", "tpot")]
    best_ms: float | None
    gpus: Annotated[int, about("Of that nearest layout.")]


class Size(Struct):
    """ledgerprobe size --format json. Every figure is predicted."""

    schema: Literal[1]
    model: str
    emulated: Annotated[bool, about("Whether the launches are those of a run on the emulated GPU.")]
    layers_started: Annotated[int | None, about("Where the run is scaled from so many layers to the model's depth.")]
    basis: Literal["predicted"]
    expected_error: Annotated[float, about("Of TPOT and throughput, as a share.")]
    expected_errors: ExpectedErrors
    workload: Workload
    speculation: Speculation | None
    layouts: Annotated[list[Layout], about("Fewest GPUs first.")]
    misses: list[Miss]
    warnings: list[str]


class SizeResult(Struct):
    document: Size
    source: str  # It says in words where the launches come from.
    left_out: int  # So many more layouts would serve.


class CurvePoint(Struct):
    batch: int
    tpot_ms: float
    tokens_per_gpu: float
