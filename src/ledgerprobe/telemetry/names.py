"""Every name that is sent or scraped. docs/telemetry-names.md lists them."""

from typing import Literal, NamedTuple

SCOPE = "ledgerprobe"
SERVICE = "ledgerprobe"

# Resource attributes
SERVICE_NAME = "service.name"
INSTANCE = "service.instance.id"
HOST = "host.name"
ENGINE_VERSION = "ledgerprobe.engine_version"
DEVICE = "ledgerprobe.device"
NOT_REAL = "ledgerprobe.not_real"

# Who ran: on every metric point and root span, since backends differ in which resource attributes they keep.
RUN = "ledgerprobe.run"
ENGINE = "ledgerprobe.engine"
MODEL = "gen_ai.request.model"
RANK = "ledgerprobe.rank"
LIFE = "ledgerprobe.life"
EMULATED = "ledgerprobe.emulated"
LAYERS_STARTED = "ledgerprobe.layers_started"
CACHE_STATE = "ledgerprobe.compile_cache.state"
# From the user's resource. Under their own names, a backend that promotes them would get each label twice.
POD = "ledgerprobe.pod"
NODE = "ledgerprobe.node"

# Attributes of points and spans
PHASE = "ledgerprobe.phase"
LAYER = "ledgerprobe.layer"
TERMS = "ledgerprobe.terms"
FINGERPRINT = "ledgerprobe.fingerprint"
CACHE_KEY = "ledgerprobe.compile_cache.key"
GRAPH_MODE = "ledgerprobe.cudagraph_mode"
PARTIAL = "ledgerprobe.partial"

# Attributes of points
OPERAND = "ledgerprobe.operand"
STAGE = "ledgerprobe.stage"
ACTIVITY = "ledgerprobe.activity"
LOST = "ledgerprobe.lost"
FIGURE = "ledgerprobe.figure"
FIGURE_BASIS = "ledgerprobe.figure_basis"
LAYERS_PER_SERIES = "ledgerprobe.layers_per_series"
GPU = "ledgerprobe.gpu"
CHECK = "ledgerprobe.check"

# Attributes of spans
KIND = "ledgerprobe.span.kind"
TIME_BASIS = "ledgerprobe.time.basis"
CLOCK = "ledgerprobe.time.clock"
HOST_TIME = "ledgerprobe.host_ns"
BYTES_PER_SECOND = "ledgerprobe.bytes_per_second"
TOKENS = "ledgerprobe.tokens"
PADDED_TOKENS = "ledgerprobe.padded_tokens"
REQUESTS = "ledgerprobe.requests"
CONTEXT_TOKENS = "ledgerprobe.context_tokens"
OBSERVED = "ledgerprobe.observed"
MERGED_BY = "ledgerprobe.merged_by"
FEWEST_WEIGHT_BYTES = "ledgerprobe.weight_bytes_min"
MOST_WEIGHT_BYTES = "ledgerprobe.weight_bytes_max"
CACHE_REASON = "ledgerprobe.compile_cache.reason"
CACHE_WHY_COLD = "ledgerprobe.compile_cache.why_cold"
CACHE_SAVE_FAILED = "ledgerprobe.compile_cache.save_failed"
KV_CACHE_TOKENS = "ledgerprobe.kv_cache_tokens"

# Attributes of requests' spans
REQUEST_ID = "gen_ai.request.id"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
ENGINE_REQUEST_ID = "ledgerprobe.request.engine_id"
CACHED_TOKENS = "ledgerprobe.request.cached_tokens"
TTFT = "ledgerprobe.request.ttft_ns"
PREEMPTIONS = "ledgerprobe.request.preemptions"
ABORTED = "ledgerprobe.request.aborted"
REQUEST_CAUSE = "ledgerprobe.request.cause"


def request_time(cause: str) -> str:
    return f"ledgerprobe.request.time.{cause}_ns"


def figure(column: str) -> str:
    return f"ledgerprobe.{column}"


def basis(column: str) -> str:
    return f"ledgerprobe.basis.{column}"


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: str  # values in seconds are given to the encoder in nanoseconds
    description: str


def _counter(name: str, unit: str, description: str) -> Metric:
    return Metric(f"ledgerprobe.{name}", "counter", unit, description)


def _gauge(name: str, unit: str, description: str) -> Metric:
    return Metric(f"ledgerprobe.{name}", "gauge", unit, description)


STEPS = _counter("steps", "{step}", "Engine steps")
STEP_TIME = _counter("step.time", "s", "Measured time in steps; in a live run, the host's")
STEP_TOKENS = _counter("step.tokens", "{token}", "Tokens that steps computed")
STEP_PADDED_TOKENS = _counter("step.padded_tokens", "{token}", "The same with padding")
STEP_REQUESTS = _counter("step.requests", "{request}", "Batch sizes, summed over steps")
STEP_CONTEXT = _counter("step.context_tokens", "{token}", "Cached tokens that attention covered")
STEP_DURATION = Metric("ledgerprobe.step.duration", "histogram", "s", "The same for one step")
STEP_DEVICE_TIME = _counter("step.device_time", "s", "Measured time of the steps that were timed on the device")
STEP_DEVICE_DURATION = Metric("ledgerprobe.step.device_duration", "histogram", "s", "The same for one step")
DEVICE_STEPS = _counter("device.steps", "{step}", "Steps that were timed on the device")
DEVICE_BUSY = _counter("device.busy", "s", "Measured time that the device spent on those steps")
DEVICE_GAPS = _counter("device.gaps", "{step}", "Steps for which the device's wait was timed")
DEVICE_IDLE = _counter("device.idle", "s", "Measured time that the device waited, for those steps")

KERNELS = _counter("kernels", "{kernel}", "Launches")
GRAPH_KERNELS = _counter("graph_kernels", "{kernel}", "Launches that ran inside a CUDA graph")
HOST_LAUNCHES = _counter("host_launches", "{launch}", "Launch calls; a graph replay is one")
COPIES = _counter("copies", "{copy}", "Device memcpys and memsets")
TRAFFIC = _counter("traffic", "By", "Logical reads and writes, derived from operands")
DRAM_TRAFFIC = _counter("dram.traffic", "By", "Traffic from hardware counters")
FLOPS = _counter("flops", "{flop}", "The model's FLOPs, derived from operands")
KERNEL_TIME = _counter("kernel.time", "s", "Device time in kernels")
WAITING_TIME = _counter("kernel.waiting.time", "s", "Time that kernels waited after an early launch")
COPY_TIME = _counter("copy.time", "s", "Device time in memcpys and memsets")
TERM_BANDWIDTH = _gauge("term.bandwidth", "By/s", "Derived bytes over the time of their launches, since the start")

LAYER_KERNELS = _counter("layer.kernels", "{kernel}", "Launches by layer")
LAYER_TRAFFIC = _counter("layer.traffic", "By", "Logical reads and writes by layer")
LAYER_FLOPS = _counter("layer.flops", "{flop}", "The model's FLOPs by layer")
LAYER_KERNEL_TIME = _counter("layer.kernel.time", "s", "Device time in kernels by layer")

RANK_INFO = _gauge("rank.info", "", "Always 1; its attributes describe the rank")
BASIS_INFO = _gauge("basis.info", "", "Always 1; its attributes say where a figure came from")
CHECK_HOLDS = _gauge("check.holds", "", "1 while a check of the ledger holds, and else 0")
STARTUP_TIME = _gauge("startup.time", "s", "Measured start-up time")
KV_CAPACITY = _gauge("kv_cache.capacity", "{token}", "Tokens that the KV cache holds")
PEAK_BANDWIDTH = _gauge("device.peak_bandwidth", "By/s", "Memory bandwidth on the maker's data sheet")
LATE_COMPILES = _counter("serving.compiles", "{compile}", "Compiles after start-up")
LATE_COMPILE_TIME = _counter("serving.compile.time", "s", "Measured time in those compiles")

GPU_TRAFFIC = _counter("gpu.traffic", "By", "The whole device's measured DRAM traffic")
GPU_TRAFFIC_TIME = _counter("gpu.traffic.time", "s", "The time over which that traffic was measured")
GPU_ENERGY = _counter("gpu.energy", "J", "The whole device's measured energy")
GPU_ENERGY_TIME = _counter("gpu.energy.time", "s", "The time over which that energy was measured")
GPU_TOKEN_SHARE = _gauge("gpu.token_share", "1", "One over the number of ranks that compute the same tokens")

PROBE_TIME = _counter("probe.time", "s", "The probe's own measured time in the engine")
PROBE_OBSERVED = _counter("probe.observed_steps", "{step}", "Steps that the probe observed")
PROBE_COVERAGE = _gauge("probe.coverage", "1", "Share of bytes that are not estimated")
PROBE_DROPS = _counter("probe.drops", "{item}", "What the probe or the reader let go")

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
