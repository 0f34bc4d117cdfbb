"""Each case comes from a stored run, in no time, and from a fresh start of vLLM."""

import json
import tarfile
from functools import cache

import pytest

from cases import CASES
from starts import start, write_model
from store_runs import STORED


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    return cache(lambda name, probed=True: start(CASES[name], tmp_path_factory.mktemp(name), probed))


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    @cache
    def unpacked(name):
        directory = tmp_path_factory.mktemp(name)
        with tarfile.open(STORED / f"{name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        write_model(directory / "model", CASES[name].config)
        return directory

    return unpacked


@pytest.fixture
def directory(request, source, case):
    """Holds `run`, `model` and the device's counts."""
    return request.getfixturevalue(source)(case)


@pytest.fixture
def device_counts(directory):
    return json.loads((directory / "counts.json").read_text())
