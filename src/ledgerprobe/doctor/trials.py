"""Runs the self-check's tasks in the engine's Python, each in a process of its own."""

import json
import math
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal, NamedTuple

from ledgerprobe.emulator.environment import Emulation
from ledgerprobe.launcher.environment import probed_environment

_SELF_CHECK = "ledgerprobe.probe.selfcheck"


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

    def as_check(self, name: str) -> Check:
        return Check(name, "failed", str(self), {"output": self.last_lines})


class OutOfTime(TaskFailed):
    """The time for all the tasks has passed, which is no fault of this one."""

    def as_check(self, name: str) -> Check:
        return Check(name, "skipped", str(self))


class Python(NamedTuple):
    """One that has torch."""

    path: str
    emulation: Emulation | None = None
    task_seconds: float = 900
    deadline: float = math.inf  # by time.monotonic

    def run_task(
        self,
        task: str,
        directory: Path,
        arguments: Sequence[str] = (),
        under: Sequence[str] = (),
        module: str = _SELF_CHECK,
    ) -> Any:
        """The task leaves its result in `directory`, which is made for it."""
        directory.mkdir(parents=True)
        status, output = self.run([*under, self.path, "-m", module, task, str(directory), *arguments], directory)
        if status or not (directory / "result.json").exists():
            raise TaskFailed(output)
        return json.loads((directory / "result.json").read_text())

    def run(self, command: Sequence[str], directory: Path) -> tuple[int, str]:
        """Returns its exit status and its output. Nothing that it started outlives it."""
        seconds = min(self.task_seconds, self.deadline - time.monotonic())
        if seconds <= 0:
            raise OutOfTime("no time was left for it")
        environment = probed_environment(directory / "unused", None)
        if self.emulation:
            environment = self.emulation.applied_to(environment)
        with TemporaryFile("w+", errors="replace") as output:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            try:
                process = subprocess.Popen(command, env=environment, cwd=directory, start_new_session=True, **streams)
            except OSError as error:
                raise TaskFailed(str(error)) from error
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                if seconds < self.task_seconds:
                    raise OutOfTime("no time was left to finish it") from None
                raise TaskFailed(f"it did not end within {seconds:.0f} s") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return status, output.read()
