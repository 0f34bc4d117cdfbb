"""The ways in which the probe gets into an engine, and the ways in which that can end."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import tiny_models as tiny
from engine_runs import EAGER, ON_CPU, run_wrapped
from helpers import BIN, ROOT, diff, ledgerprobe, report, select, total

UV = ROOT / ".tools/uv/bin/uv"


def engine_environment_without_ledgerprobe(directory):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    (packages,) = directory.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "ledgerprobe" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return directory / "bin/python"


def test_an_installation_of_its_own_reaches_every_pipeline_rank(models, tmp_path):
    tool = tmp_path / "tool"
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, tool], check=True)
    subprocess.run([UV, "pip", "install", "-q", "-p", tool, "-c", ROOT / "requirements/cpu.txt", ROOT], check=True)
    python = engine_environment_without_ledgerprobe(tmp_path / "engine")
    assert subprocess.run([python, "-c", "import ledgerprobe"], capture_output=True).returncode == 1
    assert not list(tool.glob("lib/*/site-packages/*torch*")) + list(tool.glob("lib/*/site-packages/vllm*"))

    engine = {"model": models["qwen3"], "pipeline_parallel_size": 2, **EAGER}
    wrapper = [tool / "bin/ledgerprobe", "run"]
    run = run_wrapped(tmp_path, [engine], wrapper=wrapper, python=python).run
    done = subprocess.run([tool / "bin/ledgerprobe", "report", run, "--format", "json"], capture_output=True)
    document = json.loads(done.stdout)
    layers = [{row["layer"] for row in select(document["rows"], "attention", rank=rank)} for rank in (0, 1)]
    assert layers == [{0, 1}, {2, 3}]
    assert [phase["steps"] for phase in select(document["phases"], phase="decode")] == [8, 8]
    assert document["warnings"] == []


def test_vllm_bench_with_two_tensor_parallel_ranks(models, tmp_path):
    ledgerprobe(
        *("run", "-o", tmp_path / "run", "--", BIN / "vllm", "bench", "latency", "--model", models["qwen3"]),
        *("--load-format", "dummy", "--skip-tokenizer-init", "--disable-detokenize", "--enforce-eager"),
        *("--tensor-parallel-size", 2, "--max-model-len", 64, "--hf-overrides", '{"vocab_size": 10240}'),
        *("--input-len", 8, "--output-len", 5, "--batch-size", 1, "--num-iters", 2, "--num-iters-warmup", 0),
        env={**ON_CPU, "VLLM_CACHE_ROOT": tmp_path, "TORCH_COMPILE_DISABLE": 1},
    )
    document = report(tmp_path / "run", "--phase", "decode", "--per", "step")
    assert [phase["steps"] for phase in document["phases"]] == [8, 8]
    for rank in (0, 1):
        rows = select(document["rows"], rank=rank, layer=2)
        assert total(select(rows, "mlp_proj"), "weight_bytes") == 3 * tiny.HIDDEN * tiny.INTERMEDIATE * 2 / 2
        assert total(select(rows, "collective"), "kernels") == 2
    assert document["warnings"] == []


@pytest.fixture(scope="module")
def unwrapped(models, forks, tmp_path_factory):
    """Engines with no launcher, by workload."""
    directory = tmp_path_factory.mktemp("unwrapped")
    return {
        workload: forks.run(directory / workload, [{"model": models["qwen3"], "workload": workload, **EAGER}])
        for workload in ("single", "batch", "move_weights", "break_the_probe_midway")
    }


def test_one_variable_turns_the_probe_on_without_the_launcher(unwrapped):
    assert [phase["steps"] for phase in report(unwrapped["single"].run)["phases"]] == [1, 8]


def test_without_the_variable_the_plugin_does_nothing():
    script = (
        "import sys, ledgerprobe_vllm; ledgerprobe_vllm.install();"
        "assert not {'vllm', 'torch', 'ledgerprobe.probe.api'} & set(sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "LEDGERPROBE_RUN"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_an_eager_engine_under_different_traffic_passes_the_gate(unwrapped):
    runs = unwrapped["single"].run, unwrapped["batch"].run
    document = diff(*runs, "--fail-on", "kernels", "--fail-on", "bytes=0.1")
    assert (document["same_kernels"], document["changes"]) == (True, [])


def test_weights_are_found_again_after_they_move(unwrapped):
    rows = report(unwrapped["move_weights"].run, "--phase", "decode", "--per", "step", "--layer", 2)["rows"]
    assert total(select(rows, "mlp_proj"), "weight_bytes") == 3 * tiny.HIDDEN * tiny.INTERMEDIATE * 2


def test_an_error_turns_the_probe_off_with_one_warning_and_the_engine_serves_on(unwrapped):
    broken = unwrapped["break_the_probe_midway"]
    output = broken.results[0]["output"]
    assert output["during"] == unwrapped["batch"].results[0]["output"]
    assert output["again"] == output["first"] == unwrapped["single"].results[0]["output"]
    assert broken.output.count("ledgerprobe:") == 1
    document = report(broken.run)
    (warning,) = document["warnings"]
    assert "turned itself off" in warning and "ZeroDivisionError" in warning
    assert [phase["steps"] for phase in document["phases"]] == [1, 8]


def test_a_killed_engine_reads_back_up_to_its_last_second(models, tmp_path):
    engine = {"model": models["qwen3"], "workload": "die_midway", **EAGER}
    document = report(run_wrapped(tmp_path, [engine], status=-signal.SIGKILL).run)
    assert [phase["steps"] for phase in document["phases"]] == [1, 8]
    assert any("killed" in warning for warning in document["warnings"])
