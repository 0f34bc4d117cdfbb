"""Builds the result of `size`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.replica import Replica
from ledgerprobe.analysis.capacity.run_replica import RunReplica
from ledgerprobe.analysis.capacity.sizing import Fleet, Pool, search
from ledgerprobe.analysis.capacity.step_time import caveats
from ledgerprobe.analysis.capacity.workload import Workload
from ledgerprobe.analysis.results import SCHEMA
from ledgerprobe.analysis.results import size as results
from ledgerprobe.ledger.steps import Shape

_CURVE_LOADS = (0.05, 0.2, 0.4, 0.6, 0.8, 1, 1.1, 1.25)  # of a pool's capacity


class Question(NamedTuple):
    model: str
    source: str  # It says in words where the launches come from.
    families: Sequence[Sequence[Replica]]
    machines: list[Machine]
    workload: Workload
    warnings: list[str]
    run: RunReplica | None = None
    from_run: Sequence[str] = ()  # The run gave these fields of the workload.


def answer_to(
    question: Question, modes: Sequence[results.Mode], prices: Mapping[str, float], top: int
) -> tuple[results.Size, list[Fleet]]:
    """With the fleet behind each layout. `prices` are of an hour, by the GPU's name."""
    workload, run, first = question.workload, question.run, question.families[0][0]
    found: list[tuple[results.Layout, Fleet]] = []
    misses, share = [], top / len(question.machines)
    wanted = max(int(share), math.ceil(share / len(modes)))  # of each GPU and mode, which is enough to fill the table
    for machine in question.machines:
        fleets, miss = search(question.families, machine, workload, modes, wanted)
        found += [(_layout_of(fleet, prices), fleet) for fleet in fleets]
        misses += [miss] if miss else []
    found.sort(key=lambda each: _rank(each[0]))
    warnings = [*first.warnings_at(workload.prompt + workload.answer), *question.warnings]
    limit = run.setting("max_num_seqs") if run else None
    if run and limit and any(own.max_batch > limit and run.own_room(f.main.serving.steps.machine) for own, f in found):
        warnings.append(
            f"the run's engine allows {limit:,} requests in a step, and a higher limit takes memory from the cache; "
            "give --max-requests to count that"
        )
    asked: dict[str, Any] = {name: getattr(workload, name, None) for name in results.Workload.__struct_fields__}
    asked |= {"from_run": list(question.from_run), "spread": None if workload.seen else workload.spread}
    errors = results.ExpectedErrors()
    document = results.Size(
        schema=SCHEMA,
        model=question.model,
        emulated=run.rank.worker.emulated if run else False,
        layers_started=run.rank.layers_started if run else None,
        basis="predicted",
        expected_error=errors.tpot,
        expected_errors=errors,
        workload=results.Workload(**asked),
        speculation=first.speculation.as_result(),
        layouts=[layout for layout, _ in found],
        misses=misses,
        warnings=warnings,
    )
    return document, [fleet for _, fleet in found]


def _rank(layout: results.Layout) -> tuple[float, ...]:
    return layout.gpus, layout.cost_per_hour or math.inf, layout.mode == "apart", layout.tpot_ms


def _layout_of(fleet: Fleet, prices: Mapping[str, float]) -> results.Layout:
    main, reader = fleet.main, fleet.prefill or fleet.main
    steps, workload, rate = main.serving.steps, main.serving.workload, main.requests_per_second
    pools = [main, reader] if fleet.prefill else [main]
    gpus, price = sum(pool.gpus for pool in pools), prices.get(steps.gpu.name)
    tokens_per_gpu = rate * workload.answer / gpus
    work = [stage for pool in pools for stage in pool.serving.steps.replica.work(_usual_step(pool))]
    return results.Layout(
        **_pool_fields(main, gpus),
        gpu=steps.gpu.name,
        mode="apart" if fleet.prefill else "together",
        ttft_ms=reader.served.mean_ms["ttft"],
        tpot_ms=main.served.mean_ms["tpot"],
        ttft_percentile_ms=reader.served.percentile_ms["ttft"],
        tpot_percentile_ms=main.served.percentile_ms["tpot"],
        requests_per_second=rate,
        max_requests_per_second=min(map(_most_requests_per_second, pools)),
        preemptions_per_request=main.served.preemptions,
        tokens_per_second_per_gpu=tokens_per_gpu,
        cost_per_hour=price and price * gpus,
        cost_per_million_tokens=price and 1e6 * price / (3600 * tokens_per_gpu),
        calibrated=any(steps.replica.calibration(phase, steps.machine) for phase in ("prefill", "decode")),
        prefill=results.Pool(**_pool_fields(reader, reader.gpus)) if fleet.prefill else None,
        warnings=caveats(work, steps.gpu),
    )


def curve_of(fleet: Fleet) -> list[results.CurvePoint]:
    """As the load on the replicas that decode grows past the targets."""
    pool, serving, points = fleet.main, fleet.main.serving, []
    loads = {pool.load, *(share * pool.capacity for share in _CURVE_LOADS)}
    for load in sorted({math.ceil(load) for load in loads} if serving.is_closed else loads):
        served = serving.serve(load)
        rate = served.requests_per_second if serving.is_closed or load > pool.capacity else load
        gpu_seconds = serving.parallelism.ranks / (serving.lanes * rate)  # for each request
        gpu_seconds += fleet.prefill.gpus / pool.requests_per_second if fleet.prefill else 0
        tokens_per_gpu = serving.workload.answer / gpu_seconds
        points.append(results.CurvePoint(math.ceil(served.batch), served.percentile_ms["tpot"], tokens_per_gpu))
    return points


def _most_requests_per_second(pool: Pool) -> float:
    each = pool.serving.serve(pool.capacity).requests_per_second if pool.serving.is_closed else pool.capacity
    return max(each * pool.serving.lanes * pool.replicas, pool.requests_per_second)


def _usual_step(pool: Pool) -> Shape:
    """At a power of two, since those have been worked out."""
    serving = pool.serving
    if serving.engine.writes:
        return Shape("decode", 2 ** round(math.log2(max(pool.served.batch, 1))), serving.steps.context)
    return Shape("prefill", 1, 2 ** round(math.log2(min(serving.unread, serving.engine.max_tokens))))


def _pool_fields(pool: Pool, gpus: int) -> dict[str, Any]:
    serving, steps, shape = pool.serving, pool.serving.steps, _usual_step(pool)
    batch = math.ceil(pool.served.batch)
    largest = int(serving.limits.get(pool.limit) or serving.batch_at(pool.capacity))
    return {
        "gpus": gpus,
        "tp": serving.parallelism.tp,
        "ep": serving.parallelism.ep,
        "dp": pool.replicas * serving.parallelism.groups,
        "pp": serving.parallelism.pp,
        "replicas": pool.replicas,
        "batch": pool.load if serving.is_closed else batch,
        "max_batch": pool.capacity if serving.is_closed else max(largest, batch),
        "limit": pool.limit,
        "bound": steps.replica.step_time(shape, steps.machine).bound,
    }
