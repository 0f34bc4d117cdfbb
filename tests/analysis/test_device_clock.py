"""No reader takes the host's time for the device's. The runs are a CPU's, rewritten as a GPU's with chosen times."""

import json
from unittest.mock import patch

import pytest

from ledgerprobe.store import intervals, step_files
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.step import DeviceSpan
from tests.support.helpers import diff, ledgerprobe, report
from tests.support.plain_model import record
from tests.support.stand_in_collector import attributes_of, http_collector

MS, SECOND, STEPS = 10**6, 10**9, 40


def on_a_gpu(run, device_ms=None, sampled_ms=None, batch=2, steps=STEPS):
    """The host takes 1 ms for each step, a second apart. `sampled_ms` is what an earlier release kept of the device."""
    record(run, [], decode_batches=[batch] * 4)
    (stream,), template = run.glob("rank-*"), read_run([run]).ranks[0].history.steps[-1]
    stream.write_text(stream.read_text().replace('"device":"cpu"', '"device":"NVIDIA H100 80GB HBM3"'))
    next(run.glob("steps-*")).unlink()
    files = step_files.StepFiles(stream)
    for number in range(steps):
        span = DeviceSpan(device_ms(number) * MS, MS, 2 * MS) if device_ms else None
        sample = [{"step_times": [["decode", 7, 7 * MS, 7 * sampled_ms * MS, 0, 0, 0]]}] if sampled_ms else []
        files.write([template._replace(start_ns=number * SECOND, wall_ns=MS, device=span)], sample)
    files.close()
    return run


def test_an_earlier_releases_sample_of_the_device_decides_the_gate_and_top(tmp_path):
    quick, slow = (on_a_gpu(tmp_path / str(ms), sampled_ms=ms) for ms in (3, 9))
    change = diff(quick, slow, "--fail-on", "time=5", status=1)["ranks"][0]["decode_time"]
    assert (change["percent"], change["basis"]) == (200, "sampled")
    diff(quick, quick, "--fail-on", "time=5")
    diff(quick, on_a_gpu(tmp_path / "new", lambda _: 3), "--fail-on", "time=5")
    other_batch = on_a_gpu(tmp_path / "other", sampled_ms=3, batch=3)
    assert diff(quick, other_batch, "--fail-on", "time=5", status=1)["ranks"][0]["decode_time"] is None
    assert "9 ms      1 ms" in ledgerprobe("top", slow, "--once").stdout


def test_with_no_time_on_the_device_nothing_is_divided_by_the_hosts(tmp_path):
    run = on_a_gpu(tmp_path)
    assert "B/s" not in ledgerprobe("top", run, "--once").stdout
    assert json.loads(ledgerprobe("budget", run, "--format", "json").stdout)["budget"]["achieved"] is None
    assert "each step's time on the GPU is unknown" in ledgerprobe("report", run, "--by", "step").stdout
    assert "time could not be compared" in ledgerprobe("diff", run, run, "--fail-on", "time=5", status=1).stderr


def test_the_devices_times_outlive_the_steps(tmp_path):
    with patch.object(step_files, "STEP_BYTES_PER_FILE", 2000), patch.object(intervals, "MOST_INTERVALS", 6):
        run = on_a_gpu(tmp_path, lambda number: 700 if number == 13 else 5, steps=600)
    document = report(run, "--by", "step")
    (phase,), times = document["phases"], document["launches"][0]["device_time"]
    assert len(document["steps"]) < 300
    assert (phase["device_steps"], phase["device_time_ns"]) == (600, (599 * 5 + 700) * MS)
    assert (phase["step_ns"]["p50"], phase["step_ns"]["max"]) == (pytest.approx(5 * MS, rel=0.01), 700 * MS)
    assert (times["gaps"], times["idle_ns"], times["hidden_ns"]) == (600, 600 * MS, 600 * MS)
    assert max(step["device_ns"] for step in document["steps"]) == 700 * MS
    (later,) = report(run, "--since", "-100s")["phases"]
    assert later["device_time_ns"] == later["steps"] * 5 * MS > 0


@pytest.mark.parametrize("device_ms", [None, 5])
def test_spans_and_metrics_have_the_devices_time_or_say_that_they_do_not(tmp_path, device_ms):
    run = on_a_gpu(tmp_path, device_ms and (lambda _: device_ms))
    with http_collector() as collector:
        ledgerprobe("export", run, "--otlp", collector.url)
    (root,) = collector.roots
    delay_ns = root.start_time_unix_nano - read_run([run]).ranks[0].worker.started_ns
    found = (attributes_of(root)["time.clock"], delay_ns, root.end_time_unix_nano - root.start_time_unix_nano)
    assert found == (("device", 2 * MS, 5 * MS) if device_ms else ("host", 0, MS))
    assert attributes_of(root)["host_ns"] == MS
    assert collector.total("step.time") == STEPS / 1000
    sums = [points[-1].sum for _, points in collector.points("step.device_duration")]
    assert sums == ([STEPS * 5 / 1000] if device_ms else [])
    assert collector.total("step.device_time") == sum(sums)


def test_timed_kernels_have_their_time_and_rate_in_spans_and_metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGERPROBE_KERNEL_TIMING", "every-step")
    run = record(tmp_path, [], decode_batches=[2] * 4, kernel_timing=True)
    with http_collector() as collector:
        ledgerprobe("export", run, "--otlp", collector.url, "--span-interval", 0)
    kernels = [(span, own) for span in collector.spans if (own := attributes_of(span))["span.kind"] == "kernel"]
    assert sum(own["device_ns"] for _, own in kernels) == report(run)["totals"]["device_ns"]
    for span, own in kernels:
        moved = sum(own[f"{kind}_bytes"] for kind in ("weight", "activation", "kv"))
        assert (own["time.basis"], span.end_time_unix_nano - span.start_time_unix_nano) == (
            "duration",
            own["device_ns"],
        )
        assert own["bytes_per_second"] == moved * SECOND // own["device_ns"]
    rates = {"+".join(row["terms"]): row["bytes_per_second"] for row in report(run, "--by", "term")["rows"]}
    assert {terms: collector.total("term.bandwidth", terms=terms) for terms in rates} == rates
