"""Runs an adapter's workload script under the probe, and follows it."""

import hashlib
import json
import os
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.emulator.environment import Emulation
from ledgerprobe.emulator.workload import ANSWER_TOKENS, ROUNDS, EmulatedWorkload
from ledgerprobe.errors import CheckFailed
from ledgerprobe.launcher.environment import probed_environment
from ledgerprobe.launcher.logged_command import logged_command
from ledgerprobe.launcher.weightless.failure import cause_of_failure
from ledgerprobe.launcher.weightless.installed_engine import InstalledEngine
from ledgerprobe.model.first_layers import FirstLayers
from ledgerprobe.model.quantisation import BESIDE
from ledgerprobe.model.settings import ConfigJson
from ledgerprobe.probe import settings
from ledgerprobe.sources.timing.summing import WindowSumming
from ledgerprobe.sources.timing.windows import read_windows
from ledgerprobe.store.reader import Run

ENGINE_LOG = "engine.log"
_POLL_SECONDS = 1


class NothingRecorded(CheckFailed):
    """The engine served, so the fault is the probe's."""


class Stage(NamedTuple):
    doing: str
    detail: str = ""
    share_done: float | None = None


class WeightlessStart(NamedTuple):
    engine: InstalledEngine
    arguments: Sequence[str]
    model_name: str
    layers: FirstLayers
    tensor_parallel: int
    top_p: float | None

    def record(self, directory: Path, emulation: Emulation, show: Callable[[Stage], None]) -> Run:
        """Returns once the engine has served the whole workload into the run at `directory`."""
        engine, log, run = self.engine, directory / ENGINE_LOG, Run([directory])
        command = [engine.python, "-m", engine.script.module, *self.arguments]
        summing = WindowSumming(directory)
        with logged_command(command, self._environment(directory, emulation), log) as process:
            while process.returncode is None:
                show(_stage_of(run))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                summing.sum_all()
                deque(run.new_steps(), maxlen=0)
        read_windows(run)
        has_served = any(rank.step_count for rank in run.ranks)
        if process.returncode:
            cause = cause_of_failure(log.read_text(errors="replace"), process.returncode, engine.script.echoed_errors)
            what = "failed while serving" if has_served else "could not start"
            raise CheckFailed(f"{engine.title} {what}: {cause}; its log is {log}")
        if not has_served:  # the workload's script ends well only once it has all its answers
            cause = run.why_no_steps or "the probe saw none of its steps"
            raise NothingRecorded(f"{engine.title} served, but nothing was recorded, as {cause}; its log is {log}")
        return run

    def _environment(self, directory: Path, emulation: Emulation) -> dict[str, str]:
        model = _model_folder(self.layers.config, emulation.caches / "models")
        # Nobody waits for these answers, and an engine may change kernels at any size.
        environment = emulation.applied_to(probed_environment(directory, settings.EVERY_STEP, max_overhead=100))
        return {
            "GLOO_SOCKET_IFNAME": "lo",
            **environment,
            **EmulatedWorkload(str(model), self.tensor_parallel, self.top_p).as_environment(),
            settings.KERNEL_TIMING: settings.EVERY_STEP,  # which gives the device's own counts and names
            settings.EMULATED_MODEL: json.dumps({"model": self.model_name, "stand_ins": self.layers.stand_ins}),
            # Engines build kernels with their environment's own ninja.
            "PATH": os.pathsep.join((os.path.dirname(self.engine.python), *os.get_exec_path())),
            "PYTHONUNBUFFERED": "1",
        }


def _model_folder(config: ConfigJson, parent: Path) -> Path:
    """The same config gets the same path, which is part of an engine's key to its compile cache."""
    folder = parent / hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    files = {"config": {name: value for name, value in config.items() if name != BESIDE}, BESIDE: config.get(BESIDE)}
    for stem, content in files.items():
        if content is not None:  # by a draft, as another start may be reading it
            with tempfile.NamedTemporaryFile("w", dir=parent, delete=False) as draft:
                json.dump(content, draft)
            os.replace(draft.name, folder / f"{stem}.json")
    return folder


def _stage_of(run: Run) -> Stage:
    if not run.ranks:
        return Stage("starting the engine")
    log = run.ranks[0]
    if log.step_count:
        return Stage("serving the workload", f"{log.step_count:,} steps", log.step_count / len(ROUNDS) / ANSWER_TOKENS)
    if log.graphs:
        return Stage("capturing CUDA graphs", f"{len(log.graphs):,} so far")
    return Stage("building kernels and warming up")
