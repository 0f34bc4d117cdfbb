"""`--kernel-timing` by the clock, and its limit. tests/probe/on_device has it through CUPTI."""

import pytest
import torch
from torch import nn

from ledgerprobe import Probe
from ledgerprobe.probe.cuda import kernel_timing
from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.plain_model import LAYERS, Decoder, record
from tests.support.stand_in_kernel_times import add_stand_in_kernels

pytestmark = pytest.mark.slow


@pytest.fixture
def every_step_is_due(monkeypatch):
    monkeypatch.setattr(kernel_timing, "_FIRST_INTERVAL_NS", 0)


def test_on_a_cpu_the_observed_launches_are_timed(tmp_path, every_step_is_due):
    run = record(tmp_path / "timed", [], decode_batches=[2] * 30, kernel_timing=True)
    whole, timed = report(run), report(run, "--timed")
    assert timed["phases"][0]["steps"] == whole["ranks"][0]["timed_steps"] == 16
    assert {row["basis"]["device_ns"] for row in timed["rows"]} == {"measured"}
    assert {row["basis"]["device_ns"] for row in whole["rows"]} == {"estimated"}
    assert 0 < timed["totals"]["device_ns"] < timed["phases"][0]["wall_ns"]
    assert all(row["bytes_per_second"] == total([row]) * 10**9 // row["device_ns"] for row in timed["rows"])
    untimed = record(tmp_path / "untimed", [], decode_batches=[2] * 30)
    assert total(whole["rows"]) == total(report(untimed)["rows"])
    assert "--kernel-timing" in ledgerprobe("report", untimed, "--timed", status=2).stderr


@pytest.mark.parametrize(("ranks", "serving_share"), [(1, 1), (8, 1), (1, 0.1)])
def test_windows_stay_within_their_share_of_the_serving_time(ranks, serving_share):
    now_ns, spent_ns = 0, 0
    limit = kernel_timing.WindowLimit(ranks, lambda: now_ns * serving_share)
    while now_ns < 7 * 86_400e9:
        now_ns = limit.due_ns
        if limit.allows(now_ns):
            now_ns, spent_ns = now_ns + 2e9, spent_ns + 2e9
            limit.charge(2e9, now_ns)
    assert 0.007 < ranks * spent_ns / (now_ns * serving_share) < 0.0101


def test_timing_is_charged_to_its_own_limit_and_not_to_that_on_observing(tmp_path, every_step_is_due):
    timed = report(record(tmp_path, [], decode_batches=[2] * 60, kernel_timing=True))["ranks"][0]["overhead"]
    assert timed["kernel_timing_ns"] > 5 * timed["observing_ns"] > 0


def with_profiler(probe):
    probe._instruments.timing._uses_profiler = True
    return probe


def test_a_windows_kernels_join_their_operators(tmp_path, every_step_is_due):
    model = Decoder()
    with with_profiler(Probe(model, tmp_path, kernel_timing=True)) as probe, torch.inference_mode():
        for _ in range(3):
            tokens = torch.arange(2)
            with probe.step([1, 1], [9, 9]):
                model(tokens)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    assert any("holds no kernel" in warning for warning in report(tmp_path)["warnings"])

    add_stand_in_kernels(
        tmp_path, lambda ops: [("gemm", 1, 7), ("reduce", 1, 1)] if "aten::linear" in ops else [("k", 1, 2)]
    )
    (row,) = select(report(tmp_path, "--timed", "--per", "step")["rows"], "mlp_proj", layer=LAYERS - 1)
    assert (row["kernels"], row["device_ns"]) == (4, 16_000)
    assert (row["basis"]["kernels"], row["basis"]["device_ns"]) == ("kernels", "measured")
    (row,) = select(report(tmp_path)["rows"], "mlp_proj", layer=0)
    assert (row["device_ns"], row["basis"]["device_ns"]) == (3 * 16_000, "estimated")
    assert "aten::linear > gemm, reduce" in ledgerprobe("report", tmp_path, "--by", "kernel").stdout


@pytest.mark.parametrize("holder", ["another torch.profiler", "Nsight Systems"])
def test_it_stands_back_for_another_profiler(tmp_path, monkeypatch, every_step_is_due, holder):
    theirs = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1") if holder == "Nsight Systems" else theirs.start()
    with with_profiler(Probe(nn.Identity(), tmp_path, kernel_timing=True)) as probe:
        for _ in range(4):
            with probe.step([1], [9]):
                torch.ones(2).sin()
    if holder != "Nsight Systems":
        theirs.stop()
        assert sum(event.name == "aten::sin" for event in theirs.events()) >= 4
    document = report(tmp_path)
    assert sum(holder in warning for warning in document["warnings"]) == 1
    assert (document["ranks"][0]["timed_steps"], document["totals"]["kernels"]) == (0, 8)
