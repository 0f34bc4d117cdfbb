"""Finds Inductor's C++ kernels, which are called past the dispatcher, and reads their signatures."""

import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ledgerprobe.probe.observe.signatures import Signature, signature
from ledgerprobe.store.records.program import Access

_DEFINITION = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\(.*?'''(.*?)'''\)", re.MULTILINE | re.DOTALL)
_SIGNATURE = re.compile(r'extern "C"\s+void\s+\w+\((.*?)\)\s*\{', re.DOTALL)
_GENERATED_MODULES = "torch._inductor.runtime.compile_tasks."
_ORIGINS = re.compile(r"\s*# .*Source Nodes: .*, Original ATen: \[(.*)\]")
_ANOTHER_CALL = re.compile(r"\.run\(|extern_kernels\.|= torch\.ops\.|^\s*(torch\.ops\.|cpp_fused|def )")


def is_generated(module: Mapping[str, Any]) -> bool:
    """`module` holds its global variables."""
    name = module.get("__name__")
    return isinstance(name, str) and name.startswith(_GENERATED_MODULES)


def path_in_cache(filename: str) -> str:
    """Inductor names a file by a digest, in a folder that is named by two of its letters."""
    path = Path(filename)
    return f"{path.parent.name}/{path.name}" if path.parent.name == path.name[1:3] else path.name


def operators_at(filename: str, line: int) -> tuple[str, ...]:
    """Those that Inductor lists above the call on that line. It lists none for a combo kernel, or a C++ one."""
    try:
        above = Path(filename).read_text(encoding="utf-8").split("\n")[: line - 1]
    except OSError:  # The cache has been cleared since.
        return ()
    for text in reversed(above):
        if origins := _ORIGINS.match(text):
            return tuple(origins[1].replace(",", " ").split())
        if _ANOTHER_CALL.search(text):
            break
    return ()


def compiled_modules() -> list[ModuleType]:
    codecache = sys.modules.get("torch._inductor.codecache")  # absent until something is compiled
    return list(codecache.PyCodeCache.modules) if codecache else []


def kernels_of(modules: Iterable[ModuleType]) -> Iterator[tuple[ModuleType, Signature]]:
    for module in modules:
        for kernel in _kernels_in(module.__file__):
            yield module, kernel


def inductor_kernel_digests(modules: Iterable[ModuleType]) -> tuple[str, ...]:
    """For `CacheEvidence.kernels`, from modules that Inductor generated."""
    return tuple(sorted({str(kernel.code) for _, kernel in kernels_of(modules)}))


@cache
def _kernels_in(path: str) -> list[Signature]:
    return [parse_kernel(name, source) for name, source in _DEFINITION.findall(Path(path).read_text(encoding="utf-8"))]


def parse_kernel(name: str, source: str) -> Signature:
    declared = _SIGNATURE.search(source)
    if declared is None:
        raise ValueError(f"cannot read the signature of the compiled kernel {name}")
    parameters = []
    for declaration in declared[1].split(","):
        parameter = declaration.split()[-1].lstrip("*")
        access: Access = "read" if "const" in declaration else "mutate" if parameter.startswith("in_out") else "write"
        # Loop counters are x0, x1...; an index that holds a tmpN was itself loaded from memory.
        indices = re.findall(rf"\b{parameter}(?:\[| \+ )(.*?)(?:\]|, |;)", source[declared.end() :])
        parameters.append((parameter, access, bool(indices) and all("tmp" in index for index in indices)))
    # Older versions include their header by its path in the cache.
    code = hashlib.sha256(re.sub(r"#include .*", "", source).encode()).hexdigest()[:12]
    return signature(name, "compiled", code, tuple(parameters))
