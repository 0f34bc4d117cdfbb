"""`--kernel-timing` through CUPTI, against the durations that the emulated GPU was given."""

import ctypes
import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from ledgerprobe import Probe
from ledgerprobe.probe.cuda import kernel_timing
from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.plain_model import LAYERS, Decoder
from tests.support.scripted_times import LIKE_REAL_CUPTI, UNIT_NS, as_if_real, units, work_in


@pytest.fixture(autouse=True)
def every_step_is_timed(monkeypatch):
    monkeypatch.setenv("LEDGERPROBE_KERNEL_TIMING", "every-step")


def timed_replays(run, work, steps=3, model=None):
    with Probe(model or torch.nn.Linear(1, 1), run, kernel_timing=True) as probe, torch.inference_mode():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        for _ in range(steps):
            with probe.step([1], [9]):
                graph.replay()
    return as_if_real(run)


def times_by_operator(run, *options):
    rows = report(run, "--by", "kernel", *options)["rows"]
    return {row["name"].partition(" ")[0]: row["device_ns"] and units(row["device_ns"]) for row in rows}


@pytest.mark.parametrize("modes", ["", LIKE_REAL_CUPTI])
@pytest.mark.parametrize("in_graph", [False, True])
def test_each_layers_time_and_count_equal_the_devices(tmp_path, script, device_log, modes, in_graph):
    model, tokens = Decoder().bfloat16(), torch.arange(2)
    script(modes)
    with Probe(model, tmp_path, kernel_timing=True) as probe, torch.inference_mode():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(tokens)
        device_log()
        for _ in range(3):
            with probe.step([1, 1], [9, 9]):
                graph.replay() if in_graph else model(tokens)
    work, rows = work_in(device_log()), report(as_if_real(tmp_path))["rows"]
    assert {(row["basis"]["kernels"], row["basis"]["device_ns"]) for row in rows} == {("kernels", "measured")}
    assert (total(rows, "kernels"), total(rows, "copies")) == tuple(
        Counter(w.is_kernel for w in work)[k] for k in (1, 0)
    )
    # A step is the embedding, the layers and the head.
    of_head = 3 if modes else 1
    a_step = len(work) // 3
    a_layer = (a_step - 1 - of_head) // LAYERS
    for layer in range(LAYERS):
        own = [each for at, each in enumerate(work) if (at % a_step - 1) // a_layer == layer]
        assert units(total(select(rows, layer=layer), "device_ns", "copy_ns")) == sum(each.units for each in own)
    assert (total(rows, "waiting_ns") > 0) == bool(modes)
    (row,) = select(rows, "mlp_proj", layer=0)
    assert row["bytes_per_second"] == total([row]) * 10**9 // (row["device_ns"] + row["copy_ns"])


def test_branches_that_overtake_each_other_keep_their_own_times(tmp_path, script, device_log):
    x, y, side = torch.ones(4), torch.ones(4), torch.cuda.Stream()

    def work():
        side.wait_stream(torch.cuda.current_stream())
        x.sin_(), x.cos_(), x.add_(1)
        with torch.cuda.stream(side):
            y.sub_(1)  # the same kernel and grid as the one before, which starts later
        torch.cuda.current_stream().wait_stream(side)

    script()
    device_log()
    times = times_by_operator(timed_replays(tmp_path, work, steps=1))
    logged = work_in([fields for fields in device_log() if fields[0] == "graph"])
    assert logged[3].end_ns - logged[3].units * UNIT_NS < logged[2].end_ns - logged[2].units * UNIT_NS
    assert list(map(times.get, ("aten::sin_", "aten::cos_", "aten::add_", "aten::sub_"))) == [w.units for w in logged]


@pytest.mark.parametrize("elements", [4, 32, 100])
def test_a_graphs_copy_is_a_copy_though_cupti_calls_it_one_kernel_or_two(tmp_path, script, device_log, elements):
    x, y = torch.ones(elements), torch.ones(elements)
    script("copy-kernels")
    document = report(timed_replays(tmp_path, lambda: (x.copy_(y), x.sin_())))
    copies = [each for each in work_in(fields for fields in device_log() if fields[0] == "graph") if not each.is_kernel]
    assert (document["totals"]["kernels"], document["totals"]["copies"]) == (3, 3)
    assert units(document["totals"]["copy_ns"]) == sum(each.units for each in copies)
    assert not any("timed" in warning for warning in document["warnings"])


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_lost_record_is_told_and_gives_no_launch_anothers_time(tmp_path, script, device_log, in_graph):
    x = torch.ones(4)

    def work():
        return x.add_(1), x.sub_(1), x.sin_(), x.cos_(), x.exp_(), x.tanh_(), x.neg_()  # one turn of the durations

    script("drop=11")
    with Probe(torch.nn.Linear(1, 1), tmp_path, kernel_timing=True) as probe:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        device_log()
        for _ in range(22):
            with probe.step([1], [9]):
                graph.replay() if in_graph else work()
    logged, document = work_in(device_log())[:7], report(as_if_real(tmp_path))
    names = [f"aten::{name}_" for name in ("add", "sub", "sin", "cos", "exp", "tanh", "neg")]
    assert times_by_operator(tmp_path) == {name: 22 * each.units for name, each in zip(names, logged, strict=True)}
    assert (document["totals"]["kernels"], document["totals"]["basis"]["device_ns"]) == (154, "estimated")
    assert any("timed launches were not found in their traces" in warning for warning in document["warnings"])


def test_a_kernel_that_no_launch_claims_is_counted_and_named(tmp_path, script, device_log):
    driver, function, x = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), torch.ones(4)
    driver.cuModuleGetFunction(ctypes.byref(function), None, b"prefetch_pages")
    script()
    with Probe(torch.nn.Linear(1, 1), tmp_path, kernel_timing=True) as probe:
        for _ in range(3):
            with probe.step([1], [9]):
                x.sin_()
                driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    document = report(as_if_real(tmp_path), "--by", "kernel")
    (row,) = select(document["rows"], name="unclaimed > prefetch_pages")
    assert (row["kernels"], row["terms"], row["activation_bytes"]) == (3, ["other"], None)
    assert units(row["device_ns"]) == sum(each.units for each in work_in(device_log()) if each.name == "prefetch_pages")
    assert document["totals"]["kernels"] == 6
    assert any("3 kernels that no launch claims, such as prefetch_pages" in each for each in document["warnings"])


def test_what_one_timed_step_saw_counts_in_the_steps_that_were_not_timed(tmp_path, script, device_log, monkeypatch):
    monkeypatch.delenv("LEDGERPROBE_KERNEL_TIMING")
    monkeypatch.setattr(kernel_timing, "_FIRST_INTERVAL_NS", 10**12)
    model, logits = torch.nn.Linear(8, 8, bias=False), torch.empty(4, 50_000)
    x = torch.ones(4, 8)
    script("split-k", unit_ns=0)
    device_log()
    with Probe(model, tmp_path, kernel_timing=True) as probe, torch.inference_mode():
        for _ in range(40):
            with probe.step([1] * 4, [9] * 4):
                model(x)
                probe.segment("sampler")
                logits.topk(5)
    logged, document = Counter(fields[1] for fields in device_log()), report(tmp_path)
    totals = document["totals"]
    assert document["ranks"][0]["timed_steps"] == 1
    assert (totals["kernels"], totals["copies"]) == (logged["kernel"], logged["copy"]) > (40 * 10, 40)
    assert (totals["basis"]["kernels"], totals["partial"]) == ("kernels", [])
    names = [row["name"] for row in report(tmp_path, "--by", "kernel")["rows"]]
    assert "aten::linear > emulated_cublas_gemm, emulated_cublas_splitKreduce_kernel" in names


def test_it_adds_no_line_to_the_engines_output_and_stores_no_made_up_time(tmp_path):
    program = tmp_path / "engine.py"
    program.write_text(
        "import os, torch, ledgerprobe\n"
        "model, x = torch.nn.Linear(4, 4, device='cuda'), torch.ones(1, 4, device='cuda')\n"
        "with ledgerprobe.Probe.from_environment(model) as probe:\n"
        "    for _ in range(20):\n"
        "        with probe.step([1], [9]):\n"
        "            model(x)\n"
        "assert 'KINETO_LOG_LEVEL' not in os.environ\n"
    )
    inherited = ("LEDGERPROBE_EMULATED_DEVICE", "LEDGERPROBE_KERNEL_TIMING")
    environment = {name: os.environ[name] for name in inherited}
    done = ledgerprobe("run", "-o", tmp_path / "run", "--", sys.executable, program, env=environment)
    assert (done.stdout, [line.partition(" on ")[0] for line in done.stderr.splitlines()]) == (
        "",
        ["ledgerprobe: recorded 20 steps"],
    )
    assert not [*tmp_path.glob("run/trace-*"), *tmp_path.glob("run/window-*")]  # The launcher has summed them.
    (sums,) = tmp_path.glob("run/timed-*")
    assert [run[2:] for line in sums.read_text().splitlines() for run in json.loads(line)["runs"]] == [[[]] * 4] * 20
    document = report(tmp_path / "run")
    assert (document["ranks"][0]["timed_steps"], document["totals"]["device_ns"]) == (20, None)


@pytest.mark.parametrize("thread_ends", [True, False])
def test_a_probe_that_is_closed_on_another_thread_than_its_steps_stops_nothing(tmp_path, thread_ends):
    """A window that is left open stays on its thread for good, so this has a process of its own."""
    script = f"""
import threading, torch, ledgerprobe
model = torch.nn.Linear(8, 8, device="cuda")
def serve():
    for _ in range(3):
        with probe.step([1], [9]), torch.inference_mode():
            model(torch.empty(1, 8, device="cuda"))
    if not {thread_ends}:
        served.set()
        threading.Event().wait()
served = threading.Event()
with ledgerprobe.Probe(model, {str(tmp_path)!r}, kernel_timing=True) as probe:
    (thread := threading.Thread(target=serve, daemon=True)).start()
    thread.join() if {thread_ends} else served.wait()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    document = report(tmp_path, "--timed")
    assert document["phases"][0]["steps"] == (3 if thread_ends else 2)
    assert any("another thread" in warning for warning in document["warnings"]) != thread_ends
