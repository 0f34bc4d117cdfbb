"""The thread that writes a process's records to the run."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

FLUSH_SECONDS = 0.75


class FlushThread:
    def __init__(self, name: str, flush: Callable[[], None], close: Callable[[], None]) -> None:
        """From `start` until `stop`, it calls `flush` now and then, and the process calls `close` at its exit."""
        self.is_stopped = False
        self._flush, self._close = flush, close
        self._pid = os.getpid()
        self._woken = threading.Event()
        self.wake = self._woken.set
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()
        atexit.register(self._close)

    @property
    def is_in_a_fork(self) -> bool:
        """A forked child holds a copy of its parent's records, and must not write them."""
        return os.getpid() != self._pid

    def stop(self) -> bool:
        """Returns False if it was stopped already, or belongs to another process."""
        if self.is_stopped or self.is_in_a_fork:
            return False
        self.is_stopped = True
        self.wake()
        atexit.unregister(self._close)
        return True

    def _run(self) -> None:
        while True:
            self._woken.wait(FLUSH_SECONDS)
            self._woken.clear()
            if self.is_stopped:
                return
            self._flush()


def drain(queue: deque[Any]) -> list[Any]:
    """Takes what it holds now, while another thread may be adding to it."""
    return [queue.popleft() for _ in range(len(queue))]
