"""A replica under a workload: the engine that it makes, and what a simulation of that engine gives at a load."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, cached_property
from itertools import accumulate, cycle, islice
from statistics import fmean
from typing import Literal, NamedTuple

from ledgerprobe.analysis.capacity.mixed_steps import MixedSteps
from ledgerprobe.analysis.capacity.simulation import Engine, Job, Simulation
from ledgerprobe.analysis.capacity.workload import Workload, percentile_of
from ledgerprobe.analysis.results.size import BatchLimit
from ledgerprobe.hardware.launch_time import FITTED

Role = Literal["together", "prefill", "decode"]

# By benchmarks/served_times.py: a first token takes this much longer than its steps, in a server's own work.
FIXED_MS, FIXED_STEPS_WITH_EXPERTS = 5.0, 3
_ROUNDS = 10  # Each client of a closed loop sends so many requests, as in the usual load tests.


class Served(NamedTuple):
    """What a lane did at a load."""

    requests_per_second: float
    batch: float
    preemptions: float  # for each request
    mean_ms: dict[BatchLimit, float]  # of TTFT and TPOT, as far as the lane has a part in them
    percentile_ms: dict[BatchLimit, float]
    margins: dict[BatchLimit, float]  # each target over its latency at the percentile, so below 1 is a miss

    @property
    def margin(self) -> float:
        return min(self.margins.values())


class ServingReplica:
    """One lane is simulated. That is the batch of one copy of attention, in one of a pipeline's places."""

    def __init__(self, steps: MixedSteps, workload: Workload, role: Role) -> None:
        replica, machine, speculation = steps.replica, steps.machine, steps.replica.speculation
        self.steps, self.workload, self.role, self.parallelism = steps, workload, role, replica.traits.parallelism
        self.is_closed = bool(workload.concurrency) and role != "prefill"
        # A pipeline that only reads prompts takes a new step as soon as its first stage is free.
        self._stages = 1 if role == "prefill" else self.parallelism.pp
        self.lanes = self.parallelism.groups * self._stages
        self.unread = max(workload.prompt * (1 - workload.prefix_hit_rate), 1) if role != "decode" else 1
        self._answer_steps = max((workload.answer - 1) / speculation.tokens_per_step, 1) if role != "prefill" else 1
        self.serve, self._reading_ms = cache(self._serve), cache(self._added_by_prompts)

        context = max(workload.prompt, 2) if role == "prefill" else steps.context
        fit, half = replica.fit(1, context, machine), replica.fit(1, context // 2, machine)
        each = fit.cache_bytes_per_request or 0
        per_token = (each - (half.cache_bytes_per_request or 0)) / (context - context // 2)
        shared = per_token * workload.prefix_hit_rate * workload.prompt  # The cache holds the prefix once.
        self.engine = Engine(
            step_ms=self._step_ms,
            attention_ms=cache(lambda length: self._stages * steps.attention_ms(length) if role != "decode" else 0),
            max_requests=min(machine.request_limit, machine.token_limit // (1 + speculation.draft_tokens)),
            max_tokens=machine.token_limit,
            cache_bytes=((fit.cache_room_bytes or 0) - shared) / self.parallelism.pp,
            bytes_per_request=each - per_token * context,
            bytes_per_token=per_token,
            checked=1 + speculation.draft_tokens,
            gained=speculation.tokens_per_step,
            reads=role != "decode",
            writes=role != "prefill",
            stages=self.parallelism.pp // self._stages,
        )
        tokens = self.unread / self._answer_steps + (self.engine.checked if self.engine.writes else 0)
        self.limits: dict[BatchLimit, float] = {
            "memory": self.engine.cache_bytes / (each - shared) if each > shared else math.inf,
            "max_requests": machine.request_limit,
            "max_tokens": machine.token_limit / tokens,
        }
        self._sending_ms = 1e3 * (each - shared) / (steps.gpu.network_bytes_per_second * FITTED.link_share)

    def load_of(self, demand: float) -> float:
        """On the busiest lane, of a replica's clients or requests a second."""
        return math.ceil(demand / self.lanes) if self.is_closed else demand / self.lanes

    def _step_ms(self, batch: int, context: float, prompts: int, tokens: float) -> float:
        if not prompts or self.role == "decode":
            others_ms = self._reading_ms(batch, self.lanes - 1) if self.lanes > 1 else 0
            return self._stages * self.steps.stage_ms(batch, context) + others_ms
        answering, groups, expert_tokens = (batch - prompts) * self.engine.checked, self.parallelism.groups, 0
        if groups > 1 and prompts == 1 and self.role == "together":
            # Experts get prompts only from the copies of attention that have one. With a queue, all of them do.
            reading = 1 + (groups - 1) * min(batch / self._answer_steps, 1)
            expert_tokens = math.ceil(answering + tokens * reading / groups)
        return self._stages * self.steps.stage_ms(batch, context, math.ceil(answering + tokens), expert_tokens)

    def _added_by_prompts(self, batch: int, lanes: int) -> float:
        """To a mean step. Lanes keep in step, so all of them wait while any one reads a prompt."""
        if self.role != "together":
            return 0
        tokens, context = self.unread * batch / self._answer_steps, batch * self.steps.context
        chunk = max(min(self.unread, self.engine.max_tokens - batch * self.engine.checked), tokens)
        added = self._reading_step_ms(batch + 1, 1, chunk) - self._stages * self.steps.stage_ms(batch, context)
        return (1 - (1 - tokens / chunk) ** lanes) * added

    def _reading_step_ms(self, batch: int, prompts: int, tokens: float) -> float:
        prompt, attention_ms = self.workload.prompt, self.engine.attention_ms
        per_token = (attention_ms(prompt) - attention_ms(round(prompt - self.unread))) / self.unread
        context = prompts * prompt + (batch - prompts) * self.steps.context
        return self._step_ms(batch, context, prompts, tokens) + tokens * per_token

    def steady(self, batch: float) -> tuple[float, float]:
        """Requests a second and TPOT at a constant batch, by Little's law. Searches and simulations start from it."""
        whole = math.ceil(batch)
        if self.role == "prefill":
            step_ms = self._reading_step_ms(whole, whole, batch * self.unread)
        else:
            step_ms = self._stages * self.steps.stage_ms(whole, whole * self.steps.context)
            step_ms += self._reading_ms(whole, self.lanes)
        return 1e3 * batch / (self._answer_steps * step_ms), step_ms / self.engine.gained

    def first_batch(self, holds: Callable[[int], bool]) -> float:
        """From which on it holds, or the limit."""
        most = min(self.limits.values())
        return min(bisect_left(range(math.ceil(most)), True, lo=1, key=holds), most)

    def batch_at(self, load: float) -> int:
        return max(int(self.first_batch(lambda batch: self.steady(batch)[0] > load)) - 1, 0)

    def _serve(self, load: float) -> Served:
        """The load is in clients or in requests a second."""
        requests, sample = cycle(self.workload.requests), len(self.workload.requests)
        if self.is_closed:
            tests, clients = [], int(load)
            for _ in range(math.ceil(sample / (_ROUNDS * clients))):
                first = [Job(request, 0) for request in islice(requests, clients)]
                tests.append(Simulation(self.engine, first, islice(requests, (_ROUNDS - 1) * clients)).run())
            return self._summary(tests, clients)
        batch = self.batch_at(load) if self.engine.writes else 0
        times = accumulate(1e3 * gap / load for gap in cycle(self.workload.gaps))
        simulation = Simulation(self.engine, islice(map(Job, requests, times), max(sample, 2 * batch)))
        # It starts with a full batch, since filling one would take more requests than measuring it.
        tpot_ms = self.steady(batch)[1] if batch else 0
        for request, written in islice(cycle(self.workload.in_flight), batch):
            simulation.resume(request, written, tpot_ms)
        return self._summary([simulation.run(to_the_end=False)])

    @cached_property
    def alone(self) -> Served:
        return self._summary([Simulation(self.engine, [Job(self.workload.at_percentile, 0)]).run()])

    def _summary(self, runs: list[Simulation], clients: int = 0) -> Served:
        started = [job for run in runs for job in run.started]
        finished = [job for run in runs for job in run.finished]
        latencies: dict[BatchLimit, list[float]] = {}
        if self.engine.writes:
            latencies["tpot"] = [(job.last_token - job.first_token) / (job.request.answer - 1 or 1) for job in finished]
            step_ms, outside_ms = fmean(latencies["tpot"]) * self.engine.gained, FIXED_MS
        else:
            step_ms, outside_ms = self.steps.stage_ms(1, self.steps.context), FIXED_MS + self._sending_ms
        if self.steps.replica.traits.experts:  # A cached prefix goes through no experts.
            outside_ms += FIXED_STEPS_WITH_EXPERTS * step_ms * (1 - self.workload.prefix_hit_rate)
        if self.engine.reads:
            latencies["ttft"] = [job.first_token - job.sent + outside_ms for job in started]
        means = {name: fmean(times) for name, times in latencies.items()}
        tails = {name: percentile_of(sorted(times), self.workload.percentile) for name, times in latencies.items()}
        targets = {"ttft": self.workload.ttft_ms, "tpot": self.workload.tpot_ms}
        margins = {name: (targets[name] or math.inf) / tail for name, tail in tails.items()}
        whole_ms = sum(run.now for run in runs)
        rate, batch = 1e3 * len(finished) / whole_ms, sum(run.request_ms for run in runs) / whole_ms
        if clients:  # Some clients are idle as a load test ends, so the rate follows from the time of a request.
            rate = 1e3 * clients / (fmean(job.last_token - job.sent for job in finished) + outside_ms)
        return Served(rate, batch, sum(run.preemptions for run in runs) / len(started), means, tails, margins)
