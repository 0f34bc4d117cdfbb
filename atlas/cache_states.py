"""Starts a model with every cache empty, and then again."""

import tempfile
from pathlib import Path

from atlas.entries import AT_FULL_DEPTH, entry
from atlas.starts import RUNS, Start

COLD_AND_WARM = [AT_FULL_DEPTH[entry("llama-3-8b", engine)] for engine in ("vllm", "sglang")]


def runs_of(start: Start) -> list[Path]:
    return [start.run.with_name(f"{start.run.name}-{state}") for state in ("cold", "warm")]


def record_cold_and_warm(start: Start) -> None:
    with tempfile.TemporaryDirectory(dir=RUNS) as caches:
        for run in runs_of(start):
            start.record(run, LEDGERPROBE_EMULATOR_HOME=caches)
