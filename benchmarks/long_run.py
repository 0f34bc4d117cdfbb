"""A day of serving through the real probe and writer, on a made-up clock: memory, size, and the time of `report`.

python benchmarks/long_run.py [STEPS]

The model runs only when the probe observes it. Batches of 1 to 64 change every few steps, each time after a prompt.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from ledgerprobe import Probe
from ledgerprobe.probe import api, step_calls

DAY_NS, LAYERS, HIDDEN, STEPS_A_FLUSH = 86_400 * 10**9, 32, 8, 87
COMMAND = Path(sys.executable).with_name("ledgerprobe")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up_proj, self.down_proj = nn.RMSNorm(HIDDEN), *(nn.Linear(HIDDEN, HIDDEN) for _ in range(2))

    def forward(self, x):
        return x + self.down_proj(nn.functional.silu(self.up_proj(self.norm(x))))


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def serve(run, steps):
    """Returns the tokens served, and the resident memory at each tenth."""
    clock, choose, tokens, memory = [0], random.Random(0), 0, []
    api.perf_counter_ns = step_calls.perf_counter_ns = lambda: clock[0]
    model, cached = nn.Sequential(*(Layer() for _ in range(LAYERS))), [1]
    with Probe(model, run) as probe, torch.inference_mode():
        for step in range(steps):
            added = []
            if choose.random() < 0.1:
                cached = [choose.randrange(1, 4000) for _ in range(choose.randrange(1, 65))]
                added = [choose.randrange(2, 512)] + [1] * (len(cached) - 1)
            rows = sum(added) or len(cached)
            probe.begin_step(phase := "mixed" if added else "decode", added, cached)
            for segment in ("input_prep", "forward", "head", "sampler"):
                probe.segment(segment, phase)
                if probe._runs.recording:
                    (model if segment == "forward" else torch.sin)(torch.ones(rows, HIDDEN))
            clock[0] += DAY_NS // steps
            probe.end_step()
            tokens += rows
            if step % STEPS_A_FLUSH == 0:
                probe._writer.flush()
            if (step + 1) % (steps // 10) == 0:
                memory.append(round(resident_mb()))
    return tokens, memory


def seconds_of(*arguments):
    def once():
        start = time.perf_counter()
        subprocess.run([COMMAND, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(5))


if __name__ == "__main__":
    torch.set_num_threads(1)
    steps = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
    with tempfile.TemporaryDirectory() as run:
        tokens, memory = serve(run, steps)
        phases = json.loads(subprocess.check_output([COMMAND, "report", run, "--format", "json"]))["phases"]
        assert [sum(phase[name] for phase in phases) for name in ("steps", "tokens")] == [steps, tokens]
        size = sum(path.stat().st_size for path in Path(run).iterdir())
        print(f"{steps:,} steps, with exact totals, in {size / 1e6:.1f} MB; resident MB at each tenth: {memory}")
        for options in ([], ["--by", "step"], ["--since", "2h", "--until", "-1h"]):
            print(" ".join(["report", *options]), f"takes {seconds_of('report', run, *options):.2f} s")
        print(f"--help takes {seconds_of('--help'):.2f} s")
