"""What timing costs: each way to time a step, one window of `--kernel-timing`, and a long run's sums.

ledgerprobe run --emulate H100 -- python benchmarks/device_time.py [DAYS]

Without the launcher it runs on a real GPU. The emulated one's driver costs nearly nothing.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

import torch
from long_run import COMMAND, HIDDEN, Layer, seconds_of

from ledgerprobe import Probe
from ledgerprobe.probe import settings
from ledgerprobe.probe.cuda.step_timer import StepTimer
from ledgerprobe.sources.timing import summing
from ledgerprobe.store.records.step import Step
from ledgerprobe.store.records.timed_sums import TimedSums, joined
from ledgerprobe.store.sums_file import SumsFile

LAYERS, BATCHES, WINDOW_NS, STEPS = 80, range(2, 34), 37 * 10**9, 500


def least_microseconds(work):
    return min(timeit.repeat(work, number=1, repeat=30)) / STEPS * 1e6


def ways_to_time_a_step():
    device = torch.device("cuda", 0)
    timer = StepTimer(device, time.perf_counter_ns(), lambda: False)
    steps = [Step(at, 1, "decode", 1, 1, 1, (), ()) for at in range(STEPS)]

    def new_events():
        for _ in range(2 * STEPS):
            torch.cuda.Event(enable_timing=True).record(torch.cuda.current_stream(device))

    def the_probes():
        for step in steps:
            timer.begin_step()
            timer.end_step(step.start_ns)

    recording, reading = [], []
    for _ in range(30):
        recording.append(timeit.timeit(the_probes, number=1))
        torch.cuda.synchronize()
        reading.append(timeit.timeit(lambda: timer.finished(steps, False), number=1))
    print(f"two new torch.cuda.Events: {least_microseconds(new_events):.1f} µs a step, before they are read")
    print(f"the probe's: {min(recording) / STEPS * 1e6:.1f} µs to record, {min(reading) / STEPS * 1e6:.1f} µs to read")


def timed_run(run):
    """Each batch size has its graph."""
    model = torch.nn.Sequential(*(Layer() for _ in range(LAYERS))).cuda()
    inputs = {batch: torch.ones(batch, HIDDEN, device="cuda") for batch in BATCHES}
    graphs = {batch: torch.cuda.CUDAGraph() for batch in BATCHES}
    with Probe(model, run, kernel_timing=True) as probe, torch.inference_mode():
        model(inputs[2])
        for batch, graph in graphs.items():
            with torch.cuda.graph(graph):
                model(inputs[batch])
        took = []
        for batch, graph in graphs.items():
            started = time.thread_time()
            with probe.step([1] * batch, [9] * batch):
                graph.replay()
            took.append(time.thread_time() - started)
        print(f"a window of {5 * LAYERS} kernels: {statistics.median(took) * 1e3:.0f} ms in the engine")
    (stream,) = run.glob("rank-*")
    stream.write_text(stream.read_text().replace('"emulated":true', '"emulated":false'))  # so that times are read
    started = time.process_time()
    summing.WindowSumming(run).sum_all()
    print(f"summing it: {(time.process_time() - started) / len(BATCHES) * 1e3:.0f} ms in the launcher")


def lengthen(run, days):
    """The same windows come again and again, at their usual interval."""
    file = SumsFile(next(run.glob("timed-*")), TimedSums)
    windows, _ = file.read_on()
    count = days * 86_400 * 10**9 // WINDOW_NS
    for number in range(len(windows) + 1, count + 1):
        at_ns = windows[-1].latest_ns + number * WINDOW_NS
        again = replace(windows[number % len(windows)], first_ns=at_ns, latest_ns=at_ns, last_number=number)
        file.append([replace(again, sightings=())], joined, summing.MOST_BYTES)
    assert f'"timed_steps": {count}' in subprocess.check_output([COMMAND, "report", run, "--format", "json"], text=True)
    print(f"{days} days: {count:,} windows in {file.path.stat().st_size / 1e6:.1f} MB", end="; ")
    print(
        f"report takes {seconds_of('report', run):.1f} s, and {seconds_of('report', run, '--timed'):.1f} s with --timed"
    )


if __name__ == "__main__":
    os.environ |= {settings.KERNEL_TIMING: settings.EVERY_STEP, settings.DEVICE_TIMES: "unit=1000"}
    ways_to_time_a_step()
    with tempfile.TemporaryDirectory() as scratch:
        timed_run(Path(scratch))
        lengthen(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 7)
