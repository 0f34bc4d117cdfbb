"""The schema of every command's JSON: `python -m ledgerprobe.render.schema > docs/schema.json`."""

import json
import re

import msgspec

from ledgerprobe.analysis.results.budget import Budget
from ledgerprobe.analysis.results.diff import Diff, WarmCold
from ledgerprobe.analysis.results.explain import Explain
from ledgerprobe.analysis.results.report import Report
from ledgerprobe.analysis.results.requests import ExplainRequest
from ledgerprobe.analysis.results.size import Size

_NAMES = {"WarmCold": "warm-cold", "FigureFields": "figures"}


def schema_text() -> str:
    documents, definitions = msgspec.json.schema_components(
        [Report, Budget, Size, Diff, WarmCold, Explain, ExplainRequest]
    )
    for definition in definitions.values():
        del definition["title"]
        if "description" in definition:
            definition["description"] = " ".join(definition["description"].split())
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "ledgerprobe's JSON output. Later versions may add keys.",
        "anyOf": documents,
        "$defs": {_name(name): definition for name, definition in definitions.items()},
    }
    return re.sub(r"(?<=#/\$defs/)\w+", lambda found: _name(found[0]), json.dumps(schema, indent=1))


def _name(of_class: str) -> str:
    return _NAMES.get(of_class) or re.sub(r"(?<=.)(?=[A-Z])", "_", of_class).lower()


if __name__ == "__main__":
    print(schema_text())
