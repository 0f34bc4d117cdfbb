"""store_runs.py [CASE...]: starts vLLM for each case, and keeps its run under stored/. `make stored-runs` calls it."""

import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.helpers import ROOT
from tests.support.vllm.production import EVERY_CASE
from tests.support.vllm.starts import start, write_model

STORED = ROOT / "tests/adapters/vllm/ledgers/stored"


def without_this_machine(line):
    """The cache key's factors hold its paths, and are most of a run's size."""
    record = json.loads(line)
    if worker := record.get("worker"):
        worker["host"] = "host"
    if cache := (record.get("startup") or {}).get("cache"):
        cache |= {"factors": {}, "nearest_key": None, "nearest_changes": []}
    return json.dumps(record, separators=(",", ":"))


def archive_text(archive, name, text):
    member = tarfile.TarInfo(name)
    member.size = len(text.encode())
    archive.addfile(member, io.BytesIO(text.encode()))


def store(name, directory, folder=STORED, files=("counts.json", "steps.json")):
    folder.mkdir(exist_ok=True)
    with tarfile.open(folder / f"{name}.tar.xz", "w:xz") as archive:
        for file in files:
            archive_text(archive, file, (directory / file).read_text())
        for path in sorted((directory / "run").iterdir()):
            lines = map(without_this_machine, path.read_text().splitlines())
            archive_text(archive, f"run/{path.name}", "".join(f"{line}\n" for line in lines))


def unpack(name, config, directory, folder=STORED):
    with tarfile.open(folder / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    write_model(directory / "model", config)
    return directory


if __name__ == "__main__":
    for case in sys.argv[1:] or EVERY_CASE:
        with tempfile.TemporaryDirectory() as scratch:
            store(case, start(EVERY_CASE[case], Path(scratch)))
