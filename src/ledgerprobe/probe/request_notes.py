"""Notes what happens to each request. It needs no model, so a scheduler can use it in a process of its own.

Python that runs once in a step is several times slower than in a loop. So the engine's thread only queues each event.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from ledgerprobe.errors import InputError
from ledgerprobe.probe import arguments, settings
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.messages import cause_of, say
from ledgerprobe.probe.request_records import RequestRecords
from ledgerprobe.store.directory import check_run
from ledgerprobe.store.flushing import FlushThread, drain
from ledgerprobe.store.records.request import Request
from ledgerprobe.store.request_files import RequestFiles, scheduler_name

UNFINISHED_SECONDS = 5.0  # A request that has run for so long is written too, so that a killed engine leaves it.
_MOST_EVENTS = 400_000  # It bounds memory while a disk hangs.
_MOST_RUNNING = 50_000  # It bounds memory if an adapter misses the ends of requests.
_Event = tuple[Callable[..., None], int, tuple[Any, ...]]  # a method of `RequestRecords`, a time and its arguments


class RequestNotes:
    """docs/adapters.md describes the calls. A failure here stops nothing else."""

    def __init__(self, run: Path, scheduler: str, started_ns: int, origin_ns: int) -> None:
        """`started_ns` counts from the epoch, and `origin_ns` is the same moment on the performance counter."""
        self.active = True
        self.hooks = Hooks(self.turn_off)
        self.writing_ns = 0
        self._origin_ns = self._batch_ns = origin_ns
        self._batch_tokens = 0
        self._admitted: set[object] = set()
        self._events: deque[_Event] = deque(maxlen=_MOST_EVENTS)
        self._warnings: deque[str] = deque()
        # The rest is the writing thread's.
        self._records = RequestRecords()
        self._files = RequestFiles(run.absolute(), scheduler_name(scheduler), started_ns)
        self._refused: set[str] = set()
        self._unfinished_due = 0.0
        self._lock = threading.RLock()
        self._thread = FlushThread("ledgerprobe-requests", self.flush, self.close)
        self._thread.start()

    @classmethod
    def from_environment(cls, scheduler: str) -> "RequestNotes | None":
        """For the worker that has given this name to `Probe.take_requests_from`.

        None if that worker could not make its run, in which case it has said why.
        """
        run = Path(os.environ[settings.RUN])
        try:
            check_run(run)
        except InputError:
            return None
        return cls(run, scheduler, time.time_ns(), perf_counter_ns())

    def begin_batch(self, tokens: int, start_ns: int | None = None) -> None:
        """The prompts that are noted next are in a batch of so many tokens, which has just been scheduled."""
        self._batch_ns = perf_counter_ns() if start_ns is None else self._origin_ns + start_ns
        self._batch_tokens = tokens

    def note_prompt(
        self, request_id: str | int, prompt_tokens: int, cached: int, tokens: int, waited_ns: int | None = None
    ) -> None:
        """The batch adds `tokens` of this request's prompt to `cached` earlier ones. This admits or resumes it."""
        try:
            self._admitted.add(request_id)
        except TypeError as error:
            self.turn_off(error)
        given = (request_id, prompt_tokens, cached, tokens, self._batch_tokens, waited_ns)
        self._events.append((RequestRecords.prompt, self._batch_ns, given))

    def note_first_token(self, request_id: str | int) -> None:
        """Only the first call counts."""
        self._events.append((RequestRecords.first_token, perf_counter_ns(), (request_id,)))

    def note_preemption(self, request_id: str | int) -> None:
        """It lasts until the request's next `note_prompt`."""
        self._events.append((RequestRecords.preemption, perf_counter_ns(), (request_id,)))

    def note_finish(self, request_id: str | int, output_tokens: int | None, aborted: bool | None = False) -> bool:
        """Returns False for a request that was never admitted, or has finished already."""
        try:
            self._admitted.remove(request_id)
        except (KeyError, TypeError):
            return False
        self._events.append((RequestRecords.finish, perf_counter_ns(), (request_id, output_tokens, aborted)))
        return True

    def note_unserved(self, request_id: str | int, prompt_tokens: int, waited_ns: int | None = None) -> None:
        """For a request that was aborted or refused before it was admitted."""
        self._events.append((RequestRecords.unserved, perf_counter_ns(), (request_id, prompt_tokens, waited_ns)))

    def write_soon(self) -> None:
        self._thread.wake()

    def warn(self, message: str) -> None:
        say(message)
        self._warnings.append(str(message))

    def turn_off(self, error: Exception) -> None:
        if self.active:
            self.active = False
            self.warn(f"later requests are missing from the run; the engine is unaffected ({cause_of(error)})")

    def flush(self) -> None:
        if self._thread.is_in_a_fork:
            return
        with self._lock:
            started_ns = time.thread_time_ns()
            try:
                self._take_events()
            except Exception as error:
                self.turn_off(error)
            finished, self._records.finished = self._records.finished, []
            warnings = drain(self._warnings)
            try:
                self._files.write(finished, self._unfinished(), warnings)
            except OSError:  # The worker's own files meet the same disk, and one warning is enough.
                self.active = False
                self._files.mark_stopped()
            except Exception as error:
                self.turn_off(error)
            self.writing_ns += time.thread_time_ns() - started_ns

    def close(self) -> None:
        if not self._thread.stop():
            return
        self.hooks.remove()
        with self._lock:
            self.flush()
            self.active = False
            with suppress(OSError):
                self._files.close()

    def _take_events(self) -> None:
        events, records, origin_ns = self._events, self._records, self._origin_ns
        if len(events) == _MOST_EVENTS:
            self.turn_off(TimeoutError("they could not be written in time"))
        if len(self._admitted) > _MOST_RUNNING:
            self.turn_off(OverflowError(f"over {_MOST_RUNNING:,} have been admitted and have not ended"))
        if not self.active:
            events.clear()
            self._admitted.clear()
        for _ in range(len(events)):
            take, time_ns, given = events.popleft()
            try:
                take(records, time_ns - origin_ns, *given)
            except arguments.BadArgument as error:  # It costs only the call that it was given to.
                if error.name not in self._refused:
                    self._refused.add(error.name)
                    self.warn(arguments.refusal(error))

    def _unfinished(self) -> list[Request] | None:
        """None unless it is time to look at them."""
        is_closing = self._thread.is_stopped
        if not self.active or not (is_closing or time.monotonic() >= self._unfinished_due):
            return None
        self._unfinished_due = time.monotonic() + UNFINISHED_SECONDS
        now_ns = perf_counter_ns() - self._origin_ns
        return self._records.unfinished(math.inf if is_closing else now_ns - UNFINISHED_SECONDS * 1e9)
