"""Finds the CUDA headers and libraries that a command's Python would use."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.errors import InputError

_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cupti.h", "crt/host_defines.h")


class Toolkit(NamedTuple):
    """The CUDA packages of one Python environment. CUDA 13's share a folder, and CUDA 12's each have their own."""

    site_packages: Path
    runtime: Path
    cupti: Path
    cublas: Path
    major: int

    @property
    def header_folders(self) -> list[Path]:
        return [self.runtime / "include", self.cupti / "include"]

    @property
    def spare_headers(self) -> Path:
        """PyTorch alone brings no nvidia-cuda-crt, but its Triton has a copy of those headers."""
        return self.site_packages / "triton/backends/nvidia/include"

    def replaced_libraries(self) -> list[Path]:
        """Those whose place the emulator takes. The driver is known by its header."""
        return sorted([
            *self.runtime.glob("lib/libcudart.so.*"),
            *self.cublas.glob("lib/libcublas*.so.*"),
            *self.site_packages.glob("nvidia/nccl/lib/libnccl.so.*"),
            *self.site_packages.glob(f"nvidia_cutlass_dsl/cu{self.major}/lib/libcute_dsl_runtime.so"),
        ])  # fmt: skip

    def has_headers(self) -> bool:
        folders = [*self.header_folders, self.spare_headers]
        is_installed = (self.runtime / "include/cuda.h").is_file()
        return is_installed and all(any((folder / name).is_file() for folder in folders) for name in _HEADERS)


def find_toolkit(command: Sequence[str]) -> Toolkit:
    for python in dict.fromkeys(_pythons(command)):
        listed = subprocess.run([python, "-c", "import sys; print(*sys.path, sep='\\n')"], capture_output=True)
        for entry in filter(None, listed.stdout.splitlines()):
            for toolkit in _toolkits_in(Path(os.fsdecode(entry))):
                if toolkit.has_headers():
                    return toolkit
    raise InputError(
        f"--emulate: found no CUDA 12 or 13 headers for {command[0]}; its Python environment needs the engine's GPU "
        "requirements, with the packages nvidia-cuda-runtime and nvidia-cuda-crt"
    )


def _toolkits_in(site_packages: Path) -> list[Toolkit]:
    """An environment may have both, and then PyTorch's build says which it loads."""
    nvidia = site_packages / "nvidia"
    newer = Toolkit(site_packages, nvidia / "cu13", nvidia / "cu13", nvidia / "cu13", 13)
    older = Toolkit(site_packages, nvidia / "cuda_runtime", nvidia / "cuda_cupti", nvidia / "cublas", 12)
    torch_version = site_packages / "torch/version.py"
    is_for_12 = torch_version.is_file() and re.search(r"^cuda\b.*'12\.", torch_version.read_text(), re.MULTILINE)
    return [older] if is_for_12 else [newer, older]


def _pythons(command: Sequence[str]) -> Iterator[str]:
    """Those beside the command's programs first. A wrapper such as `env` or `nsys` may come before the engine."""
    for word in (*command, "python3"):
        if (program := shutil.which(word)) and (python := shutil.which("python3", path=os.path.dirname(program))):
            yield program if Path(program).name.startswith("python") else python
    yield sys.executable
