"""Real Triton kernels, Inductor's and hand-written, under the probe. Triton's interpreter stands in for a GPU."""

import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import torch
import torch.utils._triton
import triton
import triton.language as tl
from torch._inductor import config, scheduler
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from ledgerprobe import Probe

triton.jit = JITFunction
JITFunction.run = lambda self, *args, **kwargs: InterpretedFunction(self.fn).run(*args, **kwargs)
config.cpu_backend, config.compile_threads, config.force_disable_caches = "triton", 1, True
torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
torch.utils._triton.has_triton = scheduler.has_triton = lambda: True
triton_heuristics.CachingAutotuner.precompile = triton_helpers.set_driver_to_cpu = lambda *_, **__: None


@torch.compile
def gather_add(x, table, rows):
    x.add_(table[rows])
    return (x * x).sum(-1)


@triton.jit
def scale_kernel(source, target, counter, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    pointers = target + offsets
    tl.store(pointers, 2 * tl.load(source + offsets))
    tl.atomic_add(counter, 1)


def trial(call, quantiles):
    call()
    return [1.0] * len(quantiles)


configurations = [triton.Config({"BLOCK": 32}, num_warps=warps) for warps in (1, 2)]
tuned = triton.autotune(configurations, key=[], do_bench=trial, restore_value=["counter"])(scale_kernel)
x, table, rows = torch.ones(4, 8), torch.ones(100, 8), torch.arange(4)
y, counter = torch.zeros(4, 8), torch.zeros(1, dtype=torch.int32)
gather_add(x, table, rows)
model = torch.nn.Module()
model.embed = torch.nn.Embedding.from_pretrained(table)
launch = JITFunction.run
with Probe(model, sys.argv[1]) as probe, probe.step([4]):
    gather_add(x, table, rows)
    scale_kernel[(1,)](x, y, counter=counter, BLOCK=32)
    tuned[(1,)](x, y, counter)
assert (int(counter), float(y.sum()), JITFunction.run) == (2, 2 * 3 * 32, launch)
