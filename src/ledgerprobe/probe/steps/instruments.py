"""What happens around some steps only: a re-check, kernel timing and NVTX ranges."""

import threading
import weakref
from collections.abc import Callable
from time import perf_counter_ns

from ledgerprobe.probe.cuda.kernel_timing import KernelTiming
from ledgerprobe.probe.cuda.nvtx_ranges import Ranges
from ledgerprobe.probe.steps.observation_limit import ObservationLimit
from ledgerprobe.probe.steps.schedule import RecheckTimer
from ledgerprobe.store.records.step import Phase, Step
from ledgerprobe.store.records.timing import Window


class Instruments:
    """A step that begins before `due_ns` need not call them."""

    def __init__(
        self,
        recheck: RecheckTimer,
        timing: KernelTiming | None,
        limit: ObservationLimit,
        add_window: Callable[[Window], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.due_ns = 0.0
        self.windows_ns = 0  # to open and close them
        self.timing = timing
        self.ranges: Ranges | None = None
        self._recheck = recheck
        self._limit = limit
        self._add_window = add_window
        self._on_error = on_error
        self._of_thread = threading.local()

    def begin_step(
        self, phase: Phase, sizes: tuple[int, ...], follows_its_like: bool
    ) -> tuple[bool, KernelTiming | None]:
        """`sizes` are the tokens, requests, context and pairs. Returns whether to re-check, and what times it."""
        now_ns, timing = perf_counter_ns(), self.timing
        if rechecks := now_ns >= self._recheck.due_ns:
            self._recheck.restart(now_ns)
        if timing and timing.step:
            self.close_window()
        # A path's first run is slower than its later ones. A prompt seldom follows another, and is timed all the same.
        if timing and now_ns >= timing.due_ns and (follows_its_like or phase != "decode" or not timing.limit):
            self.open_window()
        if self.ranges:
            self.ranges.begin_step(phase, *sizes)
        return rechecks, timing if timing and timing.is_open else None

    def end_step(self, step: Step | None) -> None:
        """`step` is None if the engine did not finish it."""
        if self.ranges:
            self.ranges.end_step()
        if self.timing and self.timing.is_open:
            self.timing.step = step
            # Left open, a window would grow for as long as the engine waits for a request.
            if self.timing.limit or not step:
                self.close_window()
        self.due_ns = 0 if self.ranges else min(timer.due_ns for timer in (self._recheck, self.timing) if timer)

    def open_window(self) -> None:
        if self.timing and not self.timing.is_open:
            started_ns = perf_counter_ns()
            self.timing.open()
            self._limit.is_waived = self.timing.is_open
            if not self.timing.limit and not vars(self._of_thread):
                # Python frees a thread's locals on that thread as it ends, which runs this finalizer there.
                self._of_thread.token = token = threading.Event()
                weakref.finalize(token, self._at_end_of_thread).atexit = False
            self.windows_ns += perf_counter_ns() - started_ns

    def close_window(self) -> None:
        if self.timing and self.timing.is_open:
            started_ns, self._limit.is_waived = perf_counter_ns(), False
            if window := self.timing.close():
                self._add_window(window)
            self.windows_ns += perf_counter_ns() - started_ns

    def close(self) -> None:
        self.close_window()
        if self.ranges:
            self.ranges.close()

    def _at_end_of_thread(self) -> None:
        """Only its own thread can close a window, and one that outlives it crashes the process at exit."""
        try:
            if self.timing and self.timing.thread == threading.get_ident():
                self.close_window()
        except Exception as error:
            self._on_error(error)
