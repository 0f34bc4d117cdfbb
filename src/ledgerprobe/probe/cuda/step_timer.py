"""Times every step on the device, between two CUDA events.

The engine's thread only records them, and never waits. The writer's thread reads them once the device has passed them.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ledgerprobe.probe.cuda.device_clock import DeviceClock, between, new_event
from ledgerprobe.store.records.step import DeviceSpan, Step

_MOST_UNREAD = 16_384  # steps; it bounds the events while a disk hangs
_LONGEST_HELD_NS = 30 * 10**9  # A device that hangs must not keep the last steps out of the run.
_WAIT_AT_CLOSE_SECONDS = 1.0
_Pair = tuple[Any, Any]


class StepTimer:
    def __init__(self, device: torch.device, origin_ns: int, is_capturing: Callable[[], bool]) -> None:
        self.stream: Any = None  # on which the model runs, if that is not the current one
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._origin_ns = origin_ns
        self._is_capturing = is_capturing
        self._open: _Pair | None = None
        self._open_on: Any = None  # Asking for the current stream costs more than recording on it.
        self._spare: deque[_Pair] = deque()  # Making an event costs more than recording it.
        self._unread: dict[int, _Pair] = {}  # by the step's start
        # The rest is the reading thread's.
        self._clock = DeviceClock(self._index)
        self._held: deque[Step] = deque()
        self._previous: _Pair | None = None  # of the step before, if the gap after it is the engine's own
        self._has_failed = False

    def begin_step(self) -> None:
        self._open = None
        if len(self._unread) < _MOST_UNREAD and not (self._has_failed or self._is_capturing()):
            self._open = self._spare.pop() if self._spare else (new_event(self._index), new_event(self._index))
            self._open_on = self.stream or torch.accelerator.current_stream(self._index)
            self._open[0].record(self._open_on)

    def end_step(self, start_ns: int) -> None:
        pair, self._open = self._open, None
        if pair and not self._is_capturing():
            pair[1].record(self._open_on)
            self._unread[start_ns] = pair

    def finished(self, steps: list[Step], is_last: bool) -> list[Step]:
        """The steps that the device has finished, with their times. The others wait for a later call."""
        self._held += steps
        done: list[Step] = []
        if self._held and not self._has_failed:
            try:
                with self._clock.reading():
                    self._read(done, time.monotonic() + _WAIT_AT_CLOSE_SECONDS * is_last)
            except RuntimeError:  # CUDA has failed or been shut down, which is the engine's to report.
                self._has_failed = True
        overdue_ns = time.perf_counter_ns() - self._origin_ns - _LONGEST_HELD_NS
        while self._held and (is_last or self._has_failed or self._held[0].start_ns < overdue_ns):
            done.append(self._held.popleft())
            self._unread.pop(done[-1].start_ns, None)
            self._previous = None
        return done

    def _read(self, done: list[Step], deadline: float) -> None:
        held = self._held
        while held and not self._is_capturing():
            pair = self._unread.get(held[0].start_ns)
            if pair and not pair[1].query():  # Both are on one stream, so the first has then been passed too.
                if time.monotonic() >= deadline:
                    return
                time.sleep(0.001)
                continue
            step = held[0]._replace(device=self._span_of(held[0], pair)) if pair else held[0]
            self._unread.pop(held.popleft().start_ns, None)
            done.append(step)
            if self._previous:
                self._spare.append(self._previous)
            self._previous = pair
            if pair and step.watched:
                self._spare.append(pair)
                self._previous = None

    def _span_of(self, step: Step, pair: _Pair) -> DeviceSpan:
        # Before a prefill the engine may have had no request, which is not idleness of its making.
        previous = self._previous if step.phase in ("decode", "mixed") else None
        reached_ns = self._clock.host_ns_of(pair[0])
        return DeviceSpan(
            max(between(*pair), 0),
            max(between(previous[1], pair[0]), 0) if previous else None,
            None if reached_ns is None else max(reached_ns - self._origin_ns - step.start_ns, 0),
        )
