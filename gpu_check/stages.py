"""The checks in their order. One that breaks, or runs out of time, does not stop the next."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from gpu_check import TASKS
from gpu_check.against_the_emulator import check_kernels, check_profile, nearest_profile
from gpu_check.counters import check_counters
from gpu_check.term_bytes import check_term_bytes
from gpu_check.tests_on_the_gpu import check_tests
from gpu_check.timing import check_join, check_times
from ledgerprobe.doctor.accuracy import MODES, check_model
from ledgerprobe.doctor.installation import check_packages
from ledgerprobe.doctor.trials import Check, Python, TaskFailed
from ledgerprobe.emulator.environment import prepare_emulation
from ledgerprobe.errors import InputError


class Stages:
    def __init__(self, python: Python, found: dict[str, Any], scratch: Path) -> None:
        """`found` is the result of the task `device`."""
        self.recordings = scratch / "recordings"
        self._python, self._found, self._scratch = python, found, scratch
        self._emulated: Future[dict[str, str]] | None = None

    def checks(self) -> Iterator[Check]:
        yield from check_packages(self._found)
        if not self._found["gpu"]:
            return
        stages: dict[str, Callable[[], Iterable[Check]]] = {
            "doctor": partial(check_model, self._python, self._found, self.recordings / "doctor"),
            "gpu tests": partial(check_tests, self._python, self._scratch / "tests"),
            "emulator": self._against_the_emulator,
            "join": self._joins,
            "times": self._times,
            "counters": partial(check_counters, self._python, self.recordings / "copy"),
            "bytes by term": partial(
                check_term_bytes, self._python, self.recordings / "terms", self._found["emulated"]
            ),
        }
        with ThreadPoolExecutor(1) as beside:
            if not self._found["emulated"]:  # This needs only a processor, and is over before any cost is measured.
                self._emulated = beside.submit(self._record_on_the_emulator)
            for name, stage in stages.items():
                try:
                    yield from stage()
                except TaskFailed as error:
                    yield error.as_check(name)
                except Exception:  # A real GPU's first recordings may be like nothing that the readers have met.
                    yield TaskFailed(traceback.format_exc()).as_check(name)

    def _record_on_the_emulator(self) -> dict[str, str]:
        """Returns why, for each mode that could not be recorded."""
        name = nearest_profile(self._found["profile"])
        if name is None:
            return dict.fromkeys(MODES, "the emulator has no GPU of this compute capability")
        try:
            python = self._python._replace(emulation=prepare_emulation(name, [self._python.path], lambda _: None))
        except InputError as error:
            return dict.fromkeys(MODES, str(error))
        causes = {}
        for mode in MODES:
            try:
                python.run_task(mode, self.recordings / "emulated" / mode)
            except TaskFailed as error:
                causes[mode] = f"on the emulated GPU, {error}"
        return causes

    def _against_the_emulator(self) -> Iterator[Check]:
        if self._emulated is None:
            yield Check("emulator", "skipped", "there is no real GPU to hold its attributes and kernels against")
            return
        causes = self._emulated.result()
        yield check_profile(self._found["profile"])
        for mode in MODES:
            real, emulated = (self.recordings / side / mode / "profile.json" for side in ("doctor", "emulated"))
            if mode in causes or not real.exists():
                yield Check(f"{mode}: kernels", "skipped", causes.get(mode, "doctor left no recording"))
            else:
                yield check_kernels(mode, real, emulated)

    def _joins(self) -> Iterator[Check]:
        for mode in MODES:
            if (self.recordings / "doctor" / mode / "profile.json").exists():
                yield check_join(mode, self.recordings / "doctor" / mode)
            else:
                yield Check(f"{mode}: join", "skipped", "doctor left no recording")

    def _times(self) -> Iterator[Check]:
        directory = self.recordings / "times"
        return check_times(self._python.run_task("times", directory, module=TASKS), directory)
