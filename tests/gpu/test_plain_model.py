"""What needs only torch and a GPU. Those that need no real time also run on the emulated one, under gpu-check."""

import json

import pytest
import torch

from ledgerprobe import Probe
from tests.gpu.commands import ledgerprobe, needs_a_real_gpu, report, rows_of
from tests.support.plain_model import LAYERS, Decoder

pytestmark = pytest.mark.gpu


def replay_under_probe(run, steps=200, **options):
    model, tokens = Decoder().cuda(), torch.arange(4, device="cuda")
    with torch.inference_mode():
        model(tokens)
        with Probe(model, run, **options) as probe:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                model(tokens)
            for _ in range(steps):
                with probe.step([1] * 4, [9] * 4):
                    graph.replay()
                torch.cuda.synchronize()
    return graph, model, tokens


def test_a_graphs_kernels_equal_the_profilers(tmp_path):
    graph, *_tensors = replay_under_probe(tmp_path / "run")
    with torch.profiler.profile() as profile:
        graph.replay()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    totals = report(tmp_path / "run", "--per", "step")["totals"]
    assert totals["graph_kernels"] == report(tmp_path / "trace.json")["totals"]["graph_kernels"] > 0
    assert totals["host_launches"] == 1 + totals["kernels"] - totals["graph_kernels"]


def test_a_capture_allocates_the_same_under_the_probe(tmp_path):
    def allocations():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.inference_mode(), torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(tokens)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    model, tokens = Decoder().cuda(), torch.arange(4, device="cuda")
    model(tokens)
    *_, bare = allocations(), allocations()
    with Probe(model, tmp_path):
        assert allocations() == bare


@needs_a_real_gpu
def test_steps_are_timed_by_events(tmp_path):
    replay_under_probe(tmp_path, steps=2000)
    times = report(tmp_path)["launches"][0]["device_time"]
    assert min(times["steps"], times["device_ns"], times["idle_ns"]) > 0


@needs_a_real_gpu
def test_kernel_timing_gives_every_layer_time_and_bandwidth(tmp_path):
    replay_under_probe(tmp_path, kernel_timing=True)
    rows = rows_of(report(tmp_path, "--timed"), "mlp_proj")
    assert [min(row["device_ns"], row["bytes_per_second"]) > 0 for row in rows] == [True] * LAYERS


def test_the_uuid_is_one_that_nvml_knows(tmp_path):
    pynvml = pytest.importorskip("pynvml")
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        pytest.skip(f"needs NVML: {error}")
    if "MIG" in torch.cuda.get_device_name():
        pytest.skip("a partition's counters are not read")
    Probe(Decoder().cuda(), tmp_path).close()
    first_line = next(tmp_path.glob("rank-*")).read_text().partition("\n")[0]
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    assert json.loads(first_line)["worker"]["device_uuid"] in map(pynvml.nvmlDeviceGetUUID, handles)


@pytest.mark.slow
def test_doctor_passes(tmp_path):
    ledgerprobe("doctor", "-o", tmp_path / "doctor.json")
    checks = json.loads((tmp_path / "doctor.json").read_text())["checks"]
    assert [check["outcome"] for check in checks if check["name"].endswith(": launches")] == ["ok"] * 3
