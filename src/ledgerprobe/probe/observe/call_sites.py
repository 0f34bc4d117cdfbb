"""Finds the lines of code that made a launch. They are read once for each distinct launch, and then looked up."""

import hashlib
import sys
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from ledgerprobe.probe.observe.direct import inductor
from ledgerprobe.probe.observe.signatures import Signature
from ledgerprobe.store.records.program import CallSite, SourceLine

_LINES_KEPT = 6  # of a stack, from the innermost
_MOST_SITES = 20_000
# These packages only carry a call from the engine's code to the device.
_CARRIERS = frozenset({"torch", "triton", "tvm_ffi", *sys.stdlib_module_names})
_OURS = "ledgerprobe"  # Adapters' packages begin with it too.


class CallSites:
    """It reads no frame's variables, which would keep the engine's tensors alive."""

    def __init__(self) -> None:
        self.on_new: Callable[[CallSite], None] = lambda _: None
        self._paths: dict[int, str | None] = {}  # by a code object's id; None for code that is passed over
        self._codes: dict[int, CodeType] = {}  # keeps those ids from being used again
        self._generated: set[int] = set()
        self._located: dict[tuple[Any, ...], Signature] = {}
        self._sites: dict[str, CallSite] = {}

    def locate(self, launched: Signature) -> Signature:
        """The same signature, with the site of the call that is under way."""
        # This runs for each of a start-up's 100,000 launches. An instruction's offset is cheaper than its line.
        paths, stack, wanted = self._paths, list[Any](), _LINES_KEPT
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and wanted:
            code = id(frame.f_code)
            if code not in paths:
                self._meet(frame)
            if paths[code]:
                stack += (code, frame.f_lasti)
                wanted -= 1
            frame = frame.f_back
        key = (launched, *stack)
        if key not in self._located:
            if not stack or len(self._located) >= _MOST_SITES:
                return launched
            self._located[key] = launched.at(self._site_of(launched, stack))
        return self._located[key]

    def _meet(self, frame: FrameType) -> None:
        code = frame.f_code
        self._codes[id(code)] = code
        if inductor.is_generated(frame.f_globals):
            self._generated.add(id(code))
            self._paths[id(code)] = inductor.path_in_cache(code.co_filename)
        else:
            self._paths[id(code)] = path_in_package(code.co_filename, frame.f_globals)

    def _site_of(self, launched: Signature, stack: list[int]) -> str:
        lines = []
        for number, offset in zip(stack[::2], stack[1::2], strict=True):
            code = self._codes[number]
            function = getattr(code, "co_qualname", code.co_name)  # Python 3.10 has no qualified name.
            path, is_generated = str(self._paths[number]), number in self._generated
            lines.append(SourceLine(path, _line_at(code, offset), function, is_generated))
        operators: tuple[str, ...] = ()
        if launched.kind == "compiled" and lines[0].is_generated and lines[0].line:
            operators = inductor.operators_at(self._codes[stack[0]].co_filename, lines[0].line)
        return self._named(tuple(lines), operators)

    def _named(self, lines: tuple[SourceLine, ...], operators: tuple[str, ...]) -> str:
        """Each rank has generated files of its own. Their names stay out of the id, so ranks' programs stay equal."""
        name = repr([line._replace(path="") if line.is_generated else line for line in lines])
        while True:
            name = hashlib.sha256(name.encode()).hexdigest()[:6]
            site = CallSite(name, lines, operators)
            if name not in self._sites:
                self._sites[name] = site
                self.on_new(site)
            if self._sites[name] == site:
                return name


def path_in_package(filename: str, module: Mapping[str, Any]) -> str | None:
    """Only folders that are part of the module's name are kept, so the path tells nothing of the machine."""
    name = module.get("__name__")
    root = name.partition(".")[0] if isinstance(name, str) else ""
    has_file = filename.endswith(".py")  # Code that was made at run time has none.
    if root in _CARRIERS or root.startswith(_OURS) or not has_file:
        return None
    *folders, file = PurePath(filename).parts
    package = module.get("__package__")
    packages = package.split(".") if package and isinstance(package, str) else []
    if packages and folders[-len(packages) :] == packages:
        return "/".join([*packages, file])
    return file


def _line_at(code: CodeType, offset: int) -> int | None:
    for start, end, line in code.co_lines():
        if start <= offset < end:
            return line
    return None
