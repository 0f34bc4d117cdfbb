"""The atlas's rows as CSV files, and summed for its pages."""

import csv
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from atlas.entries import EVERY_TITLE
from atlas.ledgers import AtlasStep, Row
from ledgerprobe.render.text import scaled

ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
_AROUND_THE_MODEL = ("input_prep", "sampler")  # they follow the traffic, and a plan has neither


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return [{k: int(v) if v.isdecimal() else v or None for k, v in row.items()} for row in csv.DictReader(file)]


class Sum(NamedTuple):
    rows: Sequence[Row]

    def of(self, *names: str) -> int:
        return sum(row[name] or 0 for row in self.rows for name in names)

    def shown(self, *names: str) -> str:
        """With the marks that ledgerprobe's tables use."""
        if all(row[name] is None for row in self.rows for name in names):
            return "-"

        def is_(what: str) -> bool:
            return any(name in (row[what] or "").split() for row in self.rows for name in names)

        figure = scaled(self.of(*names), "B") if names[0].endswith("bytes") else f"{self.of(*names):,}"
        return "~" * is_("estimated") + figure + "+" * is_("partial")


class AtlasEntry:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows, self.facts = rows, rows[0]
        self.model, self.engine, self.gpu = (self.facts[name] for name in ("model", "engine", "gpu"))
        self.is_predicted = self.facts["source"] == "predicted"
        self.model_title = EVERY_TITLE[self.model] + f", TP {self.facts['tp']}" * (self.facts["tp"] > 1)
        self.engine_title = ENGINES[self.engine] + " (predicted)" * self.is_predicted
        self.terms = list(dict.fromkeys(row["terms"] for row in rows))

    def at(self, step: AtlasStep, terms: str | None = None) -> Sum:
        """Without `terms`, the whole model from the embedding to the head."""
        rows = [row for row in self.rows if (row["phase"], row["batch"], row["context"]) == step]
        return Sum([r for r in rows if (r["terms"] == terms if terms else r["terms"] not in _AROUND_THE_MODEL)])

    @property
    def fused(self) -> list[str]:
        return [terms for terms in self.terms if "+" in terms.removeprefix("draft+")]


def entries_of(rows: Iterable[Row]) -> list[AtlasEntry]:
    """Each model's engines together, and its prediction last."""
    entries = [AtlasEntry(list(own)) for _, own in groupby(rows, lambda row: row["command"])]
    return sorted(
        entries, key=lambda e: (list(EVERY_TITLE).index(e.model), e.gpu == "A100", list(ENGINES).index(e.engine))
    )
