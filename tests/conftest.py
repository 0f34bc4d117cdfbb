import signal
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support.ledger_checks", "tests.support.scripted_times")

# A shell starts background jobs with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

TESTS = Path(__file__).parent
# These import packages that come with vLLM. Their tests are all `engine` or `slow`, so `make test-engines` runs them.
NEED_THE_ENGINES_PACKAGES = (
    "tests/adapters/vllm/cpu/test_cpu_platform.py",
    "tests/model/test_parameter_counts.py",
    "tests/model/test_quantised_modules.py",
    "tests/probe/observe/test_tvm_ffi.py",
)
ENGINES_PACKAGES = ("flashinfer", "sglang", "transformers", "tvm_ffi", "vllm")


def pytest_addoption(parser):
    parser.addoption("--without-engines", action="store_true", help="collect only what imports no engine's packages")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--without-engines") and any(map(collection_path.match, NEED_THE_ENGINES_PACKAGES)):
        return True
    # A GPU machine may lack the packages that the other tests import.
    if config.getoption("markexpr") == "gpu" and collection_path.parent == TESTS and collection_path.name != "gpu":
        return True
    return None  # False would overrule --ignore


def pytest_collection_finish(session):
    """Where an engine is installed, nothing else would show that `make test` has come to need it."""
    imported = [name for name in ENGINES_PACKAGES if name in sys.modules]
    if imported and session.config.getoption("--without-engines"):
        raise pytest.UsageError(f"a test module imports {', '.join(imported)}; list it in tests/conftest.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
