"""The probe's cost inside a running vLLM, beside no probe, its audit mode and torch.profiler.

    python benchmarks/overhead.py tiny|windowed|MODEL [--batches 1,256] [--rounds 12] [--steps 40] [--eager]

One engine serves the same requests in each mode, in shuffled turns. Timers go above and below the probe's hooks;
what they read with no probe between them is subtracted.
"""

import argparse
import gc
import json
import os
import random
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from time import perf_counter_ns

MODES = ("no probe", "ledgerprobe", "every-step", "torch.profiler")
METHODS = ("execute_model", "sample_tokens")
TINY = {
    "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": 128, "intermediate_size": 320,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 2048,
    "max_position_embeddings": 512,
}  # fmt: skip
WINDOWED = {**TINY, "architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2", "sliding_window": 16}


class Timers:
    """`own_ns` is the time between the two, plus that of the hooks that lie deeper in the engine."""

    def __init__(self, worker_class):
        self.own_ns, self.budget = 0, None
        for name in METHODS:
            setattr(worker_class, name, self._below(getattr(worker_class, name)))

    def _below(self, method):
        @wraps(method)
        def timed(*args, **kwargs):
            start = perf_counter_ns()
            budget = self.budget
            hooks_ns = budget.hooks_ns if budget else 0
            result = method(*args, **kwargs)
            self.own_ns += (budget.hooks_ns if budget else 0) - hooks_ns + start - perf_counter_ns()
            return result

        return timed

    def above(self, method):
        def timed(*args, **kwargs):
            start = perf_counter_ns()
            result = method(*args, **kwargs)
            self.own_ns += perf_counter_ns() - start
            return result

        return timed


class Bench:
    def __init__(self, model, eager, largest_batch):
        from vllm import LLM
        from vllm.v1.worker.cpu_worker import CPUWorker
        from vllm.v1.worker.gpu_worker import Worker

        self.timers = Timers(Worker)
        llm = LLM(
            model, load_format="dummy", dtype="float32", skip_tokenizer_init=True, enforce_eager=eager,
            max_model_len=256, max_num_seqs=largest_batch, enable_prefix_caching=False, block_size=32,
        )  # fmt: skip
        assert not set(METHODS) & vars(CPUWorker).keys(), "the lower timers would be bypassed"
        self.engine = llm.llm_engine
        self.worker = self.engine.engine_core.engine_core.model_executor.driver_worker.worker
        self.hooked = {name: getattr(self.worker, name) for name in METHODS}
        cells = (cell.cell_contents for cell in self.worker.execute_model.__closure__)
        self.hooks = next(value for value in cells if type(value).__name__ == "StepCalls").steps
        self.probe = self.hooks._probe
        self.timers.budget = self.probe.budget
        self.requests, self.mode, self.choose = 0, None, random.Random(0)
        self.sampling = [{"temperature": 0}]

    def add_request(self, prompt_tokens, steps):
        from vllm import SamplingParams

        self.requests += 1
        options = SamplingParams(
            **self.choose.choice(self.sampling), max_tokens=steps, ignore_eos=True, detokenize=False
        )
        self.engine.add_request(str(self.requests), {"prompt_token_ids": list(range(5, 5 + prompt_tokens))}, options)

    def serve(self, mode, batch, steps, arrivals=0):
        """Each step's kind, whole time and time in the probe; and the time of starting and stopping the mode.

        So many `arrivals`, of any length up to twice `steps`, take the places of requests that finish.
        """
        import torch

        probed = mode in ("ledgerprobe", "every-step")
        for name, hooked in self.hooked.items():
            setattr(self.worker, name, self.timers.above(hooked if probed else hooked.__wrapped__))
        self.hooks.inner.lift()
        self.probe._passes.audits = mode == "every-step"
        for _ in range(batch):
            self.add_request(4, steps)
        # One mode's garbage and records must not be charged to the next.
        if mode != self.mode:
            self.probe._writer.flush()
            gc.collect()
        rows, self.mode, started = [], mode, perf_counter_ns()
        with ExitStack() as stack:
            if mode == "torch.profiler":
                stack.enter_context(torch.profiler.profile(record_shapes=True))
            while arrivals or self.engine.has_unfinished_requests():
                while arrivals and self.engine.get_num_unfinished_requests() < batch:
                    arrivals -= 1
                    self.add_request(self.choose.randrange(2, 48), self.choose.randrange(1, 2 * steps))
                repeats = self.probe.repeats.count
                self.timers.own_ns, observing_ns, start = 0, self.probe.budget.observing_ns, perf_counter_ns()
                self.engine.step()
                wall_ns = perf_counter_ns() - start
                observed_ns = self.probe.budget.observing_ns - observing_ns
                kind = "observed" if observed_ns else "decode" if rows else "prefill"
                if kind == "decode" and probed and self.probe.repeats.count == repeats:
                    kind = "decode after a change of batch"
                rows.append((kind, wall_ns, max(self.timers.own_ns, observed_ns)))
        return rows, perf_counter_ns() - started - sum(row[1] for row in rows)


def interval(values, statistic=statistics.median):
    """A 95% bootstrap interval."""
    choose = random.Random(0)
    again = sorted(statistic(choose.choices(values, k=len(values))) for _ in range(400))
    return f"{statistic(values):.3g} [{again[10]:.3g}, {again[-11]:.3g}]"


def percentile_99(values):
    return statistics.quantiles(values, n=100)[-1]


def measure(bench, batch, rounds, steps):
    first = [row for _ in range(3) for row in bench.serve("ledgerprobe", batch, min(steps, 8))[0]]
    rows, means, writer = defaultdict(list), defaultdict(list), bench.probe._writer
    modes = MODES if batch < 64 else MODES[:2]  # a profile of the CPU's attention, request by request, fills memory
    for _ in range(rounds):
        for mode in random.sample(modes, len(modes)):
            served, around_ns = bench.serve(mode, batch, steps)
            rows[mode] += served
            means[mode].append((sum(row[1] for row in served) + around_ns) / len(served) / 1e3)

    timers_ns = statistics.median(own for _, _, own in rows["no probe"])
    print(f"\nbatch {batch}: {rounds} rounds of {steps} steps; the timers themselves read {timers_ns / 1e3:.1f} µs")
    for kind in ("decode", "decode after a change of batch", "prefill"):
        own = [(ns - timers_ns) / 1e3 for its, _, ns in rows["ledgerprobe"] if its == kind]
        print(f"  {kind}: median {interval(own)} µs in the probe, 99th percentile {percentile_99(own):.3g}")
    print(f"  a first observation: at most {statistics.median(n for k, _, n in first if k == 'observed') / 1e6:.3g} ms")
    for mode in modes:
        ratios = [own / bare for own, bare in zip(means[mode], means["no probe"], strict=True)]
        walls = [wall / 1e6 for _, wall, _ in rows[mode]]
        print(
            f"  {mode}: {interval(ratios)} times; "
            f"step {statistics.median(walls):.3g} ms, 99th percentile {percentile_99(walls):.3g}"
        )

    # A steady stretch, with the writer's thread and the re-checks at their own pace.
    steady, writing_ns, started = [], writer.spent_ns, perf_counter_ns()
    while batch == 1 and perf_counter_ns() - started < 90e9:
        steady += bench.serve("ledgerprobe", batch, 200)[0]
    if steady:
        own_us = (sum(own - timers_ns for _, _, own in steady) + writer.spent_ns - writing_ns) / len(steady) / 1e3
        step_us = sum(wall for _, wall, _ in steady) / len(steady) / 1e3
        added_us = statistics.median(means["torch.profiler"]) - statistics.median(means["no probe"])
        print(
            f"  steady state, {len(steady):,} steps and {sum(row[0] == 'observed' for row in steady)} re-checks: "
            f"{own_us:.3g} µs a step, {(writer.spent_ns - writing_ns) / len(steady) / 1e3:.2g} of them writing; "
            f"{own_us / step_us:.2%} of a step; torch.profiler adds {added_us / own_us:.0f} times that"
        )


@contextmanager
def engine_of(model, eager, largest_batch):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(
            LEDGERPROBE_RUN=f"{scratch}/run", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR"
        )
        if config := {"tiny": TINY, "windowed": WINDOWED}.get(model):
            Path(scratch, "config.json").write_text(json.dumps(config))
        bench = Bench(scratch if config else model, eager, largest_batch)
        with bench.probe:
            yield bench


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--batches", default="1,256")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--eager", action="store_true")
    given = parser.parse_args()
    batches = [int(batch) for batch in given.batches.split(",")]
    with engine_of(given.model, given.eager, max(batches)) as bench:
        for batch in batches:
            measure(bench, batch, given.rounds, given.steps if batch < 64 else min(given.steps, 12))


if __name__ == "__main__":
    main()
