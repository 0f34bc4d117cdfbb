"""These tests use CUDA in their own process, so `make test-engines` runs them under `ledgerprobe run --emulate`."""

import os

import pytest

from tests.support.scripted_times import UNIT_NS

collect_ignore_glob = [] if "LEDGERPROBE_EMULATED_DEVICE" in os.environ else ["test_*.py"]


@pytest.fixture(autouse=True)
def on_the_device():
    import torch

    with torch.device("cuda"), torch.backends.cudnn.flags(enabled=False):
        torch.backends.cuda.enable_cudnn_sdp(False)
        yield


@pytest.fixture(autouse=True, scope="session")
def durations_can_be_scripted():
    """The emulated GPU heeds the variable only if it was set at the first launch."""
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEDGERPROBE_DEVICE_TIMES", "")
        torch.zeros(1, device="cuda")


@pytest.fixture
def script(monkeypatch):
    """Gives the emulated GPU durations, and whatever else the head of clock.cpp lists."""
    import torch

    yield lambda words="", unit_ns=UNIT_NS: monkeypatch.setenv("LEDGERPROBE_DEVICE_TIMES", f"unit={unit_ns} {words}")
    torch.cuda.synchronize()


@pytest.fixture
def device_log():
    """Returns the fields of the lines that the device has logged since the last call."""
    with open(f"{os.environ['LEDGERPROBE_DEVICE_LOG']}.{os.getpid()}") as log:
        log.seek(0, os.SEEK_END)
        yield lambda: [line.rstrip("\n").split("\t") for line in log]
