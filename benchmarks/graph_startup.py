"""What the probe adds to a large model's capture, and to a replay, over the tests' stand-in graphs and driver.

python benchmarks/graph_startup.py
"""

import gc
import multiprocessing
import statistics
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack
from pathlib import Path

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ledgerprobe import Probe
from stand_in_cuda import StandInGraph, StandInStream, capture, stand_in_graphs

LAYERS, SIZES, HIDDEN = 80, range(1, 55), 16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv_proj, self.o_proj, self.up_proj, self.down_proj = (nn.Linear(HIDDEN, HIDDEN) for _ in range(4))

    def forward(self, x):
        q = self.qkv_proj(self.norm1(x)).view(1, -1, HIDDEN).sin()
        x = x + self.o_proj(F.scaled_dot_product_attention(q, q, q)[0])
        return x + self.down_proj(F.silu(self.up_proj(self.norm2(x))) * x)


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def start_up(probed):
    """At each size a graph for each layer and one for the whole, as vLLM captures."""
    torch.set_num_threads(1)
    model, graphs, launches = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.RMSNorm(HIDDEN)), [], 0
    with stand_in_graphs(), torch.inference_mode(), ExitStack() as stack:
        memory, start = resident_mb(), time.process_time()
        gc.disable()  # as vLLM does while it captures
        if probed:
            probe = stack.enter_context(Probe(model, stack.enter_context(tempfile.TemporaryDirectory())))
            probe.starting_up = True
            stack.enter_context(probe.watch_captures())
        with StandInStream():
            for size in SIZES:
                x = torch.ones(size, HIDDEN)
                for piece in (*model, model):
                    with capture(graph := torch.cuda.CUDAGraph()):
                        piece(x)
                    launches += len(graph.calls)
                    graph.calls = graph.nodes = graph.edges = ()
                    graphs.append(graph)
        result = (time.process_time() - start, resident_mb() - memory, len(graphs), launches)
    with stand_in_graphs(), ExitStack() as stack:
        StandInGraph.replay = lambda _: None
        if probed:
            stack.enter_context(Probe(model, stack.enter_context(tempfile.TemporaryDirectory())))
        replay = torch.cuda.CUDAGraph.replay
        step = timeit.repeat(lambda: [replay(graph) for graph in graphs], number=1, repeat=30, timer=time.process_time)
    return (*result, statistics.median(step) / len(graphs) * 1e6)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = pool.map(start_up, [False, True] * 3, chunksize=1)
    added = [
        [probed - bare for bare, probed in zip(*pair, strict=True)]
        for pair in zip(results[::2], results[1::2], strict=True)
    ]
    seconds, megabytes, _, _, replay_us = map(statistics.median, zip(*added, strict=True))
    print(f"{results[0][2]:,} graphs and {results[0][3]:,} launches; medians of 3 pairs, in CPU time")
    print(f"the probe adds {seconds:.2f} s and {megabytes:.0f} MB to their capture, and {replay_us:.2f} µs to a replay")
