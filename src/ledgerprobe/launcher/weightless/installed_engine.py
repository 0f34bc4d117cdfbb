"""Finds the Python that has an engine."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.engines import EngineProfile, WorkloadScript, installed_profiles
from ledgerprobe.errors import InputError, blaming

_FOUND = "found"
_LOOK_FOR = f"import sys, importlib.metadata as m; m.version(sys.argv[1]); print({_FOUND!r})"


class InstalledEngine(NamedTuple):
    title: str
    script: WorkloadScript
    python: str


def find_engine(name: str | None, python: Path | None) -> InstalledEngine:
    """None is any. Without `python`, ledgerprobe's own is tried first, and then those on the path."""
    able = {each.name: (each, script) for each in installed_profiles() if (script := each.workload_script)}
    if name is not None and name.lower() not in able:
        raise InputError(f"--engine {name}: the engines that can be emulated are {', '.join(able)}")
    wanted = [able[name.lower()]] if name else sorted(able.values(), key=lambda pair: not pair[1].is_default)
    for candidate in [_interpreter(python)] if python else dict.fromkeys(_usual_pythons(list(able))):
        for profile, script in wanted:
            if _has(candidate, profile):
                return InstalledEngine(profile.title, script, candidate)
    titles = " or ".join(profile.title for profile, _ in wanted)
    if python:
        raise InputError(f"--python {python}: has no {titles} installed")
    raise InputError(f"found no {titles} beside ledgerprobe or on the path; give --python with the engine's Python")


def _interpreter(given: Path) -> str:
    """Links are not followed, since a virtual environment's Python is one."""
    given = given.expanduser()
    if not (found := shutil.which(given / "bin/python" if given.is_dir() else given)):
        raise InputError(f"--python {given}: is neither a Python nor a virtual environment")
    return os.path.abspath(found)


def _usual_pythons(commands: list[str]) -> Iterator[str]:
    yield sys.executable
    for program in filter(None, map(shutil.which, ("python3", *commands))):
        # Installers of tools put a link on the path, which leads into the tool's environment.
        for folder in (os.path.dirname(os.path.abspath(program)), os.path.dirname(os.path.realpath(program))):
            if python := shutil.which("python3", path=folder):
                yield python


def _has(python: str, profile: EngineProfile) -> bool:
    with blaming(python):
        command = [python, "-c", _LOOK_FOR, profile.distribution or profile.name]
        return _FOUND.encode() in subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout.split()
