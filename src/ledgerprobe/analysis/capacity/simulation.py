"""Continuous batching, event by event, with chunked prefill and preemption. Times are in milliseconds."""

import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from ledgerprobe.analysis.capacity.workload import Request

_TURNAROUND_MS = 1  # A client takes this long to send its next request.
_STRIDE = 256  # So many steps differ too little in their context to be timed apart.
_LAST_STEP = attrgetter("last_step")


@dataclass(slots=True)
class Engine:
    step_ms: Callable[[int, float, int, float], float]  # by requests, their context, prompts, and those prompts' tokens
    attention_ms: Callable[[int], float]  # in reading a prompt of this length from its start
    max_requests: int
    max_tokens: int
    cache_bytes: float
    bytes_per_request: float  # A request's cache is this, and so much for each token that it does not share.
    bytes_per_token: float
    checked: int = 1  # tokens that a decode step takes of each request
    gained: float = 1  # and those that it adds
    reads: bool = True  # In disaggregated serving, an engine only reads prompts or only writes answers.
    writes: bool = True
    stages: int = 1  # that a prompt goes through while the next ones follow it


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    sent: float
    length: float = 0  # with the answer so far. While it decodes, this is the length at which it will end.
    read: int = 0  # of those tokens, the ones that are in the cache
    last_step: int = 0
    first_token: float = math.inf
    last_token: float = math.inf


class Simulation:
    """Steps that are alike are taken in one stride, so the cost follows the requests and not their tokens."""

    def __init__(self, engine: Engine, arrivals: Iterable[Job], following: Iterable[Request] = ()) -> None:
        """In a closed loop, a client sends the next of `following` when its answer ends."""
        self.engine, self._following = engine, deque(following)
        self.now, self.request_ms, self.preemptions = 0.0, 0.0, 0
        self.started: list[Job] = []
        self.finished: list[Job] = []
        self._waiting = deque(arrivals)
        self._reading: Job | None = None  # Its prompt is partly read.
        self._decoding: list[Job] = []  # The next to end is the first.
        self._step, self._context, self._held_bytes = 0, 0.0, 0.0
        self._scheduled_at = self._out_at = 0.0

    def resume(self, request: Request, written: int, tpot_ms: float) -> None:
        """Puts a request in the batch before the run, part of the way through its answer, if there is room."""
        job = Job(request, -math.inf, request.prompt + written, first_token=-tpot_ms * written)
        if self._admit(job):
            self._decode(job)

    def run(self, to_the_end: bool = True) -> "Simulation":
        """Otherwise it stops at the last arrival's first token, as a batch that empties is quicker than a real one."""
        decoding = self._decoding
        while self._waiting or self._reading or (to_the_end and decoding):
            if not (decoding or self._reading):
                self.now = self._scheduled_at = max(self.now, self._waiting[0].sent)
            self._take_steps(self._make_room())
            while decoding and decoding[0].last_step <= self._step:
                self._context -= decoding[0].length
                self._finish(decoding.pop(0))
        return self

    def _make_room(self) -> float:
        """Preempts the newest requests until the others can grow. Returns the steps until the batch next changes."""
        engine, decoding = self.engine, self._decoding
        while decoding:
            growth = len(decoding) * engine.gained * engine.bytes_per_token
            until_full = (engine.cache_bytes - self._held_bytes) / growth if growth else math.inf
            if until_full >= 1 or not (self._reading or len(decoding) > 1):
                return max(int(min(until_full, decoding[0].last_step - self._step)), 1)
            job, self._reading = self._reading or max(decoding, key=attrgetter("sent")), None
            if job in decoding:
                decoding.remove(job)
                job.length -= (job.last_step - self._step) * engine.gained
                self._context -= job.length
            self._held_bytes -= self._bytes_of(job)
            self._waiting.appendleft(job)
            self.preemptions += 1
        return math.inf

    def _take_steps(self, most: float) -> None:
        """Answers go first, and prompts fill what is left of the step's tokens, in the order of their arrival."""
        engine, waiting, batch = self.engine, self._waiting, len(self._decoding)
        steps, context, tokens, prompts, attention_ms = 1, self._context, 0, 0, 0.0
        budget = engine.max_tokens - batch * engine.checked
        read: list[Job] = []
        while tokens < budget:
            job = self._reading
            if job is None:
                if not (waiting and waiting[0].sent <= self._scheduled_at and self._admit(waiting[0], len(read))):
                    break
                job = self._reading = waiting.popleft()
            unread = int(job.length) - job.read
            chunk = min(unread, budget - tokens)
            if chunk == budget:
                steps = int(min(unread // budget, most))
            attention_ms += engine.attention_ms(job.read + steps * chunk) - engine.attention_ms(job.read)
            job.read += steps * chunk
            context, tokens, prompts = context + job.read, tokens + chunk, prompts + 1
            if steps * chunk == unread:
                read.append(job)
                self._reading = None
        if not prompts:
            steps = int(min(most, _STRIDE + context / batch / 16))
        step_ms = engine.step_ms(batch + prompts, context + steps * batch * engine.gained / 2, prompts, tokens)
        step_ms += attention_ms / steps
        if not prompts and waiting and waiting[0].sent > self._scheduled_at:
            steps = min(steps, math.ceil(max(waiting[0].sent - self.now, 0) / step_ms) + 1)
        grown = steps * batch * engine.gained
        self.now += steps * step_ms
        # The host puts a step together while the one before it runs, so a request that comes later misses it.
        self._scheduled_at = self.now - step_ms
        # A step goes on through a pipeline's later stages, and cannot pass the one before it.
        self._out_at = max(self._out_at + steps * step_ms, self.now + (engine.stages - 1) * step_ms)
        self.request_ms += steps * step_ms * (batch + prompts)
        self._step += steps
        self._context += grown
        self._held_bytes += grown * engine.bytes_per_token
        for job in read:
            if job.first_token == math.inf:
                job.first_token = self._out_at if engine.reads else job.sent
                self.started.append(job)
            if engine.writes:
                self._decode(job)
            else:
                self._finish(job)

    def _admit(self, job: Job, others: int = 0) -> bool:
        engine, running = self.engine, len(self._decoding) + others
        job.length = job.length or job.request.prompt
        needed = self._bytes_of(job)
        free = engine.cache_bytes - self._held_bytes - running * engine.gained * engine.bytes_per_token
        if running and (running >= engine.max_requests or needed > free):
            return False
        self._held_bytes += needed
        job.read = job.request.cached if engine.reads else int(job.length) - 1
        return True

    def _decode(self, job: Job) -> None:
        left = job.request.prompt + job.request.answer - 1 - job.length
        steps = max(math.ceil(left / self.engine.gained), 1)
        self._context += job.length
        job.last_step, job.length = self._step + steps, job.length + steps * self.engine.gained
        insort(self._decoding, job, key=_LAST_STEP)

    def _finish(self, job: Job) -> None:
        self._held_bytes -= self._bytes_of(job)
        job.last_token = self.now
        self.finished.append(job)
        if self._following:
            self._waiting.append(Job(self._following.popleft(), self.now + _TURNAROUND_MS))

    def _bytes_of(self, job: Job) -> float:
        return self.engine.bytes_per_request + (job.length - job.request.cached) * self.engine.bytes_per_token
