"""What a rank is, and how it started."""

from typing import Annotated

from msgspec import UNSET, Struct, UnsetType

from ledgerprobe.analysis.results import about
from ledgerprobe.ledger.compile_cache import State


class Run(Struct, kw_only=True):
    engine: str
    engine_version: str | None
    model: str
    device: str
    emulated: Annotated[bool, about("Whether it ran on the emulated GPU, which takes no time.")]


class Engine(Run, kw_only=True):
    not_real: Annotated[str | None, about("On the emulated GPU, what is not real.")]
    life: Annotated[int, about("Above 1 for an engine that started again into its run.")]
    layers_started: Annotated[int | None, about("Where the ledger is scaled from so many layers to the model's depth.")]


class Worker(Engine):
    rank: int
    host: str
    source: str | None


class ChangedValue(Struct):
    name: str
    before: str | None
    after: str | None


class CacheEvidence(Struct):
    artifacts_loaded: int
    artifacts_built: int
    graphs_loaded: int
    graphs_compiled: int
    autotuner_hits: int | None
    autotuner_misses: int | None
    load_failures: list[str]
    libraries_loaded: Annotated[
        int | UnsetType, about("Only of an engine that builds kernel libraries of its own.")
    ] = UNSET
    libraries_built: int | UnsetType = UNSET


class CompileCache(Struct):
    state: State | None
    reason: str
    evidence: CacheEvidence | None
    save_failed: bool | None
    compile_ns: int | None
    load_ns: int | None
    key: str | None
    why_cold: str | None
    miss_causes: list[ChangedValue]
    factors: dict[str, str]


class LateCompile(Struct):
    function: str | None
    wall_ns: int
    start_ns: Annotated[int | None, about("From the worker's start.")]


class LayerWeights(Struct):
    layer: int
    parameter_bytes: int
    seen_bytes: int
    unseen: list[str]
    share: float


class UnknownKernel(Struct):
    name: str
    kernels: int
    device_ns: int


class Attributed(Struct):
    share: float
    gemm_share: float
    largest_unknown: list[UnknownKernel]


class Overhead(Struct):
    """The probe's own time since serving began, measured."""

    counting_ns: Annotated[int, about("One ordinary step of each flush stands for the others.")]
    observing_ns: Annotated[int, about("An upper bound.")]
    writing_ns: int
    kernel_timing_ns: int
    skipped_observations: int
    dropped_steps: int
    estimated_steps: Annotated[int, about("Of these, only times and sizes were taken.")]


class Rank(Worker, kw_only=True):
    layers: int | None
    attributed: Attributed | None
    compile_cache: CompileCache
    fingerprint: str | None
    startup_ns: int | None
    weights_load_ns: int | None
    kv_cache_tokens: int | None
    settings: dict[str, str]
    compiles_while_serving: list[LateCompile]
    weights_seen: list[LayerWeights]
    overlapped_scheduling: bool | None
    graphs_captured: int | None
    capture_ns: int | None
    timed_steps: Annotated[int | None, about("Those that --kernel-timing timed.")]
    overhead: Overhead | None
