"""Notes what happens to each request. It needs no model, so a scheduler can use it in a process of its own."""

import atexit
import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from ledgerprobe.probe import arguments, settings
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.messages import cause_of, say
from ledgerprobe.store.flushing import FlushThread
from ledgerprobe.store.records.request import LONGEST_ID, Request
from ledgerprobe.store.request_files import RequestFiles, scheduler_name

UNFINISHED_SECONDS = 5.0  # A request that has run for so long is written too, so that a killed engine leaves it.
_MOST_UNFINISHED_WRITTEN = 2000
_MOST_HELD = 50_000  # It bounds memory while a disk hangs, and if an adapter misses the ends of requests.


class _Running:
    """A request that has been admitted. Its pieces and preemptions are plain tuples, which are quicker to make."""

    __slots__ = ("first_token_ns", "is_preempted", "known", "pieces", "preemptions")

    def __init__(self, number: int, name: str, prompt: int, cached: int, arrived_ns: int | None, now_ns: int) -> None:
        self.known = (number, name, prompt, cached, arrived_ns, now_ns)
        self.first_token_ns: int | None = None
        self.is_preempted = False
        self.pieces: list[Any] = []
        self.preemptions: tuple[Any, ...] = ()

    def record(self, output_tokens: int | None, finished_ns: int | None, aborted: bool) -> Request:
        number, name, prompt, cached, arrived_ns, admitted_ns = self.known
        return Request(
            number,
            name,
            prompt,
            cached,
            output_tokens,
            arrived_ns,
            admitted_ns,
            self.first_token_ns,
            finished_ns,
            aborted,
            tuple(self.pieces),
            self.preemptions,
        )


class RequestNotes:
    """docs/adapters.md describes the calls. None of them raises, and a failure here stops nothing else."""

    def __init__(self, run: Path, scheduler: str, started_ns: int, origin_ns: int) -> None:
        """`started_ns` counts from the epoch, and `origin_ns` is the same moment on the performance counter."""
        self.active = True
        self.hooks = Hooks(self.turn_off)
        self.writing_ns = 0
        self._files = RequestFiles(run.absolute(), scheduler_name(scheduler), started_ns)
        self._origin_ns = origin_ns
        self._batch_ns = self._batch_tokens = self._count = 0
        self._running: dict[Any, _Running] = {}  # by the engine's id
        self._finished: deque[Request] = deque(maxlen=_MOST_HELD)
        self._warnings: deque[str] = deque()
        self._refused: set[str] = set()
        self._unfinished_due = 0.0
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._is_closing = False
        self._thread = FlushThread("ledgerprobe-requests", self.flush)
        atexit.register(self.close)

    @classmethod
    def from_environment(cls, scheduler: str) -> "RequestNotes":
        """For the worker that has given this name to `Probe.take_requests_from`."""
        return cls(Path(os.environ[settings.RUN]), scheduler, time.time_ns(), perf_counter_ns())

    def begin_batch(self, tokens: int, start_ns: int | None = None) -> None:
        """The prompts that are noted next are in a batch of so many tokens, which has just been scheduled."""
        try:
            self._batch_tokens = tokens if type(tokens) is int else arguments.count("a batch's tokens", tokens)
            self._batch_ns = perf_counter_ns() - self._origin_ns if start_ns is None else start_ns
        except Exception as error:
            self._fail(error)

    def note_prompt(
        self, request_id: str | int, prompt_tokens: int, cached: int, tokens: int, waited_ns: int | None = None
    ) -> None:
        """The batch adds `tokens` of this request's prompt to `cached` earlier ones. This admits or resumes it."""
        try:
            if not (type(prompt_tokens) is type(cached) is type(tokens) is int and min(cached, tokens) >= 0):
                prompt_tokens, cached, tokens = arguments.counts("a prompt's sizes", (prompt_tokens, cached, tokens))
            now_ns, running = self._batch_ns, self._running.get(request_id)
            if running is None:
                if len(self._running) >= _MOST_HELD:
                    del self._running[next(iter(self._running))]
                self._count += 1
                arrived_ns = None if waited_ns is None else now_ns - _waited(waited_ns)
                running = _Running(self._count, _name_of(request_id), prompt_tokens, cached, arrived_ns, now_ns)
                self._running[request_id] = running
            elif running.is_preempted:
                *earlier, (preempted_ns, _) = running.preemptions
                running.preemptions = (*earlier, (preempted_ns, max(now_ns, preempted_ns)))
                running.is_preempted = False
            if tokens:
                running.pieces.append((now_ns, tokens, max(tokens, self._batch_tokens)))
        except Exception as error:
            self._fail(error)

    def note_first_token(self, request_id: str | int) -> None:
        """Only the first call counts."""
        try:
            running = self._running.get(request_id)
            if running and running.first_token_ns is None:
                running.first_token_ns = perf_counter_ns() - self._origin_ns
        except Exception as error:
            self._fail(error)

    def note_preemption(self, request_id: str | int) -> None:
        """It lasts until the request's next `note_prompt`."""
        try:
            running = self._running.get(request_id)
            if running and not running.is_preempted:
                running.preemptions += ((perf_counter_ns() - self._origin_ns, None),)
                running.is_preempted = True
        except Exception as error:
            self._fail(error)

    def note_finish(self, request_id: str | int, output_tokens: int | None, aborted: bool = False) -> bool:
        """Returns False for a request that was never admitted, or has finished already."""
        try:
            running = self._running.pop(request_id, None)
            if running is None:
                return False
            if output_tokens is not None and not (type(output_tokens) is int and output_tokens >= 0):
                output_tokens = arguments.count("output_tokens", output_tokens)
            self._finished.append(running.record(output_tokens, perf_counter_ns() - self._origin_ns, bool(aborted)))
        except Exception as error:
            self._fail(error)
        return True

    def note_unserved(self, request_id: str | int, prompt_tokens: int, waited_ns: int | None = None) -> None:
        """For a request that was aborted or refused before it was admitted."""
        try:
            now_ns = perf_counter_ns() - self._origin_ns
            self._count += 1
            lengths = (arguments.count("prompt_tokens", prompt_tokens), None, 0)
            times = (None if waited_ns is None else now_ns - _waited(waited_ns), None, None, now_ns)
            self._finished.append(Request(self._count, _name_of(request_id), *lengths, *times, True, (), ()))
        except Exception as error:
            self._fail(error)

    def write_soon(self) -> None:
        self._thread.wake()

    def warn(self, message: str) -> None:
        say(message)
        self._warnings.append(str(message))

    def turn_off(self, error: Exception) -> None:
        if self.active:
            self.active = False
            self.warn(f"later requests are missing from the run; the engine is unaffected ({cause_of(error)})")
            self.hooks.remove()
            self._running.clear()  # They would seem never to have finished.

    def flush(self) -> None:
        if os.getpid() != self._pid:  # A forked child holds a copy of the parent's requests.
            return
        with self._lock:
            started_ns = time.thread_time_ns()
            # The unfinished are taken last, so that none is written after its own end.
            finished = [self._finished.popleft() for _ in range(len(self._finished))]
            warnings = [self._warnings.popleft() for _ in range(len(self._warnings))]
            try:
                self._files.write(finished if self.active else [], self._unfinished(), warnings)
            except Exception as error:
                self.turn_off(error)
            self.writing_ns += time.thread_time_ns() - started_ns

    def close(self) -> None:
        if os.getpid() != self._pid or self._is_closing:
            return
        self._is_closing = True
        self._thread.stop()
        atexit.unregister(self.close)
        self.hooks.remove()
        with self._lock:
            self.flush()
            self.active = False
            with suppress(OSError):
                self._files.close()

    def _unfinished(self) -> list[Request] | None:
        """None unless it is time to look at them."""
        is_closing = self._is_closing
        if not self.active or not (is_closing or time.monotonic() >= self._unfinished_due):
            return None
        self._unfinished_due = time.monotonic() + UNFINISHED_SECONDS
        latest_ns = perf_counter_ns() - self._origin_ns - (0 if is_closing else UNFINISHED_SECONDS * 1e9)
        oldest = list(self._running.values())[:_MOST_UNFINISHED_WRITTEN]
        return [
            each for each in (running.record(None, None, False) for running in oldest) if each.start_ns <= latest_ns
        ]

    def _fail(self, error: Exception) -> None:
        """A bad argument costs only the call that it was given to."""
        if not isinstance(error, arguments.BadArgument):
            self.turn_off(error)
        elif error.name not in self._refused:
            self._refused.add(error.name)
            self.warn(arguments.refusal(error))


def _name_of(request_id: Any) -> str:
    if type(request_id) is str:
        return request_id[:LONGEST_ID]
    return str(arguments.integer("a request's id, unless it is text,", request_id))


def _waited(waited_ns: Any) -> int:
    """Two machines' clocks can make a short wait negative."""
    return max(waited_ns if type(waited_ns) is int else arguments.integer("waited_ns", waited_ns), 0)
