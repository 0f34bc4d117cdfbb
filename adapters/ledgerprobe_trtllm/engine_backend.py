"""A built engine runs in C++, where Python sees no step. What can be recorded is its plan."""

import json
import os
from pathlib import Path
from typing import Any

from ledgerprobe.adapter import Startup, record_tensorrt_plan
from ledgerprobe_trtllm.facts import engine_version


def record_plan(engine: Any, rank: int, wall_ns: int) -> None:
    """`engine` is its directory, or one that was built in memory."""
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
