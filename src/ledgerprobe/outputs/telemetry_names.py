"""Every name that goes over OpenTelemetry. docs/opentelemetry.md lists them."""

SCOPE = "ledgerprobe"
SERVICE = "ledgerprobe"

# Resource attributes
HOST = "host.name"
ENGINE = "ledgerprobe.engine"
ENGINE_VERSION = "ledgerprobe.engine.version"
DEVICE = "ledgerprobe.device"

# Span attributes
KIND = "ledgerprobe.span.kind"
TIME_BASIS = "ledgerprobe.time.basis"
MODEL = "gen_ai.request.model"
RANK = "ledgerprobe.rank"
PHASE = "ledgerprobe.phase"
TOKENS = "ledgerprobe.tokens"
PADDED_TOKENS = "ledgerprobe.padded_tokens"
REQUESTS = "ledgerprobe.requests"
CONTEXT_TOKENS = "ledgerprobe.context_tokens"
OBSERVED = "ledgerprobe.observed"
FINGERPRINT = "ledgerprobe.fingerprint"
CACHE_STATE = "ledgerprobe.compile_cache.state"
CACHE_KEY = "ledgerprobe.compile_cache.key"
CACHE_SAVE_FAILED = "ledgerprobe.compile_cache.save_failed"
COMPILE_NS = "ledgerprobe.compile_cache.compile_ns"
CACHE_LOAD_NS = "ledgerprobe.compile_cache.load_ns"
LATE_COMPILES = "ledgerprobe.compiles_while_serving"
KV_CACHE_TOKENS = "ledgerprobe.kv_cache_tokens"
GRAPH_MODE = "ledgerprobe.cudagraph_mode"
LAYER = "ledgerprobe.layer"
TERMS = "ledgerprobe.terms"
ESTIMATED = "ledgerprobe.estimated"
PARTIAL = "ledgerprobe.partial"
COUNT_BASIS = "ledgerprobe.kernels.basis"


def figure(column: str) -> str:
    return f"ledgerprobe.{column}"
