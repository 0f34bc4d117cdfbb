"""Finds the CUDA headers and libraries that a command's Python would use."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ledgerprobe.errors import InputError

_HEADERS = ("cuda.h", "cuda_runtime_api.h")
_CRT_HEADER = "crt/host_defines.h"


def header_folders(toolkit: Path) -> tuple[Path, Path]:
    """PyTorch alone brings no nvidia-cuda-crt, but its Triton has a copy of those headers."""
    return toolkit / "include", toolkit.parent.parent / "triton/backends/nvidia/include"


def find_toolkit(command: Sequence[str]) -> Path:
    """The folder `nvidia/cu13`, which CUDA 13 builds of PyTorch and their engines bring."""
    for python in dict.fromkeys(_pythons(command)):
        listed = subprocess.run([python, "-c", "import sys; print(*sys.path, sep='\\n')"], capture_output=True)
        for entry in filter(None, listed.stdout.splitlines()):
            toolkit = Path(os.fsdecode(entry), "nvidia", "cu13")
            own, spare = header_folders(toolkit)
            has_crt = (own / _CRT_HEADER).is_file() or (spare / _CRT_HEADER).is_file()
            if has_crt and all((own / header).is_file() for header in _HEADERS):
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
