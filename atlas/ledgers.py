"""The rows of docs/atlas.csv: each entry's `budget`, by term, at the atlas's sizes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from atlas.commands import budget, run_ledgerprobe
from atlas.starts import Start

Row = dict[str, Any]
FIGURES = ("kernels", "host_launches", "copies", "weight_bytes", "activation_bytes", "kv_bytes", "flops")
PLAN_OPTIONS = "atlas/trtllm.yaml"


class AtlasStep(NamedTuple):
    phase: str
    batch: int
    context: int

    @property
    def title(self) -> str:
        return f"batch {self.batch}" if self.phase == "decode" else f"prefill of {self.context:,}"


STEPS = (*(AtlasStep("decode", batch, 1024) for batch in (1, 32, 256)), AtlasStep("prefill", 1, 2048))


def emulated_rows(start: Start, run: Path | None = None) -> list[Row]:
    return list(_rows(run or start.run, start, "emulated", start.command))


def planned_rows(like: Start) -> list[Row]:
    """TensorRT-LLM's plan for the same model and parallelism. It is the same on every GPU."""
    arguments = [PLAN_OPTIONS, "--model", like.config, *(["--tp", str(like.tp)] if like.tp > 1 else [])]
    with tempfile.TemporaryDirectory() as scratch:
        run_ledgerprobe("import", *arguments, "-o", scratch)
        return list(_rows(Path(scratch), like, "predicted", " ".join(["ledgerprobe import", *arguments])))


def _rows(run: Path, start: Start, source: str, command: str) -> Iterator[Row]:
    for step in STEPS:
        document = budget(run, *step)
        rank = document["ranks"][0]
        entry = {
            "model": start.model,
            **{name: rank[name] for name in ("engine", "engine_version")},
            "gpu": start.gpu if source == "emulated" else None,
            "tp": start.tp,
            "source": source,
            "layers_started": rank["layers_started"],
        }
        for row in document["rows"]:
            yield {
                **entry,
                **step._asdict(),
                "terms": "+".join(row["terms"]),
                **{name: row[name] for name in FIGURES},
                "estimated": " ".join(name for name in FIGURES if row["basis"].get(name) == "estimated"),
                "partial": " ".join(name for name in FIGURES if name in row["partial"]),
                "command": command,
            }
