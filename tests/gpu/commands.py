"""Calls the command line with no install, and with no package that a bare GPU machine lacks."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LEDGERPROBE = (sys.executable, "-m", "ledgerprobe")
IS_EMULATED = "LEDGERPROBE_EMULATED_DEVICE" in os.environ
needs_a_real_gpu = pytest.mark.skipif(IS_EMULATED, reason="needs a real GPU")


def environment(**extra):
    """Without the settings that would send a test's spans somewhere of the developer's."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    path = [str(ROOT / "src"), str(ROOT / "adapters"), *filter(None, [kept.get("PYTHONPATH")])]
    return {**kept, "PYTHONPATH": os.pathsep.join(path), **extra}


def ledgerprobe(*arguments, timeout=1800):
    if missing := [name for name in ("click", "msgspec", "pydemumble", "rich") if not find_spec(name)]:
        pytest.skip(f"reading a run needs {', '.join(missing)}")
    command = [*LEDGERPROBE, *map(str, arguments)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def report(*arguments):
    return json.loads(ledgerprobe("report", *arguments, "--format", "json"))


def rows_of(document, term=None, layer=None):
    return [row for row in document["rows"] if term in (None, *row["terms"]) and layer in (None, row["layer"])]


def total(rows, column):
    return sum(row[column] for row in rows)
