"""Holds `ledgerprobe size` against real vLLM servers on H100s, under set rates of requests with shared prefixes.

    python benchmarks/set_rates.py TRAINING KV_CACHE

TRAINING is a checkout of inference-sim/training, and KV_CACHE one of llm-d/llm-d-kv-cache, both from GitHub. Each has
results of the load generator inference-perf. It sends the same prompts again and again, so nearly all of a prompt is
cached. Each load is also asked about as if only its system prompt were.

The generator notes two times for each token, so its own TPOT is half of the real one.
"""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner

from ledgerprobe.cli.size import size

LLAMA_70B = Path(__file__).parent.parent / "atlas/models/llama-3-70b.json"
DISTINCT_PROMPTS = 100  # Each of inference-sim's tests has ten groups of ten.
STEADY_FROM = 3  # A stage that is shorter than so many requests in a row ends before its batch has filled.
ROOM = 1.5  # The targets are so many times the latencies that were measured.


class Load(NamedTuple):
    name: str
    model: Path
    tp: int
    replicas: int
    rate: float
    prompt: int
    answer: int
    limits: tuple  # the engine's, as options
    hit_rates: dict[str, float]
    ttft_ms: float
    ttft_p90_ms: float
    tpot_ms: float
    was_served: bool = True


def single_servers(checkout):
    for test in sorted((checkout / "default_args").iterdir()):
        server = dict(re.findall(r"(\w+): (.+)", (test / "exp-config.yaml").read_text()))
        lengths = json.loads((test / "profile.yaml").read_text())["data"]["shared_prefix"]
        stages = [json.loads(path.read_text()) for path in sorted(test.glob("results/stage_*_lifecycle_metrics.json"))]
        requests = sum(stage["load_summary"]["count"] for stage in stages)
        for stage in stages:
            prompt, latency = round(stage["successes"]["prompt_len"]["mean"]), stage["successes"]["latency"]
            ttft, whole = latency["time_to_first_token"], latency["request_latency"]
            yield Load(
                name=test.name.split("-", 2)[2],
                model=checkout / "model_configs" / server["model"].split("/")[1],
                tp=int(server["tensor_parallelism"]),
                replicas=1,
                rate=stage["load_summary"]["requested_rate"],
                prompt=prompt,
                answer=lengths["output_len"],
                limits=("--max-tokens", server["max_num_batched_tokens"], "--max-requests", server["max_num_seqs"]),
                hit_rates={"repeats": 1 - DISTINCT_PROMPTS / requests, "system": lengths["system_prompt_len"] / prompt},
                ttft_ms=1e3 * ttft["mean"],
                ttft_p90_ms=1e3 * ttft["p90"],
                tpot_ms=1e3 * (whole["mean"] - ttft["mean"]) / (lengths["output_len"] - 1),
                was_served=not stage["failures"]["count"],
            )


def routed_fleet(checkout):
    """Four replicas, behind the router that knows which of them holds each prefix. They have room to spare."""
    report = (checkout / "benchmarking/37-capacity/README.md").read_text()
    lengths = {name: int(value) for name, value in re.findall(r"(\w+)_len: (\d+)", report)}
    prompt = lengths["system_prompt"] + lengths["question"]
    seconds = {float(rate): int(length) for rate, length in re.findall(r"rate: (\d+)\s+duration: (\d+)", report)}
    for rate, row in re.findall(r"### QPS = ([\d.]+).*?\| precise-scheduling \|(.*?)\|\n", report, re.DOTALL):
        *_, ttft_p90, ttft, between_times, _ = row.split("|")
        tpot = 2 * float(between_times)
        if seconds[float(rate)] < STEADY_FROM * lengths["output"] * tpot:
            continue
        yield Load(
            name="llama-3.1-70b-tp4-x4",
            model=LLAMA_70B,
            tp=4,
            replicas=4,
            rate=float(rate),
            prompt=prompt,
            answer=lengths["output"],
            limits=(),
            hit_rates={"repeats": 1, "system": lengths["system_prompt"] / prompt},
            ttft_ms=1e3 * float(ttft),
            ttft_p90_ms=1e3 * float(ttft_p90),
            tpot_ms=1e3 * tpot,
        )


def layout_for(load, hit_rate, rate, *targets):
    """With the server's own parallelism."""
    question = (load.model, "--gpu", "H100", "--mode", "together", "--tp", load.tp, "--ep", 1, "--pp", 1, *load.limits)
    question += ("--prompt", load.prompt, "--answer", load.answer, "--prefix-hit-rate", hit_rate)
    question += ("--requests-per-second", rate, *targets, "--format", "json")
    answer = CliRunner().invoke(size, list(map(str, question)), catch_exceptions=False)
    return json.loads(answer.stdout)["layouts"][0]


def compare(loads, cached):
    print(f"{'':<32}{'req/s':>6}{'GPUs':>5}{'bought':>7}{'in targets':>11}{'TTFT and error':>17}{'TPOT and error':>17}")
    right, right_in_targets, ttft_errors, tpot_errors = [], [], [], []
    for load in loads:
        hit_rate, gpus = load.hit_rates[cached], load.tp * load.replicas
        bought = layout_for(load, hit_rate, load.rate)["gpus"]
        right.append((bought <= gpus) == load.was_served)
        line = f"{load.name:<32}{load.rate:>6g}{gpus:>5}{bought:>7}"
        if not load.was_served:
            print(f"{line} overloaded")
            continue
        targets = ("--ttft-ms", ROOM * load.ttft_p90_ms, "--tpot-ms", ROOM * load.tpot_ms)
        in_targets = layout_for(load, hit_rate, load.rate, *targets)["gpus"]
        right_in_targets.append(in_targets <= gpus)
        one = layout_for(load, hit_rate, load.rate / load.replicas)  # It has one real replica's share of the load.
        ttft_errors.append(one["ttft_ms"] / load.ttft_ms - 1)
        tpot_errors.append(one["tpot_ms"] / load.tpot_ms - 1)
        line += f"{in_targets:>11}{load.ttft_ms:>10.1f}{ttft_errors[-1]:>+7.0%}"
        print(f"{line}{load.tpot_ms:>10.1f}{tpot_errors[-1]:>+7.0%}")
    print(f"whether the GPUs suffice is right for {sum(right)} of {len(right)} loads")
    print(f"with targets, it is right for {sum(right_in_targets)} of the {len(right_in_targets)} that were served")
    for name, errors in (("TTFT", ttft_errors), ("TPOT", tpot_errors)):
        median, bias = statistics.median(map(abs, errors)), statistics.median(errors)
        print(f"{name} has a median error of {median:.0%}, and a bias of {bias:+.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("training", type=Path)
    parser.add_argument("kv_cache", type=Path)
    arguments = parser.parse_args()
    for loads in (list(single_servers(arguments.training)), list(routed_fleet(arguments.kv_cache))):
        for cached, words in (("repeats", "prompts that repeat"), ("system", "only the system prompt")):
            print(f"\nwith {words} in the cache")
            compare(loads, cached)
