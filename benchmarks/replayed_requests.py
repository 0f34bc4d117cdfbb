"""Replays the arrivals of three overloaded vLLM 0.19 servers through the simulation. Nothing was fitted on them.

    python benchmarks/replayed_requests.py FOLDER

FOLDER has a NAME.requests.jsonl.gz for each server below, which is `requests.jsonl` from `bench/examples` of
casys-kaist/LLMServingSim on GitHub (MIT). Its times are the scheduler's own, so a request's fixed time is left out.
"""

import dataclasses
import gzip
import json
import statistics
import sys
from functools import partial
from pathlib import Path

from ledgerprobe.analysis.capacity.config_replica import ConfigReplica
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.mixed_steps import MixedSteps
from ledgerprobe.analysis.capacity.replica import Speculation
from ledgerprobe.analysis.capacity.serving import ServingReplica
from ledgerprobe.analysis.capacity.simulation import Job, Simulation
from ledgerprobe.analysis.capacity.workload import Request, Workload, percentile_of
from ledgerprobe.hardware.gpus import find_gpu
from ledgerprobe.model.architecture import read_architecture
from ledgerprobe.model.parallelism import Parallelism, spread


def dense(model_type, hidden, width, layers, heads, vocabulary):
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128, **sizes}


LLAMA_8B, QWEN3_32B = dense("llama", 4096, 14336, 32, 32, 128256), dense("qwen3", 5120, 25600, 64, 64, 151936)
# Each has its model, its GPU, its ranks, its limit on requests, and its cache's tokens where those are published.
SERVERS = {
    "rtx4090-llama-3.1-8b": (LLAMA_8B, "RTX 4090", 1, 256, 41_408),
    "rtxpro6000-llama-3.1-8b": (LLAMA_8B, "RTX PRO 6000 Server", 1, 128, None),
    "rtxpro6000-qwen3-32b": (QWEN3_32B, "RTX PRO 6000 Server", 2, 128, None),
}
MAX_TOKENS = 2048


def recorded_jobs(path):
    with gzip.open(path) as file:
        rows = sorted(map(json.loads, file), key=lambda row: row["queued_ts"])
    jobs = []
    for row in rows:
        times = (1e3 * (row[name] - rows[0]["queued_ts"]) for name in ("queued_ts", "first_token_ts", "last_token_ts"))
        sent, first, last = times
        jobs.append(Job(Request(row["input_toks"], row["output_toks"]), sent, first_token=first, last_token=last))
    return jobs


def replayed(recorded, config, gpu, ranks, max_requests, cache_tokens):
    requests = [job.request for job in recorded]
    prompt, answer, _ = (round(statistics.fmean(lengths)) for lengths in zip(*requests, strict=True))
    workload, parallelism = Workload(prompt, answer, seen=requests), Parallelism(ranks)
    replica = ConfigReplica(spread(partial(read_architecture, config), parallelism), parallelism, Speculation())
    machine = Machine(find_gpu(gpu), max_requests=max_requests, max_tokens=MAX_TOKENS)
    engine = ServingReplica(MixedSteps(replica, machine, workload.context), workload, "together").engine
    if cache_tokens:
        engine = dataclasses.replace(engine, cache_bytes=cache_tokens * engine.bytes_per_token)
    return Simulation(engine, [Job(job.request, job.sent) for job in recorded]).run().finished


def figures_of(jobs):
    end_ms = max(job.last_token for job in jobs)
    figures = {
        "tokens a second": 1e3 * sum(job.request.answer for job in jobs) / end_ms,
        "mean batch": sum(job.last_token - job.first_token for job in jobs) / end_ms,
    }
    latencies = {
        "TTFT": [job.first_token - job.sent for job in jobs],
        "TPOT": [(job.last_token - job.first_token) / (job.request.answer - 1) for job in jobs],
        "whole request": [job.last_token - job.sent for job in jobs],
    }
    for name, times in latencies.items():
        for percentile in (50, 99):
            figures[f"{name} p{percentile}, ms"] = percentile_of(sorted(times), percentile)
    return figures


def compared(folder, server):
    """Each figure, as measured and as predicted."""
    recorded = recorded_jobs(folder / f"{server}.requests.jsonl.gz")
    measured, predicted = figures_of(recorded), figures_of(replayed(recorded, *SERVERS[server]))
    return {name: (measured[name], predicted[name]) for name in measured}


if __name__ == "__main__":
    for server in SERVERS:
        print(f"\n{server:<26}{'measured':>11}{'predicted':>11}{'error':>7}")
        for name, (measured, predicted) in compared(Path(sys.argv[1]), server).items():
            print(f"{name:<26}{measured:>11,.1f}{predicted:>11,.1f}{predicted / measured - 1:>+7.0%}")
