"""The environment that puts a command on the emulated GPU."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.emulator.build import LIBRARY, built_library
from ledgerprobe.emulator.caches import cache_variables, with_caches_in
from ledgerprobe.emulator.home import HOME, emulator_home, private_folder
from ledgerprobe.emulator.profiles import PROFILES, EmulatedGpus, parse_gpus
from ledgerprobe.emulator.toolkit import find_toolkit
from ledgerprobe.engines import installed_profiles
from ledgerprobe.errors import InputError
from ledgerprobe.probe import settings

_PRINT_LOADED_FILES = "import sys; sys.stdout.buffer.write(open('/proc/self/maps', 'rb').read())"


class Emulation(NamedTuple):
    gpus: EmulatedGpus
    library: Path
    caches: Path
    cuda_home: Path | None  # the engine's own nvcc, unless the user names another

    def applied_to(self, environment: dict[str, str], caches: Path | None = None) -> dict[str, str]:
        """`caches` takes the place of the emulator's own."""

        def in_front(name: str, entry: object) -> dict[str, str]:
            return {name: os.pathsep.join(filter(None, (str(entry), environment.get(name))))}

        of_engines = {name: value for each in installed_profiles() for name, value in each.emulator_variables.items()}
        dropped = ("CUDA_VISIBLE_DEVICES", *of_engines)  # the first names real GPUs
        library = str(self.library / LIBRARY)
        caches = caches or self.caches
        return {
            **{name: value for name, value in with_caches_in(caches, environment).items() if name not in dropped},
            settings.EMULATOR_CACHES: json.dumps(cache_variables(caches)),
            settings.EMULATED_DEVICE: self.gpus.description,
            # Loaded under the driver's name, it is what any later search for the driver finds.
            **in_front("LD_PRELOAD", LIBRARY),
            **in_front("LD_LIBRARY_PATH", self.library),
            **in_front("LIBRARY_PATH", self.library),
            "TRITON_LIBCUDA_PATH": str(self.library),
            **{name: value.replace("{library}", library) for name, value in of_engines.items() if value is not None},
            **({"CUDA_HOME": str(self.cuda_home)} if self.cuda_home else {}),
        }


def prepare_emulation(option: str, command: Sequence[str], tell: Callable[[str], None]) -> Emulation:
    """From the value of `--emulate`."""
    return emulation_of(parse_gpus(option), command, tell)


def emulation_of(gpus: EmulatedGpus, command: Sequence[str], tell: Callable[[str], None]) -> Emulation:
    toolkit = find_toolkit(command)
    try:
        home = emulator_home()
        for name in PROFILES:  # earlier releases left these open to all
            if name == gpus.name or (home / name).exists():
                private_folder(home / name)
        library = built_library(toolkit, home, tell)
        lends_nvcc = (toolkit.runtime / "bin/nvcc").exists() and not os.environ.get("CUDA_HOME")
        cuda_home = _as_cuda_home(toolkit.runtime, home) if lends_nvcc else None
        emulation = Emulation(gpus, library, home / gpus.name, cuda_home)
    except OSError as error:
        raise InputError(f"{error.filename or HOME}: {error.strerror}; set {HOME} to another folder") from error
    _check_loads(emulation)
    return emulation


def _check_loads(emulation: Emulation) -> None:
    """The loader skips a library that it cannot use, and the command would then find the real GPUs."""
    command = [sys.executable, "-I", "-S", "-c", _PRINT_LOADED_FILES]
    loaded = subprocess.run(command, env=emulation.applied_to(dict(os.environ)), capture_output=True).stdout
    if bytes((emulation.library / LIBRARY).resolve()) not in loaded:
        raise InputError(
            f"{emulation.library}: the loader does not take the emulated GPU from there, as when a path has a colon "
            f"or a mount is noexec; set {HOME} to another folder"
        )


def _as_cuda_home(toolkit: Path, parent: Path) -> Path:
    """FlashInfer and DeepGEMM compile kernels, and expect an installed toolkit's layout, which the packages lack."""
    home = private_folder(parent / f"cuda-{hashlib.sha256(bytes(toolkit)).hexdigest()[:12]}")
    links = {name: toolkit / name for name in ("bin", "include", "nvvm")}
    links |= {f"lib64/{library.name.partition('.')[0]}.so": library for library in toolkit.glob("lib/*.so.*")}
    (home / "lib64").mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        with suppress(FileExistsError):
            (home / name).symlink_to(target)
    return home
