"""`python -m sglang.launch_server` with SmolLM2-135M-Instruct, on the emulated GPU."""

import json

import pytest
from huggingface_hub import snapshot_download

from ledgerprobe.emulator.caches import compile_caches
from ledgerprobe.launcher.server import server_of
from tests.support.helpers import BIN, ROOT, checked_json, report, select, total
from tests.support.sglang.starts import ENVIRONMENT, PYTHON
from tests.support.vllm.engine_runs import SMOL
from tests.support.vllm.starts import offline

USE_SERVER = ROOT / "tests/support/use_server.py"
OPTIONS = "--context-length 512 --max-running-requests 2 --cuda-graph-max-bs-prefill 16 --sampling-backend pytorch"


@pytest.fixture(scope="module")
def command():
    model = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    three_layers = ("--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 3}')
    return (
        PYTHON,
        "-m",
        "sglang.launch_server",
        "--model-path",
        model,
        "--host",
        "127.0.0.1",
        *OPTIONS.split(),
        *three_layers,
    )


@pytest.fixture(scope="module")
def used(command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    launcher = ("ledgerprobe", "run", "--emulate", "H100", "-o", "run", "--")
    offline(directory, BIN / "python", USE_SERVER, *launcher, *command, env=ENVIRONMENT)
    return directory


@pytest.mark.parametrize("words", ["python3 -m sglang.launch_server --model-path m", "/opt/bin/sglang serve m"])
def test_the_server_is_known_by_its_command(words):
    assert server_of(words.split(), None).url == "http://127.0.0.1:30000"


@pytest.mark.engine
@pytest.mark.matrix
def test_a_server_that_is_stopped_leaves_its_whole_ledger(used):
    document = report(used / "run")
    assert document["warnings"] == []
    (log,) = (path for path in used.glob("device.*") if "replay" in path.read_text())
    lines = log.read_text().splitlines()
    assert document["totals"]["graph_kernels"] == sum(line.startswith("graph\tkernel") for line in lines) > 0
    # With a grammar, SGLang samples only after the step has returned.
    masks = [row for row in report(used / "run", "--by", "kernel")["rows"] if "bitmask" in row["name"]]
    assert {term for row in masks for term in row["terms"]} == {"sampler"}
    assert total(masks, "kernels") == sum(line.startswith("direct\tkernel") and "bitmask" in line for line in lines)


@pytest.mark.engine
@pytest.mark.matrix
def test_attach_profiles_it_whether_or_not_the_step_limit_is_reached(used):
    assert [status for status, _ in json.loads((used / "attaches.json").read_text())] == [0, 0]
    whole, cut_short = report(used / "attached"), report(used / "cut-short")
    assert (whole["run"]["engine"], whole["run"]["emulated"], whole["ranks"][0]["layers"]) == ("sglang", True, 3)
    assert whole["totals"]["graph_kernels"] > 0 and whole["totals"]["device_ns"] is None
    assert total(select(whole["phases"], phase="prefill"), "steps") == 3
    assert 0 < total([phase for phase in cut_short["phases"] if phase["steps"]], "steps") <= 10
    assert "Traceback" not in (used / "output.log").read_text()


@pytest.mark.engine
@pytest.mark.matrix
def test_warm_cold_tells_the_starts_apart_and_leaves_the_users_caches_alone(command, tmp_path):
    (home := tmp_path / "home").mkdir()
    users_caches = {"HOME": home, "XDG_CACHE_HOME": home / ".cache", **dict.fromkeys(compile_caches(), home)}
    trial = ("ledgerprobe", "warm-cold", "--emulate", "H100", "-o", "starts", "--repeats", 1, "--format", "json", "--")
    offline(tmp_path, "sh", "-c", '"$@" >verdict.json', "sh", *trial, *command, env=ENVIRONMENT | users_caches)
    verdict = checked_json((tmp_path / "verdict.json").read_text(), "warm-cold")
    assert [start["ranks"][0]["cache_state"] for start in verdict["starts"]] == ["cold", "warm"]
    assert verdict["outcome"] == "same"
    assert [path for path in home.rglob("*") if path.is_file()] == []
