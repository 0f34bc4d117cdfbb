"""Runs the stand-in for TensorRT-LLM on the emulated GPU, under `ledgerprobe run`."""

import json

from tests.support.helpers import BIN, ROOT
from tests.support.vllm.device_log import write_counts
from tests.support.vllm.starts import ENVIRONMENT, offline

STAND_IN = ROOT / "tests/adapters/trtllm/stand_in"
BINS = {"1.2": ROOT / ".venv-torch-2.9/bin", "1.4": BIN}  # The stand-in takes its release from its torch.
# Open MPI 5 is installed beside each Python, and spawns its workers through the `prte` on the PATH.
# It runs more ranks than there are cores, as root too.
_MPI = {
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": 1,
    "PRTE_MCA_mapby": ":oversubscribe",
    "PRTE_ALLOW_RUN_AS_ROOT": 1,
    "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
}


def request(prompt, new_tokens, **more):
    return {"prompt": prompt, "new_tokens": new_tokens, **more}


def run_in_turn(directory, engines, release="1.4", probed=True):
    """All are in one process. Each leaves its run and the device's counts in a folder of its name."""
    output = _run(directory, engines, release, "H100", probed, {"TLLM_WORKER_USE_SINGLE_PROCESS": 1})
    for name in engines:
        write_counts(directory / name, by_step=True)
    return output


def run_in_workers(directory, engine, release="1.4"):
    """A real mpi4py pool spawns them."""
    output = _run(directory, {"engine": engine}, release, "H100:2", True, _MPI)
    write_counts(directory, by_step=True)
    return output


def _run(directory, engines, release, gpus, probed, variables):
    launcher = (BIN / "ledgerprobe", "run", "--emulate", gpus, "-o", "run", "--")
    without_probe = () if probed else ("env", "-u", "LEDGERPROBE_RUN", "-u", "PYTHONPATH")
    engine = (BINS[release] / "python", STAND_IN / "generate.py", json.dumps(engines, default=str))
    own = {"PATH": f"{BINS[release]}:{ENVIRONMENT['PATH']}", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    return offline(directory, *launcher, *without_probe, *engine, env=own | variables)
