"""Every function of vLLM's that the adapter hooks to record a run."""

from ledgerprobe.adapter import HookPoint

_WORKER = ["vllm.v1.worker.gpu_worker:Worker"]
_SCHEDULER = ["vllm.v1.core.sched.scheduler:Scheduler"]
_NO_REQUESTS = "requests are missing"
_RUNNER = ["vllm.v1.worker.gpu.model_runner:GPUModelRunner", "vllm.v1.worker.gpu_model_runner:GPUModelRunner"]

# Their callbacks are methods of `Steps`.
STEP_HOOKS = (
    HookPoint("worker", "execute_model", "no step is recorded", "begin", "after_execution", "drop", defined_in=_WORKER),
    HookPoint(
        "worker", "sample_tokens", "the sampler is missing", "before_sampling", "end", "drop", defined_in=_WORKER
    ),
    HookPoint(
        "worker",
        "execute_dummy_batch",
        "an idle replica's passes are missing",
        "begin_idle",
        "end",
        "drop",
        defined_in=_WORKER,
    ),
    HookPoint(
        "context",
        "override_forward_context",
        "only full graphs count in the layers",
        "before_pass",
        "after_pass",
        around_block=True,
        defined_in=["vllm.forward_context"],
    ),
    HookPoint("models", "compute_logits", "the head is sampled with the sampler", "before_head", "after_head"),
    HookPoint("drafter", "propose", "the drafter's own bookkeeping counts as the sampler", "before_drafts"),
    HookPoint("drafter", "on_multi_step_decode_begin", None, "before_later_drafts"),
    HookPoint("encoder", "embed_multimodal", "an encoder's FLOPs are unknown", "before_encoder", "after_encoder"),
    HookPoint("replicas", "cpu_all_reduce_", "shared experts' work is estimated", after="after_agreement"),
)

# Their callbacks are methods of `Requests`. The two that every step calls are idle unless a prompt is under way.
REQUEST_HOOKS = (
    HookPoint("scheduler", "add_request", _NO_REQUESTS, "arrive", defined_in=_SCHEDULER),
    HookPoint(
        "scheduler",
        "schedule",
        _NO_REQUESTS,
        after="after_schedule",
        defined_in=_SCHEDULER,
        only_while="with_prompt_left",
    ),
    HookPoint(
        "scheduler",
        "update_from_output",
        _NO_REQUESTS,
        after="after_output",
        defined_in=_SCHEDULER,
        only_while="before_first_token",
    ),
    HookPoint("scheduler", "_preempt_request", _NO_REQUESTS, "preempt", defined_in=_SCHEDULER),
    HookPoint("scheduler", "_free_request", _NO_REQUESTS, "finish", defined_in=_SCHEDULER),
    HookPoint("scheduler", "shutdown", None, "close"),
)

# Their callbacks are methods of `WorkerLife`. Only the first is needed for a ledger.
LIFE_HOOKS = (
    HookPoint(
        "worker",
        "compile_or_warm_up_model",
        "the probe cannot start",
        "begin_startup",
        "end_startup",
        defined_in=_WORKER,
    ),
    HookPoint("worker", "load_model", "loading is not timed", "before_loading", "after_loading", defined_in=_WORKER),
    HookPoint(
        "runner",
        "capture_model",
        "capture is not timed",
        "before_capture",
        "after_capture",
        "after_capture",
        defined_in=_RUNNER,
    ),
    HookPoint("worker", "shutdown", "the run is closed only at exit", "close", defined_in=_WORKER),
    HookPoint("worker", "extend_kv_cache", None, after="after_extension"),
    *(
        HookPoint("worker", moves_weights, None, after="map_model")
        for moves_weights in ("reload_weights", "update_weights", "finish_weight_update", "wake_up")
    ),
)
