"""Calls `explain`, and holds what it says against arithmetic and against the source that it points to."""

import ast
import re
import subprocess
import tarfile
from functools import cache
from pathlib import Path

from ledgerprobe.store.reader import read_run
from tests.support.engine_releases import python_of
from tests.support.helpers import ROOT, checked_json, ledgerprobe
from tests.support.vllm.starts import ENVIRONMENT

COLUMN_OF_ROLE = {"weight": "weight_bytes", "activation": "activation_bytes", "kv": "kv_bytes"}


def explain(*arguments):
    return checked_json(ledgerprobe("explain", *arguments, "--format", "json").stdout, "explain")


def upgrade_run(directory, release):
    """Three layers of Qwen3-30B-A3B's shape on vLLM 0.35 or 0.36, made by the commands in docs/comparing.md."""
    with tarfile.open(ROOT / f"tests/analysis/upgrade/vllm-{release}.tar.xz") as archive:
        archive.extractall(directory / release, filter="data")
    return directory / release / "run"


def assert_the_manual_shows(page, marker, printed):
    """`marker` is in one block of the page, whose `...` stand for what it leaves out."""
    (block,) = (own for own in (ROOT / "docs" / page).read_text().split("```")[1::2] if marker in own)
    for part in block.split("\n...\n"):
        assert " ".join(part.replace("─", "").split()) in " ".join(printed.replace("─", "").split()), printed


def assert_sums_close(launches):
    for launch in launches:
        for role, column in COLUMN_OF_ROLE.items():
            operands = [own for own in launch["operands"] or () if own["role"] == role]
            parts = [(own["elements_touched"] or 0) * own["element_bytes"] for own in operands]
            parts += [own["count"] * own["bytes_each"] for own in launch["other_bytes"] if own["role"] == role]
            assert abs(sum(parts) - (launch["figures"][column] or 0)) <= 1, launch


@cache
def _packages_of(engine):
    script = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python_of(engine), "-c", script], text=True).strip())


@cache
def _nodes_in(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if hasattr(node, "end_lineno")]


@cache
def _generated_file(name):
    return next(ENVIRONMENT["LEDGERPROBE_EMULATOR_HOME"].glob(f"*/**/{name}"))


def _around(path, line, kinds):
    """A function that Dynamo has rewritten is at its first line, which may be a decorator's."""
    nodes = []
    for node in _nodes_in(path):
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        if isinstance(node, kinds) and first <= line <= node.end_lineno:
            nodes.append(node)
    return nodes


def assert_call_sites_are_in_the_source(run, engine):
    """Returns the launches, other than PyTorch's own, that are named in the statement which is said to make them."""
    log, spelt_out = read_run([run]).ranks[0], set()
    launches = {(own.name, own.kind, own.site) for program in log.programs.values() for own in program.launches}
    for name, kind, site_id in launches:
        if kind in ("node", "graph", "transfer"):
            continue
        site = log.sites[site_id]
        for line in site.lines:
            assert not line.path.startswith("/") and "site-packages" not in line.path
            path = _packages_of(engine) / line.path
            if not line.is_generated and "/" in line.path and not line.function.endswith(">"):
                functions = _around(path, line.line, (ast.FunctionDef, ast.AsyncFunctionDef))
                assert line.function.rpartition(".")[2] in [function.name for function in functions], line
        innermost = site.lines[0]
        path = _generated_file(innermost.path) if innermost.is_generated else _packages_of(engine) / innermost.path
        if kind == "compiled":
            text = path.read_text().split("\n")[innermost.line - 1]
            assert f"{name.removesuffix(' (combo)')}.run(" in text
            # Inductor makes a kernel's name of the same operators.
            in_name = re.fullmatch(r"triton_[a-z]+_fused_(\w+)_\d+", name)
            assert not in_name or any(each.rpartition(".")[2] in in_name[1] for each in site.operators), site
        elif path.exists() and not name.startswith("aten::"):
            statement = ast.unparse(max(_around(path, innermost.line, ast.stmt), key=lambda node: node.lineno))
            if name.rpartition("::")[2] in statement:
                spelt_out.add(name)
    return spelt_out
