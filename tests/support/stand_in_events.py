"""A stand-in for CUDA events with a clock behind them, which the emulated GPU lacks."""

from unittest.mock import patch

import torch


class StandInDevice:
    """A clock for events: work takes device time after all that was enqueued before it. Waiting is an error."""

    def __init__(self):
        self.now_ms = self.busy_until_ms = 0.0
        device = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                self.at_ms = device.now_ms if stream == "idle" else max(device.now_ms, device.busy_until_ms)

            def query(self):
                return self.at_ms <= device.now_ms

            def elapsed_time(self, later):
                assert self.query() and later.query()
                return later.at_ms - self.at_ms

        self.patch = patch.multiple(torch.cuda, Event=Event, Stream=lambda _: "idle", current_stream=lambda _: "main")

    def enqueue(self, device_ms):
        self.busy_until_ms = max(self.busy_until_ms, self.now_ms) + device_ms
