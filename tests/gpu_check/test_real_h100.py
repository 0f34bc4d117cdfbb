"""The readers, on what a real H100 80GB HBM3 recorded with torch 2.11.0, CUDA 13.0 and driver 580.

The archive is part of `make gpu-check`'s, with two recordings of the stand-in for TensorRT-LLM added.
"""

import json
import tarfile
from pathlib import Path

import pytest

from gpu_check import BATCHES
from gpu_check.against_the_emulator import check_kernels
from gpu_check.term_bytes import against_ncu, launches_in_order
from gpu_check.timing import check_join
from ledgerprobe.doctor.accuracy import MODES
from ledgerprobe.sources.formats import Inputs
from tests.support.helpers import report, select, total


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("h100")
    with tarfile.open(Path(__file__).with_name("stored") / "h100.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "h100/recordings"


@pytest.mark.parametrize(("mode", "kernels"), list(zip(MODES, (144, 54, 144), strict=True)))
def test_each_kernel_of_a_window_has_its_launch_and_the_profilers_time(recordings, mode, kernels):
    check = check_join(mode, recordings / "doctor" / mode)
    assert check.detail.startswith(f"each of {kernels} kernels has its launch")
    assert check.figures["timed_ns"] == pytest.approx(check.figures["profiled_ns"], rel=0.02)


@pytest.mark.parametrize("mode", MODES)
def test_the_emulator_launches_the_same_kernels_but_for_cublass(recordings, mode):
    real, emulated = (recordings / side / mode / "profile.json" for side in ("doctor", "emulated"))
    assert check_kernels(mode, real, emulated).outcome == "ok"


def test_the_bytes_of_weights_and_of_the_cache_are_those_that_nsight_compute_measured(recordings):
    inputs = Inputs(lambda _: None)
    inputs.read([recordings / "terms/dram__bytes/counters.csv"])
    steps = {batch: launches_in_order(recordings / f"terms/ledgers/batch-{batch}") for batch in BATCHES}
    checks = list(against_ncu(steps, inputs.counters[0].measurements))
    judged = [check for check in checks if check.outcome != "measured"]
    assert [check.outcome for check in judged] == ["ok"] * 4 * len(BATCHES)
    for check in select([check._asdict() for check in judged], name="batch 32"):
        assert check["figures"]["operand_bytes"] == pytest.approx(check["figures"]["dram_bytes"], rel=0.035)


def test_a_window_is_joined_where_kineto_gives_its_calls_an_ended_threads_id(recordings):
    document = report(recordings / "new-thread", "--timed", "--phase", "decode", "--per", "step")
    assert not select(document["rows"], "other")
    events = json.loads(next(recordings.glob("new-thread/trace-*-3.json")).read_text())["traceEvents"]
    assert document["totals"]["kernels"] == sum(event.get("cat") == "kernel" for event in events)
    assert all(row["device_ns"] > 0 for row in select(document["rows"], layer=2))


def test_an_export_of_nsight_systems_with_two_graphs_gives_each_its_layers(recordings):
    document = report(recordings / "two-graphs.sqlite")
    assert [(phase["phase"], phase["steps"], phase["requests"]) for phase in document["phases"]] == [("decode", 8, 15)]
    assert [total(select(document["rows"], layer=layer), "graph_kernels") for layer in range(4)] == [8 * 9] * 4
