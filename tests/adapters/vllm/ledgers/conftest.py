"""Each case comes from a stored run, in no time, and from a fresh start of vLLM."""

from functools import cache

import pytest

from tests.support.vllm.production import EVERY_CASE
from tests.support.vllm.starts import start
from tests.support.vllm.store_runs import unpack


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    return cache(lambda name, probed=True: start(EVERY_CASE[name], tmp_path_factory.mktemp(name), probed))


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    return cache(lambda name: unpack(name, EVERY_CASE[name].config, tmp_path_factory.mktemp(name)))
