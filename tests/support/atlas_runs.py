"""Runs of `emulate` that the tests keep. As a script, which `make stored-runs` calls, it records them again."""

import shutil
import tempfile
from pathlib import Path

from atlas.entries import AT_FULL_DEPTH, entry
from tests.support.helpers import ROOT
from tests.support.vllm.store_runs import store

STORED = ROOT / "tests/atlas/stored"
SCALED = {f"{start.model}-{start.engine}": start for start in AT_FULL_DEPTH}
ENTRIES = {
    "marlin-experts": entry("gpt-oss-20b", "vllm", "A100"),
    "small-fp8-products": entry("deepseek-v3", "vllm"),
    "fused-shared-expert": entry("deepseek-v3", "sglang"),
    "triton-attention": entry("llama-3-8b", "sglang", "A100"),
    "sglang-all-reduce": entry("llama-3-70b", "sglang"),
}
STARTS = ENTRIES | SCALED | {f"{name}-whole": AT_FULL_DEPTH[start] for name, start in SCALED.items()}

if __name__ == "__main__":
    for name, start in STARTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            start.record(run := Path(scratch, "run"))
            (run / "engine.log").unlink()
            store(name, Path(scratch), STORED, files=())
    shutil.copy(STORED / "llama-3-8b-vllm.tar.xz", ROOT / "examples/llama-3-8b-run.tar.xz")
