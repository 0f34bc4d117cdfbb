"""The thread that writes a process's records to the run."""

import threading
from collections.abc import Callable

FLUSH_SECONDS = 0.75


class FlushThread:
    def __init__(self, name: str, flush: Callable[[], None]) -> None:
        self.is_stopped = False
        self._flush = flush
        self._woken = threading.Event()
        self.wake = self._woken.set
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def stop(self) -> None:
        self.is_stopped = True
        self.wake()

    def _run(self) -> None:
        while True:
            self._woken.wait(FLUSH_SECONDS)
            self._woken.clear()
            if self.is_stopped:
                return
            self._flush()
