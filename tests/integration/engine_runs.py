"""Starts real vLLM engines for the tests."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from helpers import BIN, clean_environment

SCRIPT = Path(__file__).parent / "scripts/engines.py"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
EAGER = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}


class Session(NamedTuple):
    run: Path
    results: list
    stderr: str


def run_engines(directory, engines, *, caches, wrapper=(), probed=True, python=BIN / "python", env=None, status=0):
    """One process runs the engines in turn. In its run, engine n is rank n."""
    directory.mkdir(parents=True, exist_ok=True)
    run, results = directory / "run", directory / "results.json"
    command = [python, SCRIPT, results, json.dumps(engines, default=str)]
    if probed:
        command = [*(wrapper or [BIN / "ledgerprobe", "run"]), "-o", run, "--", *command]
    own = {"VLLM_CACHE_ROOT": caches, "TORCHINDUCTOR_CACHE_DIR": caches / "inductor"}
    environment = clean_environment({**ON_CPU, **own, "VLLM_ENABLE_V1_MULTIPROCESSING": 0, **(env or {})})
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return Session(run, json.loads(results.read_text()) if status == 0 else [], done.stderr)
