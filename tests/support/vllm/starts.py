"""Starts stock vLLM on the emulated GPU, with no route out of the machine, since its libraries try to download."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.engine_releases import python_of
from tests.support.helpers import BIN, ROOT, clean_environment
from tests.support.vllm.device_log import write_counts

SERVE = ROOT / "tests/adapters/vllm/ledgers/serve.py"
_LOOPBACK_ONLY = (sys.executable, "-I", "-S", str(ROOT / "tests/support/loopback_only.py"))
OFFLINE = ("unshare", "--net", "--map-root-user", *_LOOPBACK_ONLY)
ENVIRONMENT = {
    # It is kept, so that only the first start of each case is cold.
    "LEDGERPROBE_EMULATOR_HOME": Path(os.environ.get("LEDGERPROBE_EMULATOR_HOME", ROOT / ".tools/emulator")).absolute(),
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": 1,
    "FLASHINFER_NO_DOWNLOAD": 1,
    "HF_HUB_OFFLINE": 1,
    "VLLM_NO_USAGE_STATS": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": 0,  # nvcc takes minutes to build it
}


def write_model(directory, config):
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def offline(directory, *command, env=None):
    """Returns the output, which is also left in the directory."""
    log = directory / "output.log"
    environment = clean_environment({**ENVIRONMENT, "LEDGERPROBE_DEVICE_LOG": directory / "device", **(env or {})})
    with log.open("w") as output:
        done = subprocess.run(
            [*OFFLINE, *map(str, command)], cwd=directory, env=environment, stdout=output, stderr=output, timeout=3000
        )
    assert done.returncode == 0, log.read_text()[-6000:]
    return log.read_text()


def profiler_config(traces):
    return {
        "profiler": "torch",
        "torch_profiler_dir": str(traces),
        "torch_profiler_with_stack": False,
        "torch_profiler_record_shapes": True,
        "torch_profiler_dump_cuda_time_total": False,
    }


def start(case, directory, probed=True, busy_steps=0, options=()):
    """Leaves the run, the device's log and the workload's results in the directory.

    Without the probe, vLLM's own profiler watches the workload, and leaves `traces`.
    """
    write_model(directory / "model", case.config)
    write_model(directory / "drafter", case.drafter)
    if case.write_files:
        case.write_files(directory / "model")
    settings = case.engine if probed else case.engine | {"profiler_config": profiler_config(directory / "traces")}
    engine = (python_of("vllm"), SERVE, json.dumps(settings), busy_steps or case.workload)
    command = ("ledgerprobe", "run", "--emulate", case.gpus, "-o", "run", *options, "--")
    without_probe = () if probed else ("env", "-u", "LEDGERPROBE_RUN")
    path = f"{python_of('vllm').parent}{os.pathsep}{ENVIRONMENT['PATH']}"  # its builds need its `ninja`
    variables = {"PATH": path, "VLLM_ENABLE_V1_MULTIPROCESSING": 0, **case.env}
    offline(directory, *command, *without_probe, *engine, env=variables)
    write_counts(directory, by_step=not busy_steps)
    return directory
