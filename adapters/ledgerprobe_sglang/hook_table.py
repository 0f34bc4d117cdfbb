"""Every function of SGLang's that the adapter hooks to record a run."""

from ledgerprobe.adapter import HookPoint
from ledgerprobe_sglang import SCHEDULER_MODULE

_SCHEDULER = [f"{SCHEDULER_MODULE}:Scheduler"]
_RUNNER = ["sglang.srt.model_executor.model_runner:ModelRunner"]
_PREFILL = ["sglang.srt.model_executor.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner"]
_HEAD = ["sglang.srt.layers.logits_processor:LogitsProcessor"]
_REQUEST = ["sglang.srt.managers.schedule_batch:Req"]
_STATISTICS = ["sglang.srt.observability.req_time_stats:SchedulerReqTimeStats"]
_NO_REQUESTS = "requests are missing"

# Their callbacks are methods of `Steps`.
STEP_HOOKS = (
    HookPoint("scheduler", "run_batch", "no step is recorded", "begin", "after_batch", "drop", defined_in=_SCHEDULER),
    HookPoint("scheduler", "launch_batch_sample_if_needed", None, "before_sampling", "end", "drop"),
    HookPoint("model", "forward", "only graphs count in the layers", "before_model"),
    HookPoint(
        "prefill_graphs",
        "load_batch",
        "a prefill graph's padding is unknown",
        after="before_prefill_graph",
        defined_in=_PREFILL,
    ),
    HookPoint("heads", "forward", "the head counts in the forward pass", "before_head", defined_in=_HEAD),
    HookPoint("runner", "forward", "the sampler counts with the head", after="before_sampling", defined_in=_RUNNER),
    HookPoint("draft_models", "forward", "only a drafter's graphs are counted", "before_draft_pass", "go_on_drafting"),
    # These three are EAGLE's and MTP's. Other drafters' bookkeeping counts as input preparation or the sampler.
    HookPoint("drafter", "draft", None, "before_drafts", "after_drafts"),
    HookPoint("drafter", "_draft_extend_for_prefill", None, "go_on_drafting"),
    HookPoint("drafter", "_draft_extend_for_decode", None, "go_on_drafting"),
)

# Their callbacks are methods of `Requests`. SGLang calls each only when that happens to a request.
REQUEST_HOOKS = (
    HookPoint("statistics", "set_prefill_finished_time", _NO_REQUESTS, "first_token", defined_in=_STATISTICS),
    HookPoint("statistics", "set_completion_time", _NO_REQUESTS, "finish", defined_in=_STATISTICS),
    HookPoint("request", "reset_for_retract", _NO_REQUESTS, "preempt", defined_in=_REQUEST),
    HookPoint("scheduler", "send_abort_output", _NO_REQUESTS, "abort", defined_in=_SCHEDULER),
)

# Their callbacks are methods of `SchedulerLife`. Only the first two are needed for a ledger.
LIFE_HOOKS = (
    HookPoint(
        "scheduler",
        "init_all_cuda_graphs",
        "the probe cannot start",
        "start_probe",
        "after_capture",
        defined_in=_SCHEDULER,
    ),
    HookPoint(
        "scheduler", "run_event_loop", "the probe cannot start", "end_startup", "close", "close", defined_in=_SCHEDULER
    ),
    HookPoint(
        "scheduler", "handle_rpc_request", "a script's last steps may be lost", "close_if_asked", defined_in=_SCHEDULER
    ),
    HookPoint(
        "runner", "update_model_fields", "weights that move are lost sight of", after="map_model", defined_in=_RUNNER
    ),
    HookPoint(
        "profiler", "_init_profile", "--kernel-timing does not stand back for /start_profile", "yield_to_profiler"
    ),
)
