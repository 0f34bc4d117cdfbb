"""Describes Triton launches, Inductor's and hand-written ones, from their arguments and source."""

import ast
import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from ledgerprobe.ledger.program import COMBO, Access
from ledgerprobe.probe.operators import Describe, Described
from ledgerprobe.probe.tensors import has_memory

_WORKSPACES = ("ws_ptr", "semaphores_ptr")
_OUTPUT_NAME = re.compile(r"(out|output|dst)(_|$)")


def _compiled_launch(args: Sequence[Any], _kwargs: Mapping[str, Any], _result: Any) -> Described:
    autotuner, *values = args
    source, meta = autotuner.fn.src, autotuner.inductor_meta
    named = [(n, v) for n, v in zip(autotuner.triton_meta["signature"], values, strict=False) if has_memory(v)]
    name = meta.get("kernel_name", autotuner.fn.__name__)
    code = _digest(source, "".join(str(launcher.config) for launcher in autotuner.launchers))
    if autotuner.custom_kernel:  # hand-written, and called from compiled code
        return name, "triton", code, [(n, v, _accesses(source).get(n) or _guess(n), False) for n, v in named]

    def access(parameter: str) -> Access:
        if parameter.startswith("out_ptr"):
            return "write"
        # An input counts as mutated even when it is written through another parameter, so the source goes first.
        is_mutated = parameter.startswith("in_out_ptr") or parameter in autotuner.mutated_arg_names
        return _accesses(source).get(parameter) or ("mutate" if is_mutated else "read")

    uses = [(n, v, access(n), _is_indirect(source, n)) for n, v in named if not n.startswith(_WORKSPACES)]
    return name + COMBO * ("combo_grid_meta" in meta), "compiled", code, uses


def _bare_launch(args: Sequence[Any], kwargs: Mapping[str, Any], _result: Any) -> Described:
    kernel, *values = args
    configuration = str(getattr(kernel, "best_config", ""))
    while not hasattr(kernel, "src"):  # autotuners and heuristics wrap the function
        kernel = kernel.fn
    named = [*zip(kernel.arg_names, values, strict=False), *kwargs.items()] if not kwargs.get("warmup") else []
    accesses = _accesses(kernel.src)
    uses = [(n, v, accesses.get(n) or _guess(n), False) for n, v in named if has_memory(v)]
    return kernel.__name__, "triton", _digest(kernel.src, configuration), uses


# Inductor's static launcher bypasses Triton's own path. Triton's autotuner runs its trials through `JITFunction.run`.
CALLS: dict[str, Describe] = {
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.run": _compiled_launch,
    "triton.runtime.autotuner:Autotuner.run": _bare_launch,
    "triton.runtime.jit:JITFunction.run": _bare_launch,
}


@cache
def _digest(source: str, configuration: str) -> str:
    return hashlib.sha256((source + configuration).encode()).hexdigest()[:12]


@cache
def _is_indirect(source: str, parameter: str) -> bool:
    """An index that holds a tmpN was itself loaded from memory."""
    indices = re.findall(rf"\b{parameter} \+ (.*?)(?:, |$)", source, re.MULTILINE)
    return bool(indices) and all("tmp" in index for index in indices)


def _guess(parameter: str) -> Access:
    """For a pointer that the kernel only hands to other functions."""
    return "write" if _OUTPUT_NAME.match(parameter) else "read"


@cache
def _accesses(source: str) -> dict[str, Access]:
    """Follows each pointer through assignments to the loads and stores that use it."""
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    bases = {argument.arg: {argument.arg} for argument in function.args.args}

    def pointers(node: ast.AST) -> set[str]:
        match node:
            case ast.Name(name):
                return bases.get(name, set())
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                return pointers(left) | pointers(right)
            case ast.Subscript(value) | ast.Call(ast.Attribute(value, "to")):
                return pointers(value)
            case ast.Call(ast.Attribute(_, "make_block_ptr" | "advance" | "multiple_of"), given, keywords):
                return pointers(given[0] if given else keywords[0].value)
        return set()

    loaded: set[str] = set()
    stored: set[str] = set()
    nodes = (node for node in ast.walk(function) if isinstance(node, ast.Assign | ast.Call))
    for node in sorted(nodes, key=lambda node: node.lineno):
        match node:
            case ast.Assign([ast.Name(name)], value):
                bases[name] = bases.get(name, set()) | pointers(value)
            case ast.Call(ast.Attribute(_, operation), [pointer, *_]):
                if operation == "load" or operation.startswith("atomic_"):
                    loaded |= pointers(pointer)
                if operation == "store" or operation.startswith("atomic_"):
                    stored |= pointers(pointer)
    return {name: "read" if name not in stored else "mutate" if name in loaded else "write" for name in loaded | stored}
