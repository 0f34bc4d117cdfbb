"""What this Python has: packages, a GPU, and the places that each adapter hooks."""

import platform
from collections.abc import Sequence
from functools import reduce
from importlib import import_module, metadata
from typing import Any

from ledgerprobe.probe import settings
from ledgerprobe.probe.messages import cause_of

_PACKAGES = ("torch", "triton", "cuda-bindings", "nvtx", "flashinfer-python")


def describe(hook_points: dict[str, dict[str, list[str]]]) -> dict[str, Any]:
    found: dict[str, Any] = {"python": platform.python_version(), "gpu": None, "engines": {}}
    found["emulated"] = settings.is_emulated()
    found["packages"] = {name: _version_of(name) for name in _PACKAGES}
    if found["packages"]["torch"]:
        import torch

        found["gpu"] = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    for distribution, points in hook_points.items():
        version = _version_of(distribution)
        hooks = {name: _why_absent(places) for name, places in points.items()} if version else {}
        found["engines"][distribution] = {"version": version, "hooks": hooks}
    return found


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _why_absent(places: Sequence[str]) -> str | None:
    """None if the hook is in one of the places where versions keep it."""
    causes = []
    for place in places:
        module, _, path = place.partition(":")
        try:
            reduce(getattr, path.split("."), import_module(module))
        except Exception as error:
            causes.append(cause_of(error))
        else:
            return None
    return causes[0]
