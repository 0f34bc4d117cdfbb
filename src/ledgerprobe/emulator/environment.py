"""The environment that puts a command on the emulated GPU."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.emulator.build import LIBRARY, built_library
from ledgerprobe.emulator.caches import OTHER_CACHE_VARIABLES, compile_cache_variables, library_cache_variables
from ledgerprobe.emulator.profiles import EmulatedGpus, parse_gpus
from ledgerprobe.emulator.toolkit import find_toolkit
from ledgerprobe.engines import installed_profiles
from ledgerprobe.errors import InputError
from ledgerprobe.probe import settings

HOME = "LEDGERPROBE_EMULATOR_HOME"


class Emulation(NamedTuple):
    gpus: EmulatedGpus
    library: Path
    caches: Path
    cuda_home: Path | None  # the engine's own nvcc, unless the user names another

    def applied_to(self, environment: dict[str, str], compile_caches: Path | None = None) -> dict[str, str]:
        def in_front(name: str, entry: object) -> dict[str, str]:
            return {name: os.pathsep.join(filter(None, (str(entry), environment.get(name))))}

        of_engines = {name: value for each in installed_profiles() for name, value in each.emulator_variables.items()}
        dropped = ("CUDA_VISIBLE_DEVICES", *OTHER_CACHE_VARIABLES, *of_engines)  # the first names real GPUs
        library = str(self.library / LIBRARY)
        caches = compile_cache_variables(compile_caches or self.caches) | library_cache_variables(self.caches)
        return {
            **{name: value for name, value in environment.items() if name not in dropped},
            **caches,
            settings.EMULATOR_CACHES: json.dumps(caches),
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
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get(HOME) or user_caches / "ledgerprobe" / "emulator").absolute()
    try:
        (caches := home / gpus.name).mkdir(parents=True, exist_ok=True)
        library = built_library(toolkit, home, tell)
        lends_nvcc = (toolkit / "bin/nvcc").exists() and not os.environ.get("CUDA_HOME")
        return Emulation(gpus, library, caches, _as_cuda_home(toolkit, home) if lends_nvcc else None)
    except OSError as error:
        raise InputError(f"{error.filename or home}: {error.strerror}; set {HOME} to another folder") from error


def _as_cuda_home(toolkit: Path, parent: Path) -> Path:
    """FlashInfer and DeepGEMM compile kernels, and expect an installed toolkit's layout, which the packages lack."""
    home = parent / f"cuda-{hashlib.sha256(bytes(toolkit)).hexdigest()[:12]}"
    links = {name: toolkit / name for name in ("bin", "include", "nvvm")}
    links |= {f"lib64/{library.name.partition('.')[0]}.so": library for library in toolkit.glob("lib/*.so.*")}
    (home / "lib64").mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        with suppress(FileExistsError):
            (home / name).symlink_to(target)
    return home
