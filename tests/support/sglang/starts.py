"""Starts stock SGLang on the emulated GPU, with no route out of the machine.

As a script, `sglang_starts.py [CASE...]` keeps each case's run under stored/. `make stored-runs` calls it.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from tests.support.engine_releases import python_of, release_of
from tests.support.helpers import BIN, ROOT
from tests.support.sglang.cases import EVERY_CASE
from tests.support.vllm.device_log import write_counts
from tests.support.vllm.starts import offline, write_model
from tests.support.vllm.store_runs import store

SCRIPTS, STORED = ROOT / "tests/adapters/sglang/scripts", ROOT / "tests/adapters/sglang/stored"
PYTHON = python_of("sglang")
ENVIRONMENT = {
    "PATH": os.pathsep.join(map(str, (BIN, PYTHON.parent, os.environ["PATH"]))),  # SGLang's builds need its `ninja`
    "SGLANG_HOST_IP": "127.0.0.1",  # or it looks for its address by connecting outwards
    "PYTHONDONTWRITEBYTECODE": "",  # each of its processes would take half a minute to compile the same imports
}
# requirements/sglang-1.0.1-overrides.txt leaves this release with older native wheels, and no FlashAttention.
SETTINGS_BY_RELEASE = {"1.0.1": {"attention_backend": "triton"}}
VARIABLES_BY_RELEASE = {"1.0.1": {"SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": 1}}


def start(case, directory, probed=True, busy_requests=0, options=()):
    """Leaves the run, the device's log and the workload's results in the directory.

    Without the probe, SGLang's own profiler watches the workload, and leaves `traces`.
    """
    write_model(directory / "model", case.config)
    write_model(directory / "drafter", case.drafter)
    settings = SETTINGS_BY_RELEASE.get(release_of("sglang"), {}) | case.engine
    variables = ENVIRONMENT | VARIABLES_BY_RELEASE.get(release_of("sglang"), {}) | case.env
    engine = (PYTHON, SCRIPTS / "serve.py", json.dumps(settings), busy_requests)
    engine += () if probed else (directory / "traces",)
    command = ("ledgerprobe", "run", "--emulate", case.gpus, "-o", "run", *options, "--")
    without_probe = () if probed else ("env", "-u", "LEDGERPROBE_RUN")
    offline(directory, *command, *without_probe, *engine, env=variables)
    write_counts(directory, by_step=not busy_requests)
    return directory


if __name__ == "__main__":
    for name in sys.argv[1:] or EVERY_CASE:
        with tempfile.TemporaryDirectory() as scratch:
            store(name, start(EVERY_CASE[name], Path(scratch)), STORED, ("counts.json", "steps.json", "results.json"))
