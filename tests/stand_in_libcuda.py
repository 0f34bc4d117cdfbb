"""Stand-in graphs whose nodes the real cuda-bindings lists. A process keeps its driver, so give this one of its own."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from stand_in_cuda import TYPES, StandInGraph, no_driver

_as_bytes = cache(str.encode)  # which keeps each name alive for the driver


@cache
def _library():
    headers = next(Path(torch.__file__).parents[1].glob("nvidia/*/include/cuda.h")).parent
    with tempfile.TemporaryDirectory() as scratch:
        options = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
        subprocess.run(["cc", *options, Path(__file__).with_suffix(".c"), "-o", f"{scratch}/libcuda.so.1"], check=True)
        return ctypes.CDLL(f"{scratch}/libcuda.so.1")


class StandInDriverGraph(StandInGraph):
    def capture_begin(self, pool=None):
        super().capture_begin(pool)
        _library().stand_in_capture(True)

    def capture_end(self):
        super().capture_end()
        _library().stand_in_capture(False)

    def add_node(self, name, kind=TYPES.CU_GRAPH_NODE_TYPE_KERNEL, grid=1):
        _library().stand_in_add_node(int(kind), _as_bytes(name), grid)


def install(has_driver=True):
    """Without a driver the probe cannot list nodes, and counts operators."""
    _library()
    torch.cuda.CUDAGraph = type("CUDAGraph", (StandInDriverGraph,), {})
    torch._C._cuda_getCurrentRawStream = abs if has_driver else no_driver  # device 0 has stream 0
