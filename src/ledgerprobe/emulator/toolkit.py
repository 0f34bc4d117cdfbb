"""Finds the CUDA headers and libraries that a command's Python would use."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ledgerprobe.errors import InputError

_HEADERS = ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h")


def find_toolkit(command: Sequence[str]) -> Path:
    """The folder `nvidia/cu13`, which CUDA 13 builds of PyTorch and their engines bring."""
    for python in dict.fromkeys(_pythons(command)):
        listed = subprocess.run([python, "-c", "import sys; print(*sys.path, sep='\\n')"], capture_output=True)
        for entry in filter(None, listed.stdout.splitlines()):
            toolkit = Path(os.fsdecode(entry), "nvidia", "cu13")
            if all((toolkit / "include" / header).is_file() for header in _HEADERS):
                return toolkit
    raise InputError(
        f"--emulate: found no CUDA 13 headers for {command[0]}; its Python environment needs the engine's GPU "
        "requirements, with the packages nvidia-cuda-runtime and nvidia-cuda-crt"
    )


def _pythons(command: Sequence[str]) -> Iterator[str]:
    """Those beside the command's programs first. A wrapper such as `env` or `nsys` may come before the engine."""
    for word in (*command, "python3"):
        if (program := shutil.which(word)) and (python := shutil.which("python3", path=os.path.dirname(program))):
            yield program if Path(program).name.startswith("python") else python
    yield sys.executable
