"""The environment that makes a command's Python processes load the probe."""

import json
import os
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from ledgerprobe.engines import installed_profiles
from ledgerprobe.probe import settings

_BOOT_VARIABLE = "LEDGERPROBE_BOOT"  # read by probe/boot/sitecustomize.py
_INSTALLERS_GROUP = "ledgerprobe.adapters"  # an adapter with no profile names its installers there, by module
_BOOT_DIRECTORY = Path(settings.__file__).with_name("boot")


def unprobed_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != settings.RUN}


def probed_environment(
    run: Path | None, observe: str | None, kernel_timing: bool = False, max_overhead: float | None = None
) -> dict[str, str]:
    """With no `run` the adapters are loaded, and record nothing."""
    installers = {entry.name: entry.value for entry in entry_points(group=_INSTALLERS_GROUP)}
    installers |= {module: place for each in installed_profiles() for module, place in each.installers.items()}
    packages = {"ledgerprobe", *(place.partition(":")[0].partition(".")[0] for place in installers.values())}
    boot = {"adapters": installers, "packages": {name: home for name in sorted(packages) if (home := _home_of(name))}}
    return {
        **unprobed_environment(),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_BOOT_DIRECTORY), os.environ.get("PYTHONPATH")))),
        _BOOT_VARIABLE: json.dumps(boot),
        **({settings.RUN: str(run.resolve())} if run else {}),
        **({settings.OBSERVE: observe} if observe else {}),
        **({settings.KERNEL_TIMING: "1"} if kernel_timing and not settings.times_kernels() else {}),
        **({settings.MAX_OVERHEAD: str(max_overhead)} if max_overhead else {}),
    }


def _home_of(package: str) -> str | None:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        return None
    return str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
