"""`make gpu-check` on the emulated GPU, and its comparisons on what that records."""

import json
import os
import re
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from gpu_check import BATCHES
from gpu_check.against_the_emulator import check_kernels, check_profile
from gpu_check.counters import against_the_copy
from gpu_check.term_bytes import against_ncu, launches_in_order
from ledgerprobe.emulator.profiles import PROFILES
from ledgerprobe.probe.selfcheck.model import CONTEXT, HIDDEN, INTERMEDIATE, LAYERS, VOCABULARY
from ledgerprobe.sources.trace.nsight.ncu import Measurement
from ledgerprobe.store.records.trace import Activity
from tests.support.helpers import ROOT, clean_environment, report

pytestmark = pytest.mark.slow


def gpu_check(*options, python=sys.executable):
    homes = {"LEDGERPROBE_EMULATOR_HOME": os.environ.get("LEDGERPROBE_EMULATOR_HOME", ROOT / ".tools/emulator")}
    variables = clean_environment({"PYTHONPATH": "src:adapters", "CUDA_VISIBLE_DEVICES": "", **homes})
    command = [python, "-m", "gpu_check", *map(str, options)]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """What it printed, and the archive's folder. A busy machine must not make it skip anything."""
    directory = tmp_path_factory.mktemp("gpu-check")
    done = gpu_check("-o", directory / "archive.tar.xz", "--emulate", "H100", "--seconds", 3000)
    assert done.returncode == 0, done.stdout + done.stderr
    with tarfile.open(directory / "archive.tar.xz") as archive:
        assert {(member.uid, member.uname) for member in archive} == {(0, "")}
        archive.extractall(directory, filter="data")
    return done.stdout, directory / "gpu-check"


def test_it_runs_through_and_says_that_the_gpu_is_emulated(checked):
    said, folder = checked
    results = json.loads((folder / "results.json").read_text())
    assert "This is the emulated GPU" in said and results["gpu"] == "emulated NVIDIA H100 80GB HBM3"
    assert results["versions"]["torch"] and results["attributes"]["MULTIPROCESSOR_COUNT"] == 132
    passed = [check["name"] for check in results["checks"] if check["outcome"] == "ok"]
    modes = ("eager", "compiled", "graphed")
    assert {f"{mode}: {what}" for mode in modes for what in ("launches", "join")} <= set(passed)
    assert passed.count("gpu test") == 3
    others = [check for check in results["checks"] if check["outcome"] != "ok"]
    assert {check["outcome"] for check in others} == {"skipped"}
    assert all(re.search("emulated GPU|real GPU|an engine", check["detail"]) for check in others)
    assert {"emulator", "step timer: time", "GPM", "bytes by term"} <= {check["name"] for check in others}


def test_it_gives_no_time_from_the_emulated_gpu(checked):
    said, folder = checked
    assert not re.search(r"\d (µs|ms|s)\b|_ns", said + (folder / "results.json").read_text())


def test_the_archive_names_no_host_or_folder_and_its_runs_can_be_read(checked):
    _, folder = checked
    private = [f'"{socket.gethostname()}"', f"{Path.home()}/", str(ROOT), sys.prefix, "/tmp/"]
    texts = {path: path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert [(path.name, word) for path, text in texts.items() for word in private if word in text] == []
    assert report(folder / "recordings/doctor/graphed/timed", "--timed")["totals"]["graph_kernels"] > 0
    assert (folder.parent / "archive.tar.xz").stat().st_size < 1_000_000


def test_kernels_are_compared_by_name_and_count_but_for_cublass(checked, tmp_path):
    emulated = checked[1] / "recordings/doctor/eager/profile.json"

    def outcome(old, new):
        (tmp_path / "real.json").write_text(emulated.read_text().replace(old, new, 1))
        assert old in emulated.read_text()
        return check_kernels("eager", tmp_path / "real.json", emulated).outcome

    assert outcome("emulated_cublas_gemm", "nvjet_hsh_64x8") == "ok"
    assert outcome("rsqrt_kernel_cuda", "sqrt_kernel_cuda") == "failed"


@pytest.mark.parametrize(
    ("change", "outcome"), [({}, "ok"), ({"l2_mib": 1}, "failed"), ({"driver_name": "X"}, "measured")]
)
def test_a_gpus_attributes_are_held_against_its_profile(checked, change, outcome):
    found = json.loads((checked[1] / "results.json").read_text())["profile"]
    assert found.keys() == PROFILES["H100"]._asdict().keys() - {"has_nvlink"}
    assert check_profile(found | change).outcome == outcome


def stand_in_measurements(trace, head_reads):
    """The kernels are torch.profiler's, in its order, and their bytes follow from the model's sizes."""
    events = json.loads(trace.read_text())["traceEvents"]
    names = [event["name"] for event in sorted(events, key=lambda e: e.get("ts", 0)) if event.get("cat") == "kernel"]
    for batch in BATCHES:
        widths = iter([*[3 * HIDDEN, HIDDEN, 2 * INTERMEDIATE, INTERMEDIATE] * LAYERS, head_reads * VOCABULARY])
        for name in names:
            read = 2 * HIDDEN * next(widths) if "cublas" in name else 0
            read += batch * CONTEXT * 4 * HIDDEN if "flash_fwd" in name else 0
            yield Measurement(Activity(name, "kernel"), None, read, None)


@pytest.mark.parametrize(("head_reads", "failing"), [(1, set()), (2, {"lm_head"})])
def test_each_term_gets_its_own_kernels_dram_bytes(checked, head_reads, failing):
    recordings = checked[1] / "recordings"
    steps = {batch: launches_in_order(recordings / f"terms/ledgers/batch-{batch}") for batch in BATCHES}
    kernels = list(stand_in_measurements(recordings / "doctor/eager/profile.json", head_reads))
    checks = list(against_ncu(steps, kernels))
    assert {check.figures["terms"] for check in checks if check.outcome == "failed"} == failing
    judged = {check.figures["terms"] for check in checks if check.name == "batch 256" and check.outcome != "measured"}
    assert judged == {"attn_proj", "attention", "mlp_proj", "lm_head"}
    assert [check.outcome for check in against_ncu(steps, kernels[1:])] == ["failed"]


@pytest.mark.parametrize(("measured", "outcome"), [(2.9e12, "ok"), (1.5e12, "failed"), (None, "skipped")])
def test_gpm_is_held_against_the_copy(measured, outcome):
    gpu = {"ledger_bytes_per_second": 3e12, "dram_bytes_per_second": measured, "watts": 400, "why_unknown": "no GPM"}
    checks = against_the_copy(gpu, {"bytes_per_second": 3e12, "watts": 410})
    assert [check.outcome for check in checks] == ["ok", outcome, "ok"]


def test_checks_for_which_no_time_is_left_are_skipped(tmp_path):
    done = gpu_check("-o", tmp_path / "archive.tar.xz", "--emulate", "H100", "--seconds", 0)
    assert done.returncode == 0 and re.search(r"skipped +compiled +no time was left", done.stdout)
    assert tarfile.is_tarfile(tmp_path / "archive.tar.xz")


@pytest.mark.parametrize("options", [("--emulate", "T1000"), ("-o", "/dev/null/archive")])
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, options):
    done = gpu_check("-o", tmp_path / "archive.tar.xz", *options)
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])


def test_the_gpu_tests_are_collected_without_our_dependencies():
    absent = [
        "click",
        "msgspec",
        "jsonschema",
        "rich",
        "pydemumble",
        "pynvml",
        "opentelemetry",
        "requests",
        "hypothesis",
        "yaml",
        "vllm",
    ]
    arguments = ["-m", "gpu", "--collect-only", "-q", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main({arguments}))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "tests/gpu/test_plain_model.py::test_doctor_passes" in done.stdout, done.stdout
