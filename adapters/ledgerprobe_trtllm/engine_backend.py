"""A built engine runs in C++, where Python sees no step. What can be recorded is its plan."""

import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

from ledgerprobe.ledger.model import Worker
from ledgerprobe.ledger.plan import ENGINE, HOW_TO_TIME, Plan, kept_config
from ledgerprobe.ledger.startup import Startup
from ledgerprobe.probe import settings
from ledgerprobe.probe.messages import say
from ledgerprobe.store.directory import join_run
from ledgerprobe.store.writer import append_records, stream_path
from ledgerprobe_trtllm.wrapping import Call, around, engine_version

_WORKERS = ("GenerationExecutorWorker", "ExecutorBindingsWorker")  # the second before 0.20
_RUNNERS = {
    "tensorrt_llm.runtime.model_runner_cpp": "ModelRunnerCpp",
    "tensorrt_llm.runtime.model_runner": "ModelRunner",
}
_NO_STEPS = f"the engine backend runs its steps outside Python, so this is its plan; {HOW_TO_TIME}"


def hook_loaders() -> None:
    for name in _WORKERS:
        around(getattr(sys.modules.get("tensorrt_llm.executor.worker"), name, None), "__init__", after=_after_worker)
    for module, name in _RUNNERS.items():
        around(getattr(sys.modules.get(module), name, None), "from_dir", after=_after_runner)


def _after_worker(call: Call) -> None:
    worker, engine = call.arguments["self"], call.arguments.get("engine")
    if type(getattr(worker, "engine", None)).__name__ == "Executor":
        _record(engine[worker.rank] if isinstance(engine, list) else engine, worker.rank, call)


def _after_runner(call: Call) -> None:
    _record(call.arguments["engine_dir"], call.arguments.get("rank", 0), call)


def _record(engine: Any, rank: int, call: Call) -> None:
    """`engine` is its directory, or one that was built in memory."""
    wall_ns = time.perf_counter_ns() - call.started_ns
    if isinstance(engine, str | os.PathLike):
        name, config = Path(engine).absolute().name, json.loads(Path(engine, "config.json").read_bytes())
    else:
        name, config = "engine", json.loads(json.dumps(engine.config.to_dict(), default=_plain))
    worker = Worker(
        engine=ENGINE,
        engine_version=engine_version(),
        model=name,
        device=_device(),
        rank=rank,
        world_size=_world_size(config),
        host=socket.gethostname(),
        started_ns=time.time_ns(),
        observe="import",
        source=name,
    )
    join_run(run := Path(os.environ[settings.RUN]))
    plan, startup = Plan(config=kept_config(config)), Startup(wall_ns)
    records = {"worker": worker, "plan": plan, "startup": startup, "warning": _NO_STEPS, "closed": True}
    append_records(stream_path(run, rank), records.items())
    if rank == 0:
        say(_NO_STEPS)


def _plain(value: Any) -> Any:
    return getattr(value, "value", None) or str(value)


def _world_size(config: dict[str, Any]) -> int:
    mapping, builder = config.get("pretrained_config", {}).get("mapping", {}), config.get("builder_config", {})
    return int(mapping.get("world_size") or builder.get("tensor_parallel", 1) * builder.get("pipeline_parallel", 1))


def _device() -> str:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return str(cuda.get_device_name()) if cuda and cuda.is_initialized() else "unknown"
