"""Chooses the GPU, runs the checks within their time, and writes the archive."""

import platform
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpu_check import TASKS
from gpu_check.archive import write_archive
from gpu_check.stages import Stages
from ledgerprobe import __version__
from ledgerprobe.doctor.trials import Python, TaskFailed
from ledgerprobe.emulator.environment import prepare_emulation
from ledgerprobe.errors import InputError, blaming

_SECONDS_TO_START, _SECONDS_TO_WRITE = 120, 15
_NO_REAL_GPU = "This is the emulated GPU. It shows that the checks run, and says nothing of a real GPU or of any time."


def run_checks(archive: Path, emulate: str | None, seconds: float) -> bool:
    """Returns whether no check failed."""
    deadline = time.monotonic() + seconds - _SECONDS_TO_WRITE
    with blaming(archive):  # This is better learnt now than after five minutes.
        archive.parent.mkdir(parents=True, exist_ok=True)
        archive.open("ab").close()
    with TemporaryDirectory() as folder:
        try:
            python, found = _with_a_gpu(Python(sys.executable, task_seconds=_SECONDS_TO_START), emulate, Path(folder))
        except InputError:
            if not archive.stat().st_size:
                archive.unlink()
            raise
        if found["emulated"]:
            print(_NO_REAL_GPU)
        # A task that hangs must leave time for the others.
        python = python._replace(task_seconds=seconds / 2, deadline=deadline)
        stages, checks = Stages(python, found, Path(folder)), []
        for check in stages.checks():
            print(f"{check.outcome:<10}{check.name:<21}{check.detail}", flush=True)
            checks.append(check)
        results = _description(found) | {"checks": [check._asdict() for check in checks]}
        with blaming(archive):
            write_archive(archive, results, stages.recordings)
    counts = Counter(check.outcome for check in checks)
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    print(f"On {'an' if found['emulated'] else 'a real'} {results['gpu']}: {outcomes}. The archive is {archive}")
    return not counts["failed"]


def _with_a_gpu(python: Python, emulate: str | None, scratch: Path) -> tuple[Python, dict[str, Any]]:
    try:
        if emulate is None:
            found = python.run_task("device", scratch / "real", module=TASKS)
            if found["gpu"]:
                return python, found
            print("PyTorch finds no GPU.")
        python = python._replace(emulation=prepare_emulation(emulate or "H100", [python.path], print))
        found = python.run_task("device", scratch / "emulated", module=TASKS)
    except TaskFailed as error:
        raise InputError(f"PyTorch does not start: {error}") from error
    if not found["gpu"]:
        raise InputError("this PyTorch cannot use the emulated GPU, which needs a build for CUDA 12 or 13")
    return python, found


def _description(found: dict[str, Any]) -> dict[str, Any]:
    commit = None
    with suppress(OSError, subprocess.CalledProcessError):  # A copy of a checkout may have no history.
        git = ["git", "-C", str(Path(__file__).parent), "rev-parse", "HEAD"]
        commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
    versions = {name: found[name] for name in ("python", "cuda", "driver")} | found["packages"]
    return {
        "schema": 1,
        "gpu": f"emulated {found['gpu']}" if found["emulated"] else found["gpu"],
        "emulated": found["emulated"],
        "machine": platform.machine(),
        "versions": {"ledgerprobe": __version__, "commit": commit} | versions,
        "profile": found["profile"],
        "attributes": found["attributes"],
    }
