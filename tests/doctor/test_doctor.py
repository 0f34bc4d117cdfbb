"""`doctor` on this machine's real packages."""

import json
import os
import time
import venv
from importlib import import_module

import pytest

from ledgerprobe.doctor import accuracy
from ledgerprobe.doctor.trials import Python, TaskFailed
from ledgerprobe.emulator.home import HOME
from ledgerprobe.probe.selfcheck import installation
from tests.support.helpers import ROOT, free_port, ledgerprobe
from tests.support.plain_model import LAYER_WEIGHT_BYTES, LAYERS, record
from tests.support.vllm.starts import offline

pytestmark = pytest.mark.slow


def outcomes(path):
    return {check["name"]: (check["outcome"], check["detail"]) for check in json.loads(path.read_text())["checks"]}


@pytest.mark.engine
def test_it_starts_vllm_and_agrees_with_the_profiler(tmp_path):
    output = offline(tmp_path, "ledgerprobe", "doctor", env={"CUDA_VISIBLE_DEVICES": ""})
    checks = outcomes(tmp_path / "ledgerprobe-doctor.json")
    assert checks["vllm"] == ("ok", "0.36.0; 264 steps on an emulated H100, with each layer's weights and cache")
    assert [checks[name][0] for name in ("eager: launches", "eager: output", "graphed")] == ["ok", "ok", "skipped"]
    assert len(output.splitlines()) == len(checks) + 1


def test_where_no_engine_can_be_started_it_looks_for_the_hooks_by_name(tmp_path):
    ledgerprobe("doctor", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "", "LEDGERPROBE_EMULATOR_HOME": "/dev/null/home"})
    checks = outcomes(tmp_path / "ledgerprobe-doctor.json")
    assert (checks["vllm: ledger"][0], checks["vllm"]) == ("skipped", ("ok", "0.36.0; 13 of 13 hooks found"))


def test_on_the_emulated_gpu_it_counts_launches_and_shows_no_time(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME, os.environ.get(HOME, f"{ROOT}/.tools/emulator"))
    import_module("ledgerprobe.doctor.installation")  # Imported later, it would keep the stand-in below.
    monkeypatch.setattr("ledgerprobe.engines.installed_profiles", lambda: ())
    monkeypatch.setattr(accuracy, "MODES", ["graphed"])  # gpu-check's test runs the others.
    ledgerprobe("doctor", "--emulate", "H100", "-o", tmp_path / "found.json")
    checks = outcomes(tmp_path / "found.json")
    assert checks["GPU"] == ("ok", "emulated NVIDIA H100 80GB HBM3")
    assert [checks[f"graphed: {name}"][0] for name in ("launches", "output", "overhead")] == [
        "ok",
        "skipped",
        "skipped",
    ]
    assert "_ns" not in (tmp_path / "found.json").read_text()


def test_a_python_without_torch_and_a_collector_that_is_down_fail(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "500")
    venv.create(tmp_path / "bare")
    options = ("--python", tmp_path / "bare/bin/python", "--otlp", f"http://127.0.0.1:{free_port()}")
    result = ledgerprobe("doctor", *options, "-o", tmp_path / "found.json", status=1)
    failed = {name for name, (outcome, _) in outcomes(tmp_path / "found.json").items() if outcome == "failed"}
    assert failed == {"torch", "collector, traces", "collector, metrics"}
    assert result.stderr.count("\n") == 1


def test_a_missing_hook_is_named():
    points = {"moved": ["json:gone", "json:JSONDecoder.decode"], "absent": ["json:gone", "nowhere:gone"]}
    hooks = installation.describe({"pytest": points})["engines"]["pytest"]["hooks"]
    assert hooks["moved"] is None
    assert "gone" in hooks["absent"]


RIGHT_BYTES = round(LAYER_WEIGHT_BYTES * LAYERS * 1.1)
STAND_IN_NCU = """#!/bin/sh
case "$*" in *{counter}read.sum,{counter}write.sum*) ;; *) echo '==ERROR== Failed to find metric' > "$3"; exit 1;; esac
echo '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","gemm","{counter}read.sum","byte","{read}"
"0","gemm","{counter}write.sum","byte","0"' > "$3"
echo null > result.json
"""


@pytest.mark.parametrize(
    ("counter", "read", "outcome"),
    [
        ("dram__bytes_", RIGHT_BYTES, "ok"),
        ("dram__bytes_", 10**9, "failed"),
        ("dram__bytes_op_", RIGHT_BYTES, "ok"),
        ("dram__bytes_", "n/a", "skipped"),
        ("neither_", RIGHT_BYTES, "skipped"),
    ],
)
def test_operand_bytes_are_held_against_ncus(tmp_path, monkeypatch, counter, read, outcome):
    stand_in = tmp_path / "ncu"
    stand_in.write_text(STAND_IN_NCU.format(counter=counter, read=read))
    stand_in.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    run = record(tmp_path / "run", [1])
    assert accuracy.check_bytes(Python("python"), tmp_path / "counters", run).outcome == outcome


def test_a_task_that_hangs_is_ended_with_what_it_started(tmp_path):
    with pytest.raises(TaskFailed, match="did not end"):
        Python("python", task_seconds=0.5).run(["sh", "-c", "(sleep 1; touch late) & sleep 60"], tmp_path)
    time.sleep(1)
    assert not (tmp_path / "late").exists()
