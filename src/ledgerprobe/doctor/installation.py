"""Checks of what is installed, and of the collector."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ledgerprobe.doctor.engine_trial import try_engine
from ledgerprobe.doctor.trials import Check, check
from ledgerprobe.engines import EngineProfile
from ledgerprobe.telemetry.destinations import destinations

_OLDEST_TORCH = (2, 9)


def check_packages(found: dict[str, Any]) -> Iterator[Check]:
    packages = found["packages"]
    torch = packages["torch"]
    if torch is None:
        yield Check("torch", "failed", "is not in this Python; name the engine's with --python")
        return
    is_recent = tuple(map(int, re.findall(r"\d+", torch)[:2])) >= _OLDEST_TORCH
    yield check("torch", is_recent, f"{torch} on Python {found['python']}" + ", and 2.9 is needed" * (not is_recent))
    if found["gpu"]:
        yield Check("GPU", "ok", f"emulated {found['gpu']}" if found["emulated"] else found["gpu"])
    else:
        yield Check("GPU", "skipped", "none is visible; --emulate H100 checks all that needs no real one")
    lacks = {"cuda-bindings": "graphs will count operators, not kernels", "nvtx": "there will be no NVTX ranges"}
    for name, result in lacks.items():
        yield Check(name, "ok", packages[name]) if packages[name] else Check(name, "skipped", f"absent: {result}")


def check_engine(profile: EngineProfile, found: dict[str, Any], python: str, scratch: Path) -> Iterator[Check]:
    """By a start on the emulated GPU, or where that cannot be had, by its hooks' names."""
    name, engine = str(profile.distribution), found["engines"][profile.distribution]
    if engine["version"] is None:
        yield Check(name, "skipped", "is not installed")
        return
    trial = try_engine(profile, python, scratch)
    if trial.outcome != "skipped":
        yield trial._replace(name=name, detail=f"{engine['version']}; {trial.detail}")
        return
    yield trial
    hooks = engine["hooks"]
    missing = [f"{hook} ({cause})" for hook, cause in hooks.items() if cause]
    detail = f"{engine['version']}; {len(hooks) - len(missing)} of {len(hooks)} hooks found"
    yield check(name, not missing, f"{detail}; missing: {', '.join(missing)}" if missing else detail)


def check_collector(url: str | None) -> Iterator[Check]:
    collectors = destinations(url)
    if not collectors:
        yield Check("collector", "skipped", "none is named, by --otlp or OTEL_* variables")
    for signal, destination in collectors.items():
        from ledgerprobe.telemetry.sender import Sender  # With no collector, OpenTelemetry need not be installed.

        sender = Sender(destination)
        error = sender.send([])  # A request with nothing in it is valid.
        sender.close()
        if error:
            yield Check(f"collector, {signal}", "failed", f"{destination.label}: {error}")
        else:
            warning = f", and warns: {sender.warning}" if sender.warning else ""
            yield Check(f"collector, {signal}", "ok", f"{destination.label} takes OTLP{warning}")
