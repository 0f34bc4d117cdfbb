"""A built engine runs in C++, where Python sees no step. What can be recorded is its plan."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from ledgerprobe.adapter import Startup, record_tensorrt_plan
from ledgerprobe_trtllm.startup_calls import StartupCall, around, engine_version

_WORKERS = ("GenerationExecutorWorker", "ExecutorBindingsWorker")  # the second before 0.20
_RUNNERS = {
    "tensorrt_llm.runtime.model_runner_cpp": "ModelRunnerCpp",
    "tensorrt_llm.runtime.model_runner": "ModelRunner",
}


def hook_loaders() -> None:
    for name in _WORKERS:
        around(getattr(sys.modules.get("tensorrt_llm.executor.worker"), name, None), "__init__", after=_after_worker)
    for module, name in _RUNNERS.items():
        around(getattr(sys.modules.get(module), name, None), "from_dir", after=_after_runner)


def _after_worker(call: StartupCall) -> None:
    worker, engine = call.arguments["self"], call.arguments.get("engine")
    if type(getattr(worker, "engine", None)).__name__ == "Executor":
        _record(engine[worker.rank] if isinstance(engine, list) else engine, worker.rank, call)


def _after_runner(call: StartupCall) -> None:
    _record(call.arguments["engine_dir"], call.arguments.get("rank", 0), call)


def _record(engine: Any, rank: int, call: StartupCall) -> None:
    """`engine` is its directory, or one that was built in memory."""
    wall_ns = time.perf_counter_ns() - call.started_ns
    if isinstance(engine, str | os.PathLike):
        name, config = Path(engine).absolute().name, json.loads(Path(engine, "config.json").read_bytes())
    else:
        name, config = "engine", json.loads(json.dumps(engine.config.to_dict(), default=_plain))
    version, world_size = engine_version(), _world_size(config)
    record_tensorrt_plan(config, Startup(wall_ns), name=name, engine_version=version, rank=rank, world_size=world_size)


def _plain(value: Any) -> Any:
    return getattr(value, "value", None) or str(value)


def _world_size(config: dict[str, Any]) -> int:
    mapping, builder = config.get("pretrained_config", {}).get("mapping", {}), config.get("builder_config", {})
    return int(mapping.get("world_size") or builder.get("tensor_parallel", 1) * builder.get("pipeline_parallel", 1))
