"""Runs the small model in one mode: under the probe, under torch.profiler, and bare."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import torch

from ledgerprobe.probe import settings
from ledgerprobe.probe.api import Probe
from ledgerprobe.probe.selfcheck.model import BATCH, CONTEXT, VOCABULARY, Decoder

WARM_UP_STEPS = 3
_TIMED_PAIRS = {"cuda": 200, "cpu": 10}
StepFunction = Callable[[], torch.Tensor]


class Trial:
    def __init__(self, mode: str, batch: int = BATCH) -> None:
        self._mode, self._batch = mode, batch
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.backends.cuda.enable_cudnn_sdp(False)  # The emulated GPU has no cuDNN, and a real one is to match it.
        self.model = Decoder(batch).to(self._device, torch.float16 if self._device == "cuda" else torch.float32)
        self._tokens = torch.randint(VOCABULARY, (batch,), device=self._device)
        self._forward = torch.compile(self.model) if mode == "compiled" else self.model
        for _ in range(WARM_UP_STEPS):
            self._expected = self._forward(self._tokens)

    def record(self, directory: Path) -> dict[str, Any] | None:
        """Leaves the runs `default` and `timed` and the trace `profile.json`. The emulated GPU gives no result."""
        result = None
        with Probe(self.model, directory / "default", engine="doctor") as probe:
            step = self.prepare()
            # Each output is compared at once, since a graph's next replay overwrites it.
            are_same = [torch.equal(self.run(step, probe), self._expected) for _ in range(WARM_UP_STEPS)]
            if not settings.is_emulated():
                pairs = [(self.time(step), self.time(step, probe)) for _ in range(_TIMED_PAIRS[self._device])]
                bare_ns, probed_ns = (round(statistics.median(times)) for times in zip(*pairs, strict=True))
                result = {"same_output": all(are_same), "bare_ns": bare_ns, "probed_ns": probed_ns}
        with Probe(self.model, directory / "timed", engine="doctor", kernel_timing=True) as probe:
            step = self.prepare()
            for _ in range(WARM_UP_STEPS):
                self.run(step, probe)
        # This comes last, as on CUDA 13.0 a profile before a capture has left later ones empty.
        with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
            self.run(step)
        profile.export_chrome_trace(str(directory / "profile.json"))
        return result

    def run_for_counters(self) -> None:
        step = self.prepare()
        with torch.cuda.profiler.profile():
            self.run(step)

    def prepare(self) -> StepFunction:
        """A probe knows a graph only if this is called under it."""
        if self._mode != "graphed":
            return lambda: self._forward(self._tokens)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self._forward(self._tokens)

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay

    def run(self, step: StepFunction, probe: Probe | None = None) -> torch.Tensor:
        """It waits for the device."""
        with self._step_of(probe):
            logits = step()
        if self._device == "cuda":
            torch.cuda.synchronize()
        return logits

    def time(self, step: StepFunction, probe: Probe | None = None) -> int:
        started_ns = perf_counter_ns()
        self.run(step, probe)
        return perf_counter_ns() - started_ns

    def _step_of(self, probe: Probe | None) -> AbstractContextManager[None]:
        return probe.step([1] * self._batch, [CONTEXT - 1] * self._batch) if probe else nullcontext()
