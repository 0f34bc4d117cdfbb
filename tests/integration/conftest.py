"""Engine runs that several test modules share, since a start takes from half a minute to three."""

from contextlib import closing

import pytest

from engine_runs import ON_CPU, SMOL, Forks
from helpers import BIN, checked_json, free_port, ledgerprobe
from tiny_models import CONFIGS, write_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    return {name: write_model(name, parent) for name in CONFIGS}


@pytest.fixture(scope="session")
def forks(tmp_path_factory):
    with closing(Forks(tmp_path_factory.mktemp("forks"))) as started:
        yield started


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """`vllm serve` of a real model under `warm-cold`: the directory, the verdict, and the user's own cache."""
    directory = tmp_path_factory.mktemp("served")
    users_cache = directory / "users-cache"
    users_cache.mkdir()
    serve = [BIN / "vllm", "serve", SMOL, "--dtype", "float32", "--max-model-len", 512, "--api-key", "sk-hunter2"]
    done = ledgerprobe(
        *("warm-cold", "-o", directory / "starts", "--repeats", 1, "--format", "json", "--"),
        *(*serve, "--host", "127.0.0.1", "--port", free_port()),
        env={**ON_CPU, "VLLM_CACHE_ROOT": users_cache, "TORCHINDUCTOR_CACHE_DIR": users_cache},
    )
    return directory / "starts", checked_json(done.stdout, "warm-cold"), users_cache
