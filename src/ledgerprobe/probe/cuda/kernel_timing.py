"""Times every launch of one step now and then: on a GPU in a window of torch.profiler, on a CPU by the clock."""

import ctypes
import os
import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch

from ledgerprobe.probe import settings
from ledgerprobe.store.directory import trace_path
from ledgerprobe.store.records.step import Step
from ledgerprobe.store.records.timing import MARK, TimedRun, Window

SHARE = 0.01  # of serving time
_ALLOWANCE_NS = 5 * 10**9  # so that a short run has windows too; the first also starts CUPTI
_FIRST_INTERVAL_NS = 20_000_000
_MEAN_INTERVAL_NS = 30 * 10**9
_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "6"
_TEARDOWN = "TEARDOWN_CUPTI"
_FLUSH_EVERYTHING = 1
_INJECTED = {
    "NSYS_PROFILING_SESSION_ID": "Nsight Systems",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR": "Nsight Compute",
    "CUDA_INJECTION64_PATH": "a tool injected into CUDA",
}


def other_profiler() -> str | None:
    """CUPTI takes one subscriber."""
    if torch.autograd.profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled():
        return "another torch.profiler"
    return next((tool for variable, tool in _INJECTED.items() if os.environ.get(variable)), None)


def _detach_cupti() -> None:
    """Left attached, it slows every later launch.

    Kineto can detach it too, but does so at some later CUDA call, which empties a profile that begins before then.
    Older versions of CUPTI have crashed when they came back to a process with graphs.
    """
    major = int((torch.version.cuda or "0").partition(".")[0])
    if major >= 13 and _TEARDOWN not in os.environ and not settings.is_emulated():
        with suppress(OSError):  # Some builds of PyTorch have it linked in.
            cupti = ctypes.CDLL(f"libcupti.so.{major}", os.RTLD_NOLOAD)
            cupti.cuptiActivityFlushAll(_FLUSH_EVERYTHING)
            cupti.cuptiFinalize()


class _Marker:
    """A meter that puts a numbered profiler range around each launch."""

    def __init__(self) -> None:
        self._count = 0

    def begin(self) -> tuple[int, Any]:
        self._count += 1
        scope = torch._C._profiler._RecordFunctionFast(f"{MARK}{self._count}")
        scope.__enter__()
        return self._count, scope

    def end(self, begun: tuple[int, Any]) -> int:
        begun[1].__exit__(None, None, None)
        return begun[0]


class WindowLimit:
    """Says when the next window is due. All of one counts as its cost, the step inside it too."""

    def __init__(self, ranks: int, serving_ns: Callable[[], int]) -> None:
        self.due_ns = 0.0
        self._share = SHARE / max(ranks, 1)  # Ranks wait for each other, so each one's window holds up all.
        self._serving_ns = serving_ns
        self._credited_ns = 0  # of the serving time
        self._left_ns = float(_ALLOWANCE_NS)
        self._interval_ns = _FIRST_INTERVAL_NS
        self._random = random.Random()

    def allows(self, now_ns: int) -> bool:
        serving_ns = self._serving_ns()
        earned_ns, self._credited_ns = (serving_ns - self._credited_ns) * self._share, serving_ns
        self._left_ns = min(self._left_ns + earned_ns, _ALLOWANCE_NS)
        if self._left_ns <= 0:
            self.put_off(now_ns)
        return self._left_ns > 0

    def charge(self, cost_ns: int, now_ns: int) -> None:
        self._left_ns -= cost_ns
        self.put_off(now_ns)

    def put_off(self, now_ns: int) -> None:
        # A fixed period could fall in step with the workload.
        self.due_ns = now_ns + max(self._interval_ns, -self._left_ns / self._share) * self._random.uniform(1, 1.5)
        self._interval_ns = min(2 * self._interval_ns, _MEAN_INTERVAL_NS)


class KernelTiming:
    """With `limit` None it times every step, and what the engine launches until the next."""

    def __init__(
        self, stream: Path, device: torch.device, limit: WindowLimit | None, warn: Callable[[str], None]
    ) -> None:
        self.is_open = False
        self.limit = limit
        self.meter: _Marker | None = None
        self.step: Step | None = None  # of the open window, once it has ended
        self.held_by: str | None = None  # a profiler that the engine may start at any step
        self._stream = stream
        self._device = device
        self._uses_profiler = device.type != "cpu"
        self._warn = warn
        self._warned = False
        self._windows = self._opened_ns = 0
        self._profiler: Any = None
        self.thread: int | None = None  # that started the profiler
        self._runs: list[TimedRun] = []
        self._is_whole = True

    @property
    def due_ns(self) -> float:
        return self.limit.due_ns if self.limit else 0

    def open(self) -> None:
        self._opened_ns, self._runs, self._is_whole, self.step = perf_counter_ns(), [], True, None
        if self.limit and not self.limit.allows(self._opened_ns):
            return
        if self._uses_profiler:
            if holder := self.held_by or other_profiler():
                if not self._warned:
                    self._warn(f"--kernel-timing stands back for {holder}, as CUPTI serves one profiler at a time")
                self._warned = True
                if self.limit:
                    self.limit.put_off(self._opened_ns)
                return
            self._profiler, self.meter, self.thread = self._started_profiler(), _Marker(), get_ident()
        self.is_open = True

    def note(self, run: TimedRun | None) -> None:
        if run:
            self._runs.append(run)
        else:
            self.disturb()

    def disturb(self) -> None:
        """The window holds work that is not the step's, such as a compiler's trials, or lacks some that is."""
        self._is_whole = False

    def close(self) -> Window | None:
        profiler, self._profiler, self.meter, self.is_open = self._profiler, None, None, False
        window = None
        if profiler and self.thread != get_ident():  # Stopping it from here would crash the process.
            self._warn(
                "a step's kernel times are lost, as its window was closed on another thread than it was opened on"
            )
            return None
        if profiler:
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):  # It waits for that one.
                profiler.__exit__(None, None, None)
            if self.limit:  # Without a limit, the next window follows at once.
                _detach_cupti()
        if self.step and self._runs:
            self._windows += 1
            trace = trace_path(self._stream, self._windows) if profiler else None
            if trace:
                profiler.export_chrome_trace(str(trace))
                trace.chmod(0o600)
            has_times = not self._uses_profiler or settings.times_are_kept()
            name = trace.name if trace else None
            window = Window(self._windows, self.step, self._runs, name, self._is_whole, has_times)
        del profiler  # Freeing its events is part of the cost.
        if self.limit:
            self.limit.charge(perf_counter_ns() - self._opened_ns, perf_counter_ns())
        return window

    def _started_profiler(self) -> Any:
        """Kineto would print two lines for each window. It reads its level once, when it is first used."""
        silences = not self._windows and _LOG_LEVEL not in os.environ
        if silences:
            os.environ[_LOG_LEVEL] = _SILENT
        try:
            on_gpu = "cuda" if self._device.type == "cuda" else None
            return torch.autograd.profiler.profile(use_device=on_gpu, use_kineto=True).__enter__()
        finally:
            if silences:
                del os.environ[_LOG_LEVEL]
