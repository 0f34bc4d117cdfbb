"""Searches GPUs and parallelism for the fleets that serve a workload within its targets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.mixed_steps import MixedSteps
from ledgerprobe.analysis.capacity.replica import Replica
from ledgerprobe.analysis.capacity.serving import Role, Served, ServingReplica
from ledgerprobe.analysis.capacity.workload import Workload
from ledgerprobe.analysis.results.size import BatchLimit, Miss, Mode

_ALWAYS_TRIED = 8  # GPUs in a replica
_MOST_TRIES = 10  # in the search for a capacity
_NEAR_TARGET, _NEAR_LOAD = 0.08, 0.03  # It ends within these shares.


class Pool(NamedTuple):
    """Replicas that are alike and have one role. A load is in clients or in requests a second."""

    serving: ServingReplica
    capacity: float  # the highest load on one lane that meets the targets
    limit: BatchLimit  # that keeps the load from growing further
    demand: float  # the load on the whole pool

    @property
    def replicas(self) -> int:
        allowed = self.capacity * self.serving.workload.max_load
        allowed = max(int(allowed), 1) if self.serving.is_closed else allowed
        return math.ceil(self.demand / (allowed * self.serving.lanes))

    @property
    def gpus(self) -> int:
        return self.replicas * self.serving.parallelism.ranks

    @property
    def load(self) -> float:
        """On the busiest lane."""
        return self.serving.load_of(self.demand / self.replicas)

    @property
    def served(self) -> Served:
        return self.serving.serve(self.load)

    @property
    def requests_per_second(self) -> float:
        return self.served.requests_per_second * self.demand / self.load if self.serving.is_closed else self.demand


class Fleet(NamedTuple):
    main: Pool  # which decodes
    prefill: Pool | None = None


def search(
    families: Sequence[Sequence[Replica]], machine: Machine, workload: Workload, modes: Sequence[Mode], wanted: int
) -> tuple[list[Fleet], Miss | None]:
    """The best `wanted` fleets of each mode, or else the nearest miss. A family is a replica with ever more stages."""
    steps = [[MixedSteps(replica, machine, workload.context) for replica in family] for family in families]
    demand, fleets, misses = workload.concurrency or workload.requests_per_second or 0, [], []
    for mode in modes:
        pools, missed = _pools(steps, workload, "together" if mode == "together" else "decode", demand, wanted)
        if mode == "apart" and pools:
            readers, missed = _pools(steps, workload, "prefill", max(pool.requests_per_second for pool in pools), 1)
            for pool in pools if readers else ():
                reader = _checked(readers[0]._replace(demand=pool.requests_per_second))
                fleets += [Fleet(pool, reader)] if isinstance(reader, Pool) else []
        else:
            fleets += map(Fleet, pools)
        misses += missed

    def missed_by(miss: Miss) -> tuple[float, int]:
        target = workload.ttft_ms if miss.limit == "ttft" else workload.tpot_ms
        return miss.best_ms / target if miss.best_ms and target else math.inf, -miss.gpus

    return fleets, None if fleets else min(misses, key=missed_by)


def _pools(
    families: Sequence[Sequence[MixedSteps]], workload: Workload, role: Role, demand: float, wanted: int
) -> tuple[list[Pool], list[Miss]]:
    """Simulation is dear, so replicas are taken in the order of the fewest GPUs that each could possibly need."""
    tried: list[Pool | Miss] = []
    for family in families:
        for steps in family:
            tried.append(_at_best(steps, workload, role, demand))
            if tried[-1].limit != "memory":  # More stages would only add room.
                break
    hoped, fewest = [each for each in tried if isinstance(each, Pool)], math.inf
    pools: list[Pool] = []
    # Among equals, the first is that with the fewest GPUs for a unit of load.
    for pool in sorted(hoped, key=lambda pool: (pool.gpus, pool.serving.parallelism.tp / pool.capacity)):
        serving, ranks = pool.serving, pool.serving.parallelism.ranks
        if ranks > max(fewest, _ALWAYS_TRIED):
            continue
        if len(pools) >= wanted:  # It is then of interest only if it serves on fewer GPUs than the best so far.
            fewer = (fewest - 1) // ranks
            if pool.replicas > fewer or serving.serve(serving.load_of(demand / (fewer * workload.max_load))).margin < 1:
                continue
        found = _simulated(pool)
        tried.append(found)
        if isinstance(found, Pool):
            pools.append(found)
            fewest = min(fewest, found.gpus)
    return sorted(pools, key=lambda pool: pool.gpus), [each for each in tried if isinstance(each, Miss)]


def _at_best(steps: MixedSteps, workload: Workload, role: Role, demand: float) -> Pool | Miss:
    """If requests came evenly. Clients may do a little better, as their prompts come together."""
    longest = workload.longest.prompt + (workload.longest.answer if role != "prefill" else 0)
    if not steps.replica.fit(1, longest, steps.machine).fits:
        return Miss(steps.gpu.name, "memory", None, steps.replica.traits.parallelism.ranks)
    serving = ServingReplica(steps, workload, role)
    if serving.alone.margin <= 1:
        return _miss(serving, serving.alone)
    limit = min(serving.limits, key=serving.limits.__getitem__)
    batch, slowest = serving.limits[limit], (workload.tpot_ms or 0) * (1.1 if serving.is_closed else 1)
    if slowest and serving.engine.writes:
        batch = serving.first_batch(lambda batch: serving.steady(batch)[1] > slowest)
        limit = "tpot" if batch < serving.limits[limit] else limit
    return Pool(serving, max(int(batch), 1) if serving.is_closed else serving.steady(batch)[0], limit, demand)


def _simulated(pool: Pool) -> Pool | Miss:
    """Closes in on the capacity, between one request alone and the load that was hoped for."""
    serving = pool.serving
    low, high, passed, failed = 0.0, pool.capacity, serving.alone, serving.serve(pool.capacity)
    if failed.margin >= 1:  # A batch at its limit may complete fewer requests than arrive.
        return _checked(pool if serving.is_closed else pool._replace(capacity=min(high, failed.requests_per_second)))
    latest, pull, near = failed, 1.0, min(_NEAR_TARGET, (passed.margin - 1) / 8)
    for _ in range(_MOST_TRIES):
        ways = {}  # A margin falls about in a line as the load grows, so this is false position, the Illinois way.
        for name, margin in failed.margins.items():
            spare = pull * (passed.margins[name] - 1)
            ways[name] = spare / (spare + 1 - margin) if margin < 1 else math.inf
        limit = min(ways, key=ways.__getitem__)
        is_near = high - low <= 1 if serving.is_closed else abs(latest.margin - 1) < near
        if is_near or high - low <= _NEAR_LOAD * high:
            break
        load = low + (high - low) * min(max(ways[limit], 0.1), 0.9)
        load = max(int(load), low + 1) if serving.is_closed else load
        latest = serving.serve(load)
        if latest.margin >= 1:
            low, passed, pull = load, latest, 1
        else:
            high, failed, pull = load, latest, pull / 2
    return _checked(pool._replace(capacity=low + (high - low) * ways[limit], limit=limit))


def _checked(pool: Pool) -> Pool | Miss:
    """A capacity is an estimate, so the pool grows until it meets the targets at its own load."""
    for _ in range(_MOST_TRIES):
        if pool.serving.is_closed:
            pool = pool._replace(capacity=max(int(pool.capacity), 1))
        if pool.served.margin >= 1:
            return pool
        nearest, pool = pool.served, pool._replace(capacity=(1 - _NEAR_LOAD) * pool.load)
    return _miss(pool.serving, nearest)


def _miss(serving: ServingReplica, nearest: Served) -> Miss:
    limit = min(nearest.margins, key=nearest.margins.__getitem__)
    return Miss(serving.steps.gpu.name, limit, nearest.percentile_ms[limit], serving.parallelism.ranks)
