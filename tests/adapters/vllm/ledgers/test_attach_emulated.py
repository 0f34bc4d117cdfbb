"""`attach` against a stock `vllm serve` that runs without the probe, on the emulated GPU."""

import json

import pytest
from huggingface_hub import snapshot_download

from tests.support.helpers import BIN, ROOT, free_port, report, select, total
from tests.support.vllm.engine_runs import SMOL
from tests.support.vllm.starts import offline

pytestmark = [pytest.mark.engine, pytest.mark.matrix]
LAYERS, REQUESTS, NEW_TOKENS = 3, 3, 24


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    directory = tmp_path_factory.mktemp("attach")
    model = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    offline(
        *(directory, BIN / "python", ROOT / "tests/support/use_server.py"),
        *("ledgerprobe", "run", "--emulate", "H100", "-o", "run", "--", "env", "-u", "LEDGERPROBE_RUN"),
        *("vllm", "serve", model, "--host", "127.0.0.1", "--port", free_port(), "--load-format", "dummy"),
        *("--max-model-len", 512, "--max-num-seqs", 2, "--hf-overrides", json.dumps({"num_hidden_layers": LAYERS})),
        *("--profiler-config.profiler=torch", f"--profiler-config.torch_profiler_dir={directory / 'traces'}"),
        env={"VLLM_WORKER_MULTIPROC_METHOD": "fork"},
    )
    outcomes = json.loads((directory / "attaches.json").read_text())
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    return directory


def test_attach_finds_the_layers_and_the_kernels_inside_graphs(used):
    document = report(used / "attached")
    assert (document["run"]["engine"], document["ranks"][0]["layers"]) == ("vllm", LAYERS)
    decodes = REQUESTS * (NEW_TOKENS - 1)
    steps = {phase["phase"]: phase["steps"] for phase in document["phases"] if phase["steps"]}
    assert steps == {"prefill": REQUESTS, "decode": decodes}
    (row,) = select(document["rows"], "mlp_proj", phase="decode", layer=1)
    assert (row["kernels"], row["graph_kernels"], row["basis"]["kernels"]) == (2 * decodes, 2 * decodes, "kernels")
    assert select(document["rows"], "other") == select(document["rows"], "gemm") == []


def test_the_run_is_known_as_emulated_and_has_no_time(used):
    document = report(used / "attached")
    assert document["run"]["emulated"]
    assert (
        {row["device_ns"] for row in document["rows"]} == {phase["wall_ns"] for phase in document["phases"]} == {None}
    )


def test_the_profile_ends_at_the_step_limit(used):
    assert 0 < total([phase for phase in report(used / "cut-short")["phases"] if phase["steps"]], "steps") <= 10
