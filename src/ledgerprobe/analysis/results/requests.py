"""The results of `report --by request` and `explain --request`."""

from typing import Annotated, Literal

from msgspec import UNSET, Struct, UnsetType

from ledgerprobe.analysis.results import about
from ledgerprobe.analysis.results.ranks import Worker
from ledgerprobe.analysis.results.steps import Clock, TimeAxis

CauseKind = Literal[
    "queue", "prefill", "decode", "other_prompts", "preemption", "compile", "eager", "probe", "stall", "host", "unknown"
]
State = Literal["finished", "aborted", "ended", "unfinished"]


class OtherPrompt(Struct):
    """Another request, whose prompt ran in that time."""

    id: str
    tokens: Annotated[int, about("Those of its prompt that ran then.")]
    time_ns: int


class RequestCause(Struct):
    """A part of a request's time. The parts add up to the whole."""

    kind: CauseKind
    time_ns: Annotated[int | None, about("Null only for a wait that the engine does not tell.")]
    basis: Annotated[Literal["measured", "estimated"], about("Estimated where a step was divided between causes.")]
    detail: str
    prompts: Annotated[list[OtherPrompt], about("The five that took the longest.")] = []


class Request(Struct):
    id: Annotated[str, about("As the engine's logs and spans have it. The choices of one request share it.")]
    engine_id: Annotated[str, about("With all that the engine added to it.")]
    rank: Annotated[int, about("The first of the replica that served it.")]
    state: Annotated[State, about("`ended` where the engine does not tell finished from aborted.")]
    start_ns: Annotated[int, about("From the run's start to its arrival, or to its admission if that is unknown.")]
    prompt_tokens: int
    cached_tokens: Annotated[int | None, about("Of the prompt, when it was first admitted.")]
    output_tokens: int | None
    queue_ns: Annotated[int | None, about("Measured, from its arrival until it was admitted.")]
    ttft_ns: Annotated[int | None, about("Measured, from `start_ns` until the scheduler had its first token.")]
    latency_ns: Annotated[int | None, about("Measured, from `start_ns` until it ended.")]
    preemptions: int
    bytes: Annotated[int | None, about("Estimated: its part of its steps' bytes, on that rank.")]
    bytes_share: Annotated[float | None, about("Of all that rank's bytes, from 0 to 1.")]
    device_ns: Annotated[int | None, about("Estimated: its part of its steps' measured time on the device.")]
    device_share: Annotated[float | None, about("Of all that rank's time on the device, from 0 to 1.")]
    causes: Annotated[
        list[RequestCause] | UnsetType, about("The largest first. In a report, only the slowest have them.")
    ] = UNSET


class ExplainRequest(Struct):
    """ledgerprobe explain --request ID --format json"""

    schema: Literal[1]
    ranks: Annotated[list[Worker], about("Those that served the requests.")]
    clock: Annotated[Clock, about("By which the steps were timed.")]
    time: TimeAxis | None
    requests: Annotated[list[Request], about("Several if it had several prompts or choices, or its id was reused.")]
    warnings: list[str]


class SpreadResult(Struct):
    name: str
    requests: int
    times_ns: tuple[int, int, int, int]  # The median, the 90th and the 99th percentile, and the longest


class RequestsResult(Struct):
    worker: Worker
    slowest: list[Request]
    states: dict[str, int]  # It counts the requests that are kept.
    left_out: int | None
    spreads: list[SpreadResult]
    time: TimeAxis | None
    warnings: list[str]
