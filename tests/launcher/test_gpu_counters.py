"""`run` reads the GPUs' counters through the real nvidia-ml-py, from a stand-in for NVML's library."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pytest import approx

from tests.support.helpers import ROOT, clean_environment, ledgerprobe, report

pytestmark = pytest.mark.slow
WATTS, BYTES_A_SECOND = 300, 0.4 * 2500e6 * 2 * 5120 / 8
KNOWN = {
    "sound": (WATTS, BYTES_A_SECOND),
    "resets": (WATTS, BYTES_A_SECOND),
    "old": (WATTS, None),
    "unmetered": (WATTS, None),
    "unsteady": (WATTS, None),
    "wild": (WATTS, None),
    **dict.fromkeys(("absent", "partitioned", "denied", "stuck", "lost", "hangs"), (None, None)),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They spend their time asleep, so they run side by side."""
    directory = tmp_path_factory.mktemp("counters")
    for name in ("library", "broken"):
        (directory / name).mkdir()
    source = ROOT / "tests/support/stand_in_nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", directory / "library/libnvidia-ml.so.1"], check=True)
    (directory / "broken/libnvidia-ml.so.1").write_text("no library")

    def run(name, library, options, *arguments):
        engine = [sys.executable, Path(__file__).with_name("engine_on_stand_in_gpus.py"), *arguments]
        path = f"{ROOT}:{clean_environment().get('PYTHONPATH', '')}"
        variables = {"LD_LIBRARY_PATH": directory / library, "PYTHONPATH": path}
        done = ledgerprobe("run", "-o", directory / name, *options, "--", *engine, env=variables, timeout=120)
        return directory / name, done.stderr, time.monotonic() - float(done.stdout)

    with ThreadPoolExecutor() as pool:
        started = {
            "read": pool.submit(run, "read", "library", [], 14, *KNOWN),
            "off": pool.submit(run, "off", "library", ["--no-gpu-counters"], 3, "sound"),
            "no NVML": pool.submit(run, "no NVML", "broken", [], 3, "sound"),
        }
    return {name: future.result() for name, future in started.items()}


def test_each_gpu_gives_what_can_be_read_of_it_and_no_more(runs):
    gpus = report(runs["read"][0])["gpu_counters"]["gpus"]
    found = {gpu["uuid"].removeprefix("GPU-"): (gpu["watts"], gpu["dram_bytes_per_second"]) for gpu in gpus}
    assert found == {name: tuple(each and approx(each, rel=0.02) for each in known) for name, known in KNOWN.items()}


def test_no_fault_is_told_or_delays_the_exit(runs):
    for _, said, seconds_to_exit in runs.values():
        assert [line.split()[1] for line in said.splitlines()] == ["recorded"]
        assert seconds_to_exit < 10


@pytest.mark.parametrize("name", ["off", "no NVML"])
def test_counters_that_were_not_read_are_unknown(runs, name):
    assert not list(runs[name][0].glob("counters-*"))
    assert "its counters were not read" in ledgerprobe("report", runs[name][0]).stdout
