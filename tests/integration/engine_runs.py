"""Starts real vLLM engines for the tests. One process runs its engines in turn, and in its run the nth is life n."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from helpers import BIN, clean_environment

SCRIPT = Path(__file__).parent / "scripts/engines.py"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
EAGER = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}


class Session(NamedTuple):
    run: Path
    results: list
    output: str


def _own_caches(caches):
    return {"VLLM_CACHE_ROOT": caches, "TORCHINDUCTOR_CACHE_DIR": caches / "inductor"}


def run_wrapped(directory, engines, *, wrapper=(BIN / "ledgerprobe", "run"), python=BIN / "python", env=None, status=0):
    """In a new process, under `ledgerprobe run`."""
    run, results = directory / "run", directory / "results.json"
    command = [*wrapper, "-o", run, "--", python, SCRIPT, results, json.dumps(engines, default=str)]
    environment = clean_environment({**ON_CPU, **_own_caches(directory / "caches"), **(env or {})})
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return Session(run, json.loads(results.read_text()) if status == 0 else [], done.stderr)


class Forks:
    """In a fork of a process that has only imported vLLM. The environment variable turns the probe on."""

    def __init__(self, directory, python=BIN / "python"):
        replies, to_us = os.pipe()
        self._replies, self._log = os.fdopen(replies), directory / "imports.log"
        with self._log.open("wb") as log:
            self._parent = subprocess.Popen(
                [python, SCRIPT, "--jobs", str(to_us)],
                env=clean_environment({**ON_CPU, **_own_caches(directory)}),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[to_us],
                text=True,
            )
        os.close(to_us)

    def run(self, directory, engines, *, caches=None, probed=True, env=None):
        directory.mkdir(parents=True, exist_ok=True)
        run, results, log = directory / "run", directory / "results.json", directory / "log"
        variables = {**(_own_caches(caches) if caches else {}), **({"LEDGERPROBE_RUN": run} if probed else {})}
        job = {"engines": engines, "output": results, "log": log, "env": {**variables, **(env or {})}}
        print(json.dumps(job, default=str), file=self._parent.stdin, flush=True)
        assert self._replies.readline() == "0\n", (log if log.exists() else self._log).read_text()[-6000:]
        return Session(run, json.loads(results.read_text()), log.read_text())

    def close(self):
        self._parent.stdin.close()
        self._parent.wait()
        self._replies.close()
