"""Launches empty kernels through the driver. As with those of a C++ binding, only the device sees them."""

import os
from functools import cache

import torch
from cuda.bindings import driver


@cache
def _function(name):
    source = f".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry {name}() {{ ret; }}\0"
    _, module = driver.cuModuleLoadData(source.encode())
    return driver.cuModuleGetFunction(module, name.encode())[1]


@cache
def _scratch():
    return torch.empty(1, device="cuda")


def launch(*names):
    for name in names:
        stream = torch.cuda.current_stream().cuda_stream
        if name == "memset":
            (status,) = driver.cuMemsetD8Async(_scratch().data_ptr(), 0, 1, stream)
        else:  # A mangled name tells the tests that this is a C++ kernel.
            (status,) = driver.cuLaunchKernel(_function(f"_Z{len(name)}{name}v"), 1, 1, 1, 32, 1, 1, 0, stream, 0, 0)
        assert status == 0, status


def mark(*fields):
    """Adds a line to the emulated GPU's log, so that the tests can tell its steps apart."""
    with open(f"{os.environ['LEDGERPROBE_DEVICE_LOG']}.{os.getpid()}", "a") as log:
        print(*fields, sep="\t", file=log)
