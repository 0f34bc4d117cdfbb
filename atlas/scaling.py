"""Holds a ledger that was scaled from a few layers against that of the whole model."""

from pathlib import Path
from typing import Any

from atlas.commands import answer
from atlas.ledgers import FIGURES


def differences(scaled: Path, whole: Path) -> list[str]:
    """Over the whole workload, in each phase, layer and term."""
    ours, theirs = _figures(scaled), _figures(whole)
    return [
        f"{place}: {ours.get(place)} against {theirs.get(place)}"
        for place in ours | theirs
        if ours.get(place) != theirs.get(place)
    ]


def _figures(run: Path) -> dict[Any, int | None]:
    return {
        (row["phase"], row["layer"], *row["terms"], name): row[name]
        for row in answer("report", run)["rows"]
        for name in FIGURES
        # Some of the tables that input preparation moves are as large as the KV cache has slots.
        if (row["terms"], name) != (["input_prep"], "activation_bytes")
    }
