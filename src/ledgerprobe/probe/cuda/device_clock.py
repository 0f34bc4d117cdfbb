"""Lets a thread beside the engine's read CUDA events, and says when on the host's clock the device passed one."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from time import perf_counter_ns
from typing import Any

import torch

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_LONGEST_ROUND_TRIP_NS = 200_000
_ATTEMPTS = 2
_LONGEST_TRUSTED_NS = 10 * 10**9  # The two clocks drift apart by some microseconds a second.


def new_event(device: int) -> Any:
    return torch.Event(torch.device("cuda", device), enable_timing=True)


def between(earlier: Any, later: Any) -> int:
    return round(float(earlier.elapsed_time(later)) * 1e6)


class DeviceClock:
    def __init__(self, device: int) -> None:
        self._device = device
        self._anchor: tuple[Any, int] | None = None  # an event, and when the device passed it
        self._driver: ctypes.CDLL | None = None
        with suppress(OSError):  # AMD's GPUs have none, and there a step's delay is unknown.
            self._driver = ctypes.CDLL("libcuda.so.1")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """In its default mode, a thread that asks after an event would break a capture that another has begun."""
        mode = ctypes.c_int(_RELAXED)
        with torch.cuda.device(self._device):
            self._exchange(mode)
            try:
                self._set_anchor()
                yield
            finally:
                self._exchange(mode)

    def host_ns_of(self, event: Any) -> int | None:
        return self._anchor[1] + between(self._anchor[0], event) if self._anchor else None

    def _exchange(self, mode: ctypes.c_int) -> None:
        if self._driver:
            self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    @cached_property
    def _stream(self) -> Any:
        """It is our own, as one from torch's pool may be the engine's too."""
        handle = ctypes.c_void_p()
        torch.cuda.set_device(self._device)  # This gives a new thread the device's context.
        if self._driver is None or self._driver.cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            return None
        return torch.cuda.ExternalStream(handle.value, self._device)

    def _set_anchor(self) -> None:
        """An event on an idle stream is passed at once, unless the hardware queues it behind another stream's work."""
        if self._anchor and perf_counter_ns() - self._anchor[1] > _LONGEST_TRUSTED_NS:
            self._anchor = None
        if self._stream is None:
            return
        event = new_event(self._device)
        for _ in range(_ATTEMPTS):
            before_ns = perf_counter_ns()
            event.record(self._stream)
            while not event.query() and perf_counter_ns() - before_ns < _LONGEST_ROUND_TRIP_NS:
                pass
            if (round_trip_ns := perf_counter_ns() - before_ns) < _LONGEST_ROUND_TRIP_NS:
                self._anchor = (event, before_ns + round_trip_ns // 2)
                return
