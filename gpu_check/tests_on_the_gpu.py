"""Runs the `gpu` tests that need no engine."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from ledgerprobe.doctor.trials import Check, Python, TaskFailed

_TESTS = Path(__file__).parents[1] / "tests/gpu"
_CHOSEN = "gpu and not engine and not slow"  # The slow one is doctor, which has just run.


def check_tests(python: Python, directory: Path) -> Iterator[Check]:
    if find_spec("pytest") is None:
        yield Check("gpu tests", "skipped", "pytest is not installed")
        return
    directory.mkdir()
    results = directory / "results.xml"
    options = ["-m", _CHOSEN, "-p", "no:cacheprovider", f"--basetemp={directory / 'runs'}", f"--junitxml={results}"]
    _, output = python.run([python.path, "-m", "pytest", str(_TESTS), *options], directory)
    cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    if not cases:
        raise TaskFailed(output)
    yield from map(_check_of, cases)
    yield Check("engines' tests", "skipped", "they need an engine and a model; `pytest -m gpu` runs them")


def _check_of(case: ElementTree.Element) -> Check:
    name = case.get("name", "").removeprefix("test_").replace("_", " ")
    for part in case:
        cause = part.get("message", "").partition("\n")[0]
        if part.tag in ("failure", "error"):
            return Check("gpu test", "failed", f"{name}: {cause}", {"output": (part.text or "").splitlines()[-40:]})
        if part.tag == "skipped":
            return Check("gpu test", "skipped", f"{name}: {cause}")
    return Check("gpu test", "ok", name)
