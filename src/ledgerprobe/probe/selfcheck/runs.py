"""Runs the small model in one mode: under the probe, under torch.profiler, and bare."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import torch

from ledgerprobe.probe.api import Probe
from ledgerprobe.probe.selfcheck.model import BATCH, CONTEXT, VOCABULARY, Decoder

_WARM_UP_STEPS = 3
_TIMED_PAIRS = {"cuda": 200, "cpu": 10}


class Trial:
    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = Decoder().to(self._device, torch.float16 if self._device == "cuda" else torch.float32)
        self._tokens = torch.randint(VOCABULARY, (BATCH,), device=self._device)
        self._forward = torch.compile(self._model) if mode == "compiled" else self._model
        for _ in range(_WARM_UP_STEPS):
            self._expected = self._forward(self._tokens)

    def record(self, directory: Path) -> dict[str, Any]:
        """Leaves the runs `default` and `timed` and the trace `profile.json`."""
        with Probe(self._model, directory / "default", engine="doctor") as probe:
            step = self._prepare()
            is_same = all(torch.equal(self._run(step, _step_of(probe)), self._expected) for _ in range(_WARM_UP_STEPS))
            pairs = [
                (self._time(step, nullcontext()), self._time(step, _step_of(probe)))
                for _ in range(_TIMED_PAIRS[self._device])
            ]
        with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
            self._run(step, nullcontext())
        profile.export_chrome_trace(str(directory / "profile.json"))
        with Probe(self._model, directory / "timed", engine="doctor", kernel_timing=True) as probe:
            step = self._prepare()
            for _ in range(_WARM_UP_STEPS):
                self._run(step, _step_of(probe))
        bare_ns, probed_ns = (round(statistics.median(times)) for times in zip(*pairs, strict=True))
        return {"same_output": is_same, "bare_ns": bare_ns, "probed_ns": probed_ns}

    def run_for_counters(self) -> None:
        with torch.cuda.profiler.profile():
            self._run(self._prepare(), nullcontext())

    def _prepare(self) -> Callable[[], torch.Tensor]:
        if self._mode != "graphed":
            return lambda: self._forward(self._tokens)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self._forward(self._tokens)

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay

    def _run(self, step: Callable[[], torch.Tensor], around: AbstractContextManager[None]) -> torch.Tensor:
        with around:
            logits = step()
        if self._device == "cuda":
            torch.cuda.synchronize()
        return logits

    def _time(self, step: Callable[[], torch.Tensor], around: AbstractContextManager[None]) -> int:
        started_ns = perf_counter_ns()
        self._run(step, around)
        return perf_counter_ns() - started_ns


def _step_of(probe: Probe) -> AbstractContextManager[None]:
    return probe.step([1] * BATCH, [CONTEXT - 1] * BATCH)
