"""Builds the native library on first use, against the engine's own CUDA headers."""

import hashlib
import os
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from ledgerprobe.emulator.home import check_ours
from ledgerprobe.emulator.toolkit import Toolkit
from ledgerprobe.errors import InputError

LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")
_DIGEST_FILE = "sha256"
_SOURCES = Path(__file__).with_name("native")
_CALL = re.compile(r"_{0,2}(cu|cuda|cublas|nccl)[A-Z]\w*")
_NOT_SUPPORTED = {"cu": 801, "cuda": 801, "cublas": 15, "nccl": 5}


def built_library(toolkit: Toolkit, home: Path, tell: Callable[[str], None]) -> Path:
    """The folder under `home` that holds the library, under each name by which it is loaded."""
    replaced = toolkit.replaced_libraries()
    inputs = [Path(__file__), *sorted(_SOURCES.iterdir()), toolkit.runtime / "include/cuda.h"]
    sizes = str([path.stat().st_size for path in replaced])
    folder = (
        home / f"library-{hashlib.sha256(b''.join(map(Path.read_bytes, inputs)) + sizes.encode()).hexdigest()[:12]}"
    )
    if _is_intact(folder):
        return folder
    compiler = _compiler()
    if os.path.lexists(folder):
        tell(f"building the emulated GPU again, as {folder} is not as it was built")
    else:
        tell("building the emulated GPU, which is done once")
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        built = _build(compiler, toolkit, replaced, Path(scratch))
        try:
            if os.path.lexists(folder) and not _is_intact(folder):
                folder.rename(Path(scratch, "damaged"))
            built.rename(folder)
        except OSError:
            if not _is_intact(folder):  # or else another command built it meanwhile
                raise
    return folder


def _is_intact(folder: Path) -> bool:
    """Raises InputError if any of it is another user's. The loader searches the folder, so it may hold nothing else."""
    if not os.path.lexists(folder):
        return False
    check_ours(folder)
    try:
        names = os.listdir(folder)
        for name in names:
            check_ours(folder / name)
        return (
            set(names) == {LIBRARY, _DIGEST_FILE, *_OTHER_NAMES}
            and not folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            and all(os.readlink(folder / name) == LIBRARY for name in _OTHER_NAMES)
            and (folder / _DIGEST_FILE).read_bytes() == _digest(folder / LIBRARY)
        )
    except OSError:
        return False


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    for program in (compiler[0], "nm"):
        if not shutil.which(program):
            raise InputError(f"--emulate needs a C++ compiler with binutils, and found no {program}; install g++")
    return compiler


def _build(compiler: list[str], toolkit: Toolkit, replaced: list[Path], scratch: Path) -> Path:
    includes = [f"-I{folder}" for folder in (*toolkit.header_folders, _SOURCES)]
    compile_ = [*compiler, "-std=c++17", "-O1", "-fPIC", *includes, f"-idirafter{toolkit.spare_headers}"]
    _run([*compile_, "-c", *_SOURCES.glob("*.cpp")], scratch)
    objects = sorted(scratch.glob("*.o"))
    answered = _calls_among(_run(["nm", "--defined-only", "--extern-only", *objects], scratch))
    driver_header = _run([*compile_, "-E", "-x", "c++", toolkit.runtime / "include/cuda.h"], scratch)
    wanted = _calls_among(" ".join(re.findall(r"CUresult\s+(\w+)\s*\(", driver_header)))
    wanted |= _calls_among(_run(["nm", "--dynamic", "--defined-only", *replaced], scratch))

    aliases = {call: plain for call in wanted - answered if (plain := _plain_name(call)) in answered}
    # Finding a call by name takes its newest version, so no refusal may stand in front of one that is answered.
    families = {_family(call) for call in answered}
    refused = [call for call in wanted if _family(_plain_name(call)) not in families and call not in answered]
    (scratch / "aliases.ld").write_text("".join(f"{call} = {plain};\n" for call, plain in aliases.items()))
    (scratch / "refusals.cpp").write_text(_refusals(refused))

    folder = scratch / "library"
    folder.mkdir(mode=0o700)
    linking = ["-shared", f"-Wl,-soname,{LIBRARY}", "-Wl,-Bsymbolic", "-ldl", "-o", str(folder / LIBRARY)]
    _run([*compile_, "-O0", "refusals.cpp", *objects, "aliases.ld", *linking], scratch)
    for name in _OTHER_NAMES:
        (folder / name).symlink_to(LIBRARY)
    (folder / _DIGEST_FILE).write_bytes(_digest(folder / LIBRARY))
    return folder


def _calls_among(text: str) -> set[str]:
    return {word for word in re.split(r"[\s@]+", text) if _CALL.fullmatch(word)}


def _plain_name(call: str) -> str:
    """Less the mark of a CuTe wrapper, or of the per-thread default stream."""
    return re.sub(r"^_(?!_)|_pt(ds|sz)$", "", call)


def _family(call: str) -> str:
    return re.sub(r"_v\d$", "", call)


def _refusals(calls: Iterable[str]) -> str:
    """Without these, a call would reach NVIDIA's own library and fail there with no word of why."""
    lines = ['namespace emulator { void refuse(const char*); }\nextern "C" {']
    for call in sorted(calls):
        status = next(_NOT_SUPPORTED[library] for library in _CALL.findall(call))
        lines.append(f'int {call}() {{ emulator::refuse("{_plain_name(call)}"); return {status}; }}')
    return "\n".join([*lines, "}\n"])


def _run(command: list[str | Path], directory: Path) -> str:
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise InputError(f"--emulate: {command[0]} could not build the emulated GPU: {cause}")
    return done.stdout
