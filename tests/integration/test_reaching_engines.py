"""The ways in which the probe gets into an engine, and the ways in which that can end."""

import os
import signal
import subprocess
import sys

import pytest

import tiny_models as tiny
from engine_runs import EAGER, run_wrapped
from helpers import diff, report, select, total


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
