"""Runs whose ranks claim a GPU, on a made-up clock, with made-up counters."""

import time
from types import SimpleNamespace
from unittest.mock import patch

import torch

from ledgerprobe import Probe
from ledgerprobe.probe import api, step_calls
from ledgerprobe.store import start_marks
from ledgerprobe.store.gpu_counters import MOST_BYTES, CounterSpan, counters_file, joined
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.startup import Startup
from tests.support.plain_model import Decoder

SECOND = 10**9
UPTIME_NS = 1000 * SECOND  # when each rank starts
SERVES_FROM, SERVES_UNTIL, STEPS_A_SECOND, BATCH = 10, 30, 4, 2
TOKENS_A_SECOND = STEPS_A_SECOND * BATCH
WATTS, BYTES_A_SECOND = 200, 3_000_000
COUNTER_PANELS = {"DRAM traffic beside the ledger's", "Energy per token"}


def serve_on(run, gpus, replicas=1, until=SERVES_UNTIL, **settings):
    """One rank for each item of `gpus`. With no `replicas`, the run does not say how the engine was split."""
    settings |= {"data_parallel_size": str(replicas), "pipeline_parallel_size": "1"} if replicas else {}
    model, clock, began_ns, step_ns = Decoder(), [0], time.time_ns() - 60 * SECOND, SECOND // STEPS_A_SECOND
    for rank, gpu in enumerate(gpus):
        clock[0] = 0
        with (
            patch.object(api, "perf_counter_ns", lambda: clock[0]),
            patch.object(step_calls, "perf_counter_ns", lambda: clock[0]),
            patch.object(api, "time", SimpleNamespace(time_ns=lambda: began_ns)),
            patch.object(api, "device_uuid", return_value=f"GPU-{gpu}"),
            patch.object(start_marks, "time", SimpleNamespace(monotonic_ns=lambda: UPTIME_NS)),
            Probe(model, run, name="counted", rank=rank, world_size=len(gpus)) as probe,
            torch.inference_mode(),
        ):
            probe.record("startup", Startup(SERVES_FROM * SECOND, SECOND, None, 100, settings, None))
            clock[0] = SERVES_FROM * SECOND
            while clock[0] < until * SECOND:
                with probe.step([1] * BATCH, [10] * BATCH):
                    model(torch.arange(BATCH))
                    clock[0] += step_ns
    return run


def span(second, watts=WATTS, bytes_a_second=BYTES_A_SECOND):
    first_ns = UPTIME_NS + round(second * SECOND)
    return CounterSpan(first_ns, first_ns + SECOND, 1000 * watts, SECOND, bytes_a_second, SECOND)


def steady_spans():
    """Before the first step and after the last, the GPU does something very different."""
    return [span(at) if SERVES_FROM <= at < SERVES_UNTIL else span(at, 700, 10**12) for at in range(40)]


def add_counters(run, spans, only=None):
    workers = {log.worker.device_uuid: log.worker for log in read_run([run]).ranks}
    for uuid, worker in workers.items():
        if only is None or uuid == f"GPU-{only}":
            counters_file(run, worker).append(spans, joined, MOST_BYTES)
    return run


def counted_run(run, gpus="aab", replicas=1):
    return add_counters(serve_on(run, gpus, replicas), steady_spans())
