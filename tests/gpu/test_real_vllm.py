"""vLLM with real weights on a real GPU. Each has a counterpart on the emulated GPU, or on a CPU."""

import json
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpu.commands import LEDGERPROBE, ROOT, environment, ledgerprobe, needs_a_real_gpu, report, rows_of, total

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
pytestmark = [pytest.mark.gpu, pytest.mark.engine, needs_a_real_gpu, needs_vllm]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATE = (sys.executable, ROOT / "examples/generate.py", SMOL)


def test_vllm_decodes_in_graphs_and_every_weight_is_seen(tmp_path):
    ledgerprobe("run", "-o", tmp_path, "--", *GENERATE)
    document = report(tmp_path, "--phase", "decode")
    (term,) = document["launches"]
    assert term["graph_steps"] == term["steps"] > 0
    assert term["host_launches"] < term["kernels"] / 4
    assert {layer["share"] for layer in document["ranks"][0]["weights_seen"]} == {1}
    assert total(rows_of(document, "attention"), "kv_bytes") > 0
    assert any(row["name"].startswith("triton_") for row in report(tmp_path, "--by", "kernel")["rows"])


@pytest.mark.skipif(not shutil.which("nsys"), reason="needs Nsight Systems")
def test_an_nsight_recording_has_the_ledgers_steps(tmp_path):
    nsys = ["nsys", "profile", "-t", "cuda,nvtx", "--cuda-graph-trace=node", "-o", tmp_path / "recording"]
    command = [*nsys, *LEDGERPROBE, "run", "-o", tmp_path / "run", "--", *GENERATE]
    subprocess.run(command, env=environment(VLLM_ENABLE_V1_MULTIPROCESSING="0"), check=True)
    live, recorded = (report(tmp_path / name, "--phase", "decode") for name in ("run", "recording.nsys-rep"))
    assert recorded["phases"][0]["context_tokens"] == live["phases"][0]["context_tokens"]
    assert recorded["totals"]["graph_kernels"] == live["totals"]["graph_kernels"]


def test_attach_finds_the_kernels_inside_graphs(tmp_path):
    from ledgerprobe.launcher.server import Server

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    vllm = Path(sys.executable).with_name("vllm")
    profiler = json.dumps({"profiler": "torch", "torch_profiler_dir": str(tmp_path / "traces")})
    command = [vllm, "serve", SMOL, "--host", "127.0.0.1", "--port", str(port), "--profiler-config", profiler]
    with subprocess.Popen(command, env=environment(VLLM_NO_USAGE_STATS="1")) as process:
        try:
            while not Server(f"http://127.0.0.1:{port}", None).is_ready():
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(1)
            ledgerprobe("attach", f"127.0.0.1:{port}", "-o", tmp_path / "run", "--send-requests", timeout=600)
        finally:
            process.terminate()
    document = report(tmp_path / "run")
    assert document["ranks"][0]["layers"] == 30
    assert document["totals"]["graph_kernels"] > 0
