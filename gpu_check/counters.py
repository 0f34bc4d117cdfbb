"""Holds the DRAM traffic and the energy that `ledgerprobe run` records against a copy of known size."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_check import TASKS
from gpu_check.timing import is_near
from ledgerprobe.doctor.accuracy import MOVES_NO_BYTES
from ledgerprobe.doctor.trials import Check, Python, TaskFailed, check
from ledgerprobe.render.text import scaled

_TOLERANCE = 0.1


def check_counters(python: Python, directory: Path) -> Iterator[Check]:
    ledgerprobe, run = [python.path, "-m", "ledgerprobe"], str(directory / "run")
    copy = python.run_task("copy", directory, under=[*ledgerprobe, "run", "--no-otlp", "-o", run, "--"], module=TASKS)
    status, output = python.run([*ledgerprobe, "report", run, "--format", "json"], directory)
    if status:
        raise TaskFailed(output)
    report, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    if report["run"]["emulated"]:
        yield from (Check(name, "skipped", f"the copy ran, but {MOVES_NO_BYTES}") for name in ("GPM", "energy"))
    elif report["gpu_counters"]["gpus"]:
        yield from against_the_copy(report["gpu_counters"]["gpus"][0], copy)
    else:
        yield Check("counters", "failed", "the probe did not note the GPU's UUID")


def against_the_copy(gpu: dict[str, Any], copy: dict[str, Any]) -> Iterator[Check]:
    """`gpu` is the report's, and `copy` is the task's own account."""
    comparisons = (
        ("ledger's rate", "ledger_bytes_per_second", copy["bytes_per_second"], "B/s", "the copy's size"),
        ("GPM", "dram_bytes_per_second", copy["bytes_per_second"], "B/s", "the copy's size"),
        ("energy", "watts", copy["watts"], "W", "the gauge of power"),
    )
    for name, key, expected, unit, source in comparisons:
        reported, figures = gpu[key], {"reported": gpu[key], "expected": expected}
        if reported is None:
            yield Check(name, "skipped", gpu["why_unknown"] or "the ledger has no bytes")
        elif expected is None:
            yield Check(name, "measured", f"{scaled(reported, unit)}; {source} could not be read", figures)
        else:
            detail = f"{scaled(reported, unit)} in the report, and {scaled(expected, unit)} by {source}"
            yield check(name, is_near(reported, expected, _TOLERANCE), detail, figures)
