"""Asks ledgerprobe's commands, as a user's script would."""

import json
import subprocess
from pathlib import Path
from typing import Any

from atlas.starts import LEDGERPROBE, ROOT


def run_ledgerprobe(*arguments: object) -> str:
    command = [str(LEDGERPROBE), *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def answer(verb: str, *arguments: object) -> Any:
    return json.loads(run_ledgerprobe(verb, *arguments, "--format", "json"))


def budget(source: Path | str, phase: str, batch: int, context: int, *options: object) -> Any:
    return answer("budget", source, "--phase", phase, "--batch", batch, "--context", context, "--by", "term", *options)
