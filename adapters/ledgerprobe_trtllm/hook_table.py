"""Every function of TensorRT-LLM's that the adapter hooks to record a run."""

import sys
from collections.abc import Iterable
from typing import Any

from ledgerprobe.adapter import HookPoint

_PACKAGE = "tensorrt_llm._torch.pyexecutor"
_EXECUTOR = [f"{_PACKAGE}.py_executor:PyExecutor"]
_CREATOR = [f"{_PACKAGE}.py_executor_creator"]
_GRAPHS = [f"{_PACKAGE}.cuda_graph_runner:CUDAGraphRunner"]
_ENCODERS = [
    f"{_PACKAGE}.encoder_executor:EncoderExecutor",
    f"{_PACKAGE}.scheduled_encoder_executor:ScheduledEncoderExecutor",
]
_WORKERS = [f"tensorrt_llm.executor.worker:{name}" for name in ("GenerationExecutorWorker", "ExecutorBindingsWorker")]
_RUNNERS = ["tensorrt_llm.runtime.model_runner_cpp:ModelRunnerCpp", "tensorrt_llm.runtime.model_runner:ModelRunner"]

# Their callbacks are methods of `Starts`. Each is added as soon as its module has been imported.
START_HOOKS = (
    HookPoint(
        "creator", "create_py_executor", None, "begin_loading", "end_loading", "end_loading", defined_in=_CREATOR
    ),
    HookPoint(
        "executor", "__init__", "the probe cannot start", "before_warm_up", "after_warm_up", defined_in=_EXECUTOR
    ),
    HookPoint("executor", "shutdown", "the last steps may be lost", "before_shutdown", "close", defined_in=_EXECUTOR),
    # From 1.3, these serve the models that generate nothing.
    HookPoint("encoder", "__init__", None, "before_warm_up", "after_encoders_warm_up", defined_in=_ENCODERS),
    HookPoint("encoder", "shutdown", None, "before_shutdown", "close", defined_in=_ENCODERS),
    # Up to 1.2, these load a built engine.
    HookPoint("worker", "__init__", None, "begin_loading_engine", "after_worker", defined_in=_WORKERS),
    HookPoint("runner", "from_dir", None, "begin_loading_engine", "after_runner", defined_in=_RUNNERS),
)

# Their callbacks are methods of `Steps`.
STEP_HOOKS = (
    HookPoint(
        "executor", "_forward_step", "no step is recorded", "begin", "after_forward", "drop", defined_in=_EXECUTOR
    ),
    HookPoint(
        "executor", "_sample_async", "the sampler is missing", "before_sampling", "end", "drop", defined_in=_EXECUTOR
    ),
    HookPoint(
        "executor", "_event_loop_wrapper", "the last step may be incomplete", after="leave_thread", defined_in=_EXECUTOR
    ),
    HookPoint("model", "forward", "only graphs count in the layers", "before_model"),
    # The executor catches this one's errors, and fails the requests.
    HookPoint("model_engine", "forward", "a step that fails is counted", on_error="drop"),
    HookPoint(
        "graphs",
        "capture",
        "a capture's trial passes count in its step",
        "before_capture",
        "after_capture",
        "after_capture",
        defined_in=_GRAPHS,
    ),
    # These are for a draft model that has an engine of its own. Other drafters run inside the model's `forward`.
    HookPoint("drafter", "prepare_draft_tokens", "the drafter is missing", "before_drafts", on_error="drop"),
    HookPoint("drafter", "generate_draft_tokens_with_overlap", None, "before_drafts", on_error="drop"),
    HookPoint("draft_model", "forward", None, "before_draft_pass", "go_on_drafting"),
    HookPoint("encoder", "batch_forward", None, "begin_encoding_batch", "end", "drop"),
    HookPoint("encoder", "_run", None, "begin_encoding_requests", "end", "drop"),
)

# Their callbacks are methods of `Requests`.
REQUEST_HOOKS = (
    HookPoint(
        "executor", "_update_requests", "first tokens have no time", after="note_first_tokens", defined_in=_EXECUTOR
    ),
    HookPoint("executor", "_terminate_request", "no request is seen to end", "note_end", defined_in=_EXECUTOR),
)


def imported_owners(table: Iterable[HookPoint]) -> dict[str, list[Any]]:
    """By their names in the table, the classes and modules that this process has imported so far."""
    owners: dict[str, list[Any]] = {}
    for point in table:
        owners[point.owner] = []
        for place in point.defined_in:
            module_name, _, class_name = place.partition(":")
            module = sys.modules.get(module_name)
            owners[point.owner].append(getattr(module, class_name, None) if class_name else module)
    return owners
