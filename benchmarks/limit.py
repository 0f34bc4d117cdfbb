"""How well the probe holds its limit on a server whose batch keeps changing, and how good its estimates are.

    python benchmarks/limit.py [--seconds 60]

The tiny model serves each workload twice: inside the probe's allowance, and with the allowance spent.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from time import perf_counter

from overhead import engine_of

from ledgerprobe.probe.steps.observation_limit import ALLOWANCE_NS

WORKLOADS = [(8, 100), (8, 10), (1, 10), (1, 1)]  # requests at a time, and the mean of their answers' tokens
SAMPLING = [{"temperature": 0}] * 6 + [{"top_p": 0.9}, {"temperature": 0, "logprobs": 3}, {"presence_penalty": 1}]
COLUMNS = ("kernels", "weight_bytes", "activation_bytes", "kv_bytes", "flops")


def give_credit(probe, credit_ns):
    probe._writer.flush()
    probe.repeats.forbid()
    probe.budget.credit_ns, probe.budget.most_hooks_ns = credit_ns, probe.budget.hooks_ns + credit_ns


def timers_ns(bench, batch, tokens):
    rows = bench.serve("no probe", batch, tokens, arrivals=300 * batch // tokens)[0]
    bench.hooks._batch.requests.clear()  # it did not see the last ones finish
    return statistics.median(own for _, _, own in rows)


def measure_share(bench, batch, tokens, seconds, is_spent):
    """Inside the allowance, observations are left out: a new engine's would hide the rest."""
    probe, rows, timers = bench.probe, [], timers_ns(bench, batch, tokens)
    give_credit(probe, 0 if is_spent else ALLOWANCE_NS)
    before, until = probe._overhead(), perf_counter() + seconds
    while perf_counter() < until:
        rows += bench.serve("ledgerprobe", batch, tokens, arrivals=100)[0]
    probe._writer.flush()
    after, timers = probe._overhead(), (timers + timers_ns(bench, batch, tokens)) / 2
    rows = [row for row in rows if is_spent or row[0] != "observed"]
    in_steps, wall = sum(own - timers for _, _, own in rows), sum(wall for _, wall, _ in rows)
    writing = after.writing_ns - before.writing_ns
    estimated, steps = after.estimated_steps - before.estimated_steps, len(rows)
    print(
        f"  {'spent' if is_spent else 'inside'}: {(in_steps + writing) / wall:.2%} of a step of "
        f"{wall / steps / 1e6:.2g} ms; {in_steps / steps / 1e3:.3g} µs in it and {writing / steps / 1e3:.2g} writing; "
        f"{estimated / steps:.0%} of steps estimated"
    )


def ledger(probe):
    probe._writer.flush()
    command = [Path(sys.executable).with_name("ledgerprobe"), "report", os.environ["LEDGERPROBE_RUN"], "--format=json"]
    sums = Counter()
    for row in json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["rows"]:
        for part in ("in all", "in the layers") if row["layer"] is not None else ("in all",):
            sums.update({(part, column): row[column] or 0 for column in COLUMNS})
    return sums


def measure_error(bench, arrivals):
    """The same requests, a third of them with sampling options, followed and then estimated."""
    bench.sampling, served = SAMPLING, []
    give_credit(bench.probe, ALLOWANCE_NS)
    bench.serve("ledgerprobe", 8, 10, arrivals=200)
    for credit_ns in (ALLOWANCE_NS, 0):
        before = ledger(bench.probe)
        bench.choose.seed(1)
        give_credit(bench.probe, credit_ns)
        glanced, steps = bench.probe.repeats.glanced, len(bench.serve("ledgerprobe", 8, 10, arrivals)[0])
        served.append(ledger(bench.probe) - before)
    print(f"the error over {steps:,} steps, {(bench.probe.repeats.glanced - glanced) / steps:.0%} of them estimated")
    for part in ("in the layers", "in all"):
        errors = (f"{column} {served[1][part, column] / served[0][part, column] - 1:+.1%}" for column in COLUMNS)
        print(f"  {part}: {', '.join(errors)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    with engine_of("tiny", eager=False, largest_batch=8) as bench:
        for batch, tokens in WORKLOADS:
            print(f"{batch} at a time, of {tokens} tokens")
            measure_share(bench, batch, tokens, seconds / 6, is_spent=False)
            measure_share(bench, batch, tokens, seconds, is_spent=True)
        measure_error(bench, arrivals=int(200 * seconds))


if __name__ == "__main__":
    main()
