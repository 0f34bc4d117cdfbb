"""generate.py '{"NAME": {"model": ..., "requests": [...], other LLM arguments}, ...}'

Where all are in this process, each engine leaves its run and its part of the device's log in a folder of its name.
"""

import json
import os
import sys
from pathlib import Path

from tensorrt_llm.llmapi.llm import LLM


def generate_in_this_process(name, requests, renamed=None, variables=(), **arguments):
    from tensorrt_llm._torch.pyexecutor import py_executor

    log, before = Path(f"{os.environ['LEDGERPROBE_DEVICE_LOG']}.{os.getpid()}"), dict(os.environ)
    logged = log.stat().st_size if log.exists() else 0
    Path(name).mkdir()
    os.environ.update(variables, LEDGERPROBE_RUN=os.path.abspath(f"{name}/run"))
    if renamed:
        method = getattr(py_executor, renamed)
        setattr(py_executor.PyExecutor, f"{method}_v2", vars(py_executor.PyExecutor)[method])
        delattr(py_executor.PyExecutor, method)
        setattr(py_executor, renamed, f"{method}_v2")
    LLM(**arguments).generate(requests)
    Path(name, "device.0").write_bytes(log.read_bytes()[logged:])
    os.environ.clear()
    os.environ.update(before)


if __name__ == "__main__":
    for name, arguments in json.loads(sys.argv[1]).items():
        if os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1":
            generate_in_this_process(name, **arguments)
        else:
            requests = arguments.pop("requests")
            assert LLM(**arguments).generate(requests) != os.getpid()
