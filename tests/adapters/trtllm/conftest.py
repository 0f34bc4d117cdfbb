import pytest

from tests.support.stand_in_runs import run_in_turn
from tests.support.trtllm_cases import cases

RELEASES = ["1.4", pytest.param("1.2", marks=pytest.mark.matrix)]


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    return cases(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def ran(tmp_path_factory, engines, release):
    """The folder that has each case's."""
    directory = tmp_path_factory.mktemp("stand-in")
    run_in_turn(directory, engines, release)
    return directory
