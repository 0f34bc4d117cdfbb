"""Runs the self-check's tasks in the engine's Python, each in a process of its own."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ledgerprobe.launcher.environment import probed_environment

_TASK_SECONDS = 900


class Check(NamedTuple):
    name: str
    outcome: Literal["ok", "failed", "skipped", "measured"]
    detail: str
    figures: dict[str, Any] | None = None


def check(name: str, holds: bool, detail: str, figures: dict[str, Any] | None = None) -> Check:
    return Check(name, "ok" if holds else "failed", detail, figures)


class TaskFailed(Exception):
    def __init__(self, output: str) -> None:
        self.last_lines = output.strip().splitlines()[-40:] or ["no output"]
        super().__init__(self.last_lines[-1])


def run_task(python: str, task: str, directory: Path, arguments: Sequence[str] = (), under: Sequence[str] = ()) -> Any:
    directory.mkdir()
    command = [*under, python, "-m", "ledgerprobe.probe.selfcheck", task, str(directory), *arguments]
    try:
        done = subprocess.run(
            command,
            env=probed_environment(directory / "unused", None),
            cwd=directory,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TASK_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TaskFailed(str(error)) from error
    if done.returncode or not (directory / "result.json").exists():
        raise TaskFailed(done.stdout + done.stderr)
    return json.loads((directory / "result.json").read_text())
