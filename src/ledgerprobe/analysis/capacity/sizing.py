"""Searches GPUs and parallelism for the fleets that serve a workload within its targets."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.mixed_steps import MixedSteps
from ledgerprobe.analysis.capacity.replica import Replica
from ledgerprobe.analysis.capacity.serving import Role, Served, ServingReplica
from ledgerprobe.analysis.capacity.workload import Workload, percentile_of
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
        load = self.demand / (self.replicas * self.serving.lanes)
        return math.ceil(load) if self.serving.is_closed else load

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
    pools: list[Pool] = []
    misses, fewest = [], math.inf
    queue: list[tuple[int, float, int, int, Pool | None]] = []  # by GPUs, and then by GPUs for a unit of load
    for number, family in enumerate(families):
        heapq.heappush(queue, (family[0].replica.traits.parallelism.ranks, 0, number, 0, None))
    while queue and (len(pools) < wanted or queue[0][0] < fewest):
        _, _, number, place, hoped = heapq.heappop(queue)
        family = families[number]
        ranks = family[place].replica.traits.parallelism.ranks
        if ranks > max(fewest, _ALWAYS_TRIED):
            continue
        if hoped is None:
            found = _at_best(family[place], workload, role, demand)
            if found.limit == "memory" and place + 1 < len(family):  # More stages would only add room.
                heapq.heappush(queue, (family[place + 1].replica.traits.parallelism.ranks, 0, number, place + 1, None))
            if isinstance(found, Pool):
                cost = ranks / (found.capacity * found.serving.lanes)
                heapq.heappush(queue, (found.gpus, cost, number, place, found))
                continue
        elif len(pools) < wanted or _could_serve(hoped, (fewest - 1) // ranks):
            found = _simulated(hoped)
        else:
            continue
        if isinstance(found, Miss):
            misses.append(found)
        else:
            pools.append(found)
            fewest = min(fewest, found.gpus)
    return sorted(pools, key=lambda pool: pool.gpus), misses


def _at_best(steps: MixedSteps, workload: Workload, role: Role, demand: float) -> Pool | Miss:
    """If requests came evenly. Clients may do a little better, as their prompts come together."""
    longest = workload.longest.prompt + (workload.longest.answer if role != "prefill" else 0)
    if not steps.replica.fit(1, longest, steps.machine).fits:
        return Miss(steps.gpu.name, "memory", None, steps.replica.traits.parallelism.ranks)
    serving = ServingReplica(steps, workload, role)
    if serving.alone.margin < 1:
        return _miss(serving, serving.alone)
    limit = min(serving.limits, key=serving.limits.__getitem__)
    batch, slowest = serving.limits[limit], (workload.tpot_ms or 0) * (1.1 if serving.is_closed else 1)
    if slowest and serving.engine.writes:
        batch = serving.first_batch(lambda batch: serving.steady(batch)[1] > slowest)
        limit = "tpot" if batch < serving.limits[limit] else limit
    return Pool(serving, max(int(batch), 1) if serving.is_closed else serving.steady(batch)[0], limit, demand)


def _could_serve(pool: Pool, replicas: float) -> bool:
    load = pool.demand / (replicas * pool.serving.lanes * pool.serving.workload.max_load)
    return pool.serving.serve(math.ceil(load) if pool.serving.is_closed else load).margin >= 1


def _simulated(pool: Pool) -> Pool | Miss:
    """Closes in on the capacity, between one request alone and the load that was hoped for."""
    serving, limit, capacity = pool.serving, pool.limit, pool.capacity
    low, high, passed, failed = 0.0, capacity, serving.alone, serving.serve(capacity)
    latest, pull = failed, 1.0
    if latest.margin >= 1 and not serving.is_closed:  # A batch at its limit may complete fewer requests than arrive.
        capacity = min(capacity, latest.requests_per_second)
    for _ in range(_MOST_TRIES if failed.margin < 1 else 0):
        ways = {}  # A margin falls about in a line as the load grows, so this is false position, the Illinois way.
        for name, margin in failed.margins.items():
            spare = pull * (passed.margins[name] - 1)
            ways[name] = spare / (spare + 1 - margin) if margin < 1 else math.inf
        limit = min(ways, key=ways.__getitem__)
        capacity = low + (high - low) * ways[limit]
        if serving.is_closed:
            is_found = high - low <= 1
        else:
            is_near = abs(latest.margin - 1) < min(_NEAR_TARGET, (serving.alone.margin - 1) / 8)
            is_found = is_near or high - low <= _NEAR_LOAD * high
        if is_found:
            break
        load = low + (high - low) * min(max(ways[limit], 0.1), 0.9)
        load = max(int(load), low + 1) if serving.is_closed else load
        latest = serving.serve(load)
        if latest.margin >= 1:
            low, passed, pull = load, latest, 1
        else:
            high, failed, pull = load, latest, pull / 2
    if not capacity:
        return _miss(serving, failed)
    return _checked(pool._replace(capacity=capacity, limit=limit))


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
    best_ms = percentile_of(nearest.latencies[limit], serving.workload.percentile)
    return Miss(serving.steps.gpu.name, limit, best_ms, serving.parallelism.ranks)
