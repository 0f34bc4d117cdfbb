"""The rows of docs/real-server.csv: a layer's launches in a real TensorRT-LLM server, and in the other engines."""

import os
import tempfile
from pathlib import Path

from atlas.commands import answer, run_ledgerprobe
from atlas.entries import entry
from atlas.ledgers import Row

MODEL, BATCH, LAYER = "gpt-oss-120b", 16, 2  # The batch is the recording's.
BESIDE_IT = (entry(MODEL, "vllm"), entry(MODEL, "sglang"))


def recorded_rows() -> list[Row]:
    folder = Path(os.environ["LEDGERPROBE_CORPUS"], "trtllm-b200-gptoss120b-graphs")
    with tempfile.TemporaryDirectory() as run:
        inputs = (folder / "options.yaml", folder / "trace.sqlite.gz")
        run_ledgerprobe("import", *inputs, "--model", BESIDE_IT[0].config, "-o", run)
        return _rows(Path(run), "B200", "recorded")


def real_server_rows() -> list[Row]:
    rows = recorded_rows()
    for start in BESIDE_IT:
        rows += _rows(start.run, start.gpu, "emulated")
    return rows


def _rows(run: Path, gpu: str, source: str) -> list[Row]:
    document = answer("budget", run, "--batch", BATCH, "--context", 1024)
    rank = document["ranks"][0]
    facts = {"engine": rank["engine"], "engine_version": rank["engine_version"], "gpu": gpu, "source": source}
    own = [row for row in document["rows"] if row["layer"] == LAYER and row["kernels"]]
    return [{**facts, "terms": "+".join(row["terms"]), "kernels": row["kernels"]} for row in own]
