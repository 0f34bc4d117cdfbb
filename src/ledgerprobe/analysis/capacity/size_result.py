"""Builds the result of `size`."""

import math
from collections.abc import Mapping
from typing import Any

from ledgerprobe.analysis.capacity.sizing import Fleet, Pool
from ledgerprobe.analysis.capacity.step_time import caveats
from ledgerprobe.analysis.results import size as results
from ledgerprobe.ledger.steps import Shape

_CURVE_LOADS = (0.05, 0.2, 0.4, 0.6, 0.8, 1, 1.1, 1.25)  # of a pool's capacity


def layout_of(fleet: Fleet, prices: Mapping[str, float]) -> results.Layout:
    """`prices` are of an hour, by the GPU's name."""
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
