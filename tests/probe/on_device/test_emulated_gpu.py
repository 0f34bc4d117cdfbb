"""The emulated GPU itself, and what a run on it says of time."""

import ctypes
import resource

import pytest
import torch
from cuda.bindings import driver

from ledgerprobe import Probe
from ledgerprobe.probe.selfcheck import runs
from ledgerprobe.store.reader import read_run
from tests.support.helpers import ledgerprobe, report


def test_sixty_gigabytes_take_no_memory_and_more_than_the_gpu_has_is_refused():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    weights = torch.ones(60 * 2**30, dtype=torch.uint8)
    shard = torch.ones(2**20, dtype=torch.uint8, device="cpu")
    for part in weights[: 2**30].split(len(shard)):
        part.copy_(shard)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # kB
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(weights)
    del weights, part
    torch.cuda.empty_cache()


def test_a_call_that_it_lacks_is_refused_by_name(capfd):
    runtime = ctypes.CDLL(None)
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    assert runtime.cudaGetErrorString(runtime.cudaMallocMipmappedArray()).endswith(b"lacks cudaMallocMipmappedArray")
    assert driver.cuGraphCreate(0)[0] == driver.CUresult.CUDA_ERROR_NOT_SUPPORTED
    assert capfd.readouterr().err.splitlines() == [
        f"ledgerprobe: the emulated GPU lacks {call}" for call in ("cudaMallocMipmappedArray", "cuGraphCreate")
    ]


def test_a_run_says_that_it_is_emulated_and_holds_no_device_time(tmp_path):
    model, x = torch.nn.Linear(4, 4), torch.ones(1, 4)
    with Probe(model, tmp_path, kernel_timing=True) as probe:
        for _ in range(20):
            with probe.step([1], [9]):
                model(x)
    assert {step.device for step in read_run([tmp_path]).ranks[0].history.steps} == {None}
    document = report(tmp_path)
    assert document["run"]["emulated"] is True
    assert (document["launches"][0]["device_time"], document["totals"]["device_ns"]) == (None, None)
    assert "emulated NVIDIA H100" in ledgerprobe("report", tmp_path).stdout


def test_doctors_graphed_trial_is_one_launch(tmp_path):
    with torch.inference_mode():
        runs.Trial("graphed").record(tmp_path)
    totals = report(tmp_path / "default", "--per", "step")["totals"]
    assert (totals["host_launches"], totals["graph_kernels"]) == (1, totals["kernels"])
