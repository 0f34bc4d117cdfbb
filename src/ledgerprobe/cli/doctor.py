"""`ledgerprobe doctor`"""

import json
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from ledgerprobe import __version__
from ledgerprobe.cli.common import EMULATE, PATH, tell
from ledgerprobe.errors import CheckFailed, InputError, blaming

if TYPE_CHECKING:
    from ledgerprobe.doctor.trials import Check, Python

_STYLES = {"failed": "red", "skipped": "dim"}


@click.command()
@click.option("--python", metavar="PATH", help="The engine's Python.  [default: ours, or else the first on PATH]")
@EMULATE
@click.option("--otlp", metavar="URL", help="A collector to try. OTEL_* variables work too.")
@click.option(
    "-o", "--output", type=PATH, default="ledgerprobe-doctor.json", show_default=True, help="For a bug report."
)
def doctor(python: str | None, emulate: str | None, otlp: str | None, output: Path) -> None:
    """Check the installation, and the probe's figures against other profilers'."""
    from importlib.util import find_spec

    from ledgerprobe.doctor.trials import Python
    from ledgerprobe.emulator.environment import prepare_emulation
    from ledgerprobe.render import terminal

    chosen = shutil.which(python or (sys.executable if find_spec("torch") else "python3"))
    if chosen is None:
        raise InputError(f"{python or 'python3'}: command not found")
    path = str(Path(chosen).absolute())
    emulation = None if emulate is None else prepare_emulation(emulate, [path], tell)
    console, checks = terminal.console(), []
    with TemporaryDirectory() as scratch:
        for check in _checks(Python(path, emulation), otlp, Path(scratch)):
            terminal.say(console, f"{check.outcome:<10}{check.name:<20}{check.detail}", _STYLES.get(check.outcome, ""))
            checks.append(check._asdict())
    document = {"schema": 1, "ledgerprobe": __version__, "platform": platform.platform(), "checks": checks}
    with blaming(output):
        output.write_text(json.dumps(document, indent=2) + "\n")
    if failed := [check["name"] for check in checks if check["outcome"] == "failed"]:
        raise CheckFailed(f"failed: {', '.join(failed)}; {output} has the details for a bug report")
    tell(f"no check failed; {output} has the details")


def _checks(python: "Python", otlp: str | None, scratch: Path) -> Iterator["Check"]:
    from ledgerprobe.doctor import accuracy, installation
    from ledgerprobe.doctor.trials import TaskFailed
    from ledgerprobe.engines import installed_profiles

    hook_points = {each.distribution: dict(each.hook_points) for each in installed_profiles() if each.distribution}
    yield from installation.check_collector(otlp)
    try:
        found = python.run_task("installation", scratch / "installation", [json.dumps(hook_points)])
    except TaskFailed as error:
        yield error.as_check("python")
        return
    for check in installation.check_packages(found):
        yield check._replace(figures=found) if check.name == "torch" else check
    if found["packages"]["torch"] is None:
        return
    for profile in installed_profiles():
        if profile.distribution:
            yield from installation.check_engine(profile, found, python.path, scratch / profile.name)
    yield from accuracy.check_model(python, found, scratch)
