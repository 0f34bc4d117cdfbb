"""What the probe adds to a large model's capture, and to a replay.

    ledgerprobe run --emulate H100 -- python benchmarks/graph_startup.py

Every size is captured without the probe and with it in turn, as the machine's speed drifts. All times are CPU time.
"""

import gc
import statistics
import tempfile
import time
import timeit
from contextlib import nullcontext
from pathlib import Path

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ledgerprobe import Probe
from ledgerprobe.probe.cuda.graph_nodes import NodeLister
from ledgerprobe.store.reader import read_run

LAYERS, SIZES, HIDDEN = 80, range(1, 55), 16
POOL = torch.cuda.graph_pool_handle()


class UnhookedGraph(torch.cuda.CUDAGraph):
    capture_begin, capture_end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end
    replay = torch.cuda.CUDAGraph.replay


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv_proj, self.o_proj, self.up_proj, self.down_proj = (nn.Linear(HIDDEN, HIDDEN) for _ in range(4))

    def forward(self, x):
        q = self.qkv_proj(self.norm1(x)).view(1, 1, -1, HIDDEN).sin()
        x = x + self.o_proj(F.scaled_dot_product_attention(q, q, q)[0, 0])
        return x + self.down_proj(F.silu(self.up_proj(self.norm2(x))) * x)


class Floor(TorchDispatchMode):
    """What no such probe is spared: it sees each operator, reads its operands and asks the driver. It keeps nothing."""

    def __init__(self):
        super().__init__()
        self.lister = NodeLister(0)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.is_view:
            return function(*args, **kwargs or {})
        begun, result = self.lister.begin(), function(*args, **kwargs or {})
        self.lister.end(begun)
        self.last = [(t.shape, t.dtype, t.data_ptr()) for t in (*args, result) if isinstance(t, torch.Tensor)]
        return result


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def capture_size(model, size, graph_class, floor=None):
    """A graph for each layer and one for the whole, as vLLM captures; and the seconds taken."""
    x, graphs, start = torch.ones(size, HIDDEN, device="cuda"), [], time.process_time()
    with torch.cuda.stream(torch.cuda.Stream()):
        for piece in (*model, model):
            graphs.append(graph := graph_class())
            graph.capture_begin(POOL)
            with floor or nullcontext():
                piece(x)
            if floor:
                floor.lister.topology()
            graph.capture_end()
    return graphs, time.process_time() - start


def replay_us(replay, graphs):
    times = timeit.repeat(lambda: [replay(graph) for graph in graphs], number=1, repeat=30, timer=time.process_time)
    return statistics.median(times) / len(graphs) * 1e6


def first_replay_ms(probe, graph):
    start = time.process_time()
    with probe.step([1], variant=id(graph)):
        graph.replay()
    return 1e3 * (time.process_time() - start)


@torch.inference_mode()
def main(run):
    torch.set_num_threads(1)
    model = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.RMSNorm(HIDDEN)).cuda()
    floor, floor_s = Floor(), 0.0
    _keeps_the_pool = capture_size(model, SIZES[-1], UnhookedGraph)

    memory, start = resident_mb(), time.process_time()
    gc.disable()  # as vLLM does while it captures
    with Probe(model, run) as probe:
        graphs, bare_s, probed_s = [], 0.0, time.process_time() - start
        probe.starting_up = True
        with probe.watch_captures():
            for size in SIZES:
                bare_s += capture_size(model, size, UnhookedGraph)[1]
                floor_s += capture_size(model, size, UnhookedGraph, floor)[1]
                captured, seconds = capture_size(model, size, torch.cuda.CUDAGraph)
                graphs, probed_s = graphs + captured, probed_s + seconds
        probe.starting_up = False
        gc.enable()
        megabytes = resident_mb() - memory
        each_us = replay_us(torch.cuda.CUDAGraph.replay, graphs) - replay_us(UnhookedGraph.replay, graphs)
        first_ms = statistics.median(first_replay_ms(probe, graph) for graph in graphs[LAYERS + 1 :: LAYERS + 2])
        assert probe.active
    kernels = sum(graph.kernels for graph in read_run([Path(run)]).ranks[0].graphs)
    print(f"{len(graphs):,} graphs and {kernels:,} kernels take {bare_s:.2f} s without the probe")
    print(
        f"it adds {probed_s - bare_s:.2f} s and {megabytes:.0f} MB to their capture, and {each_us:.2f} µs to a replay"
    )
    print(f"{floor_s - bare_s:.2f} s of that is added by a dispatch mode that only reads operands and asks the driver")
    print(f"the first replay of the whole model at a size takes it {first_ms:.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
