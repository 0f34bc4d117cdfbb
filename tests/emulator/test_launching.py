"""`--emulate` as a command-line option, on commands that start no engine."""

import json
import os
import subprocess

import pytest

from tests.support.helpers import BIN, ROOT, checked_json, ledgerprobe, report
from tests.support.vllm.cases import LLAMA_8B, QWEN3_30B_A3B, Case
from tests.support.vllm.starts import ENVIRONMENT, offline, start, write_model

pytestmark = pytest.mark.slow
HOME = {"LEDGERPROBE_EMULATOR_HOME": ENVIRONMENT["LEDGERPROBE_EMULATOR_HOME"]}
DESCRIBE = """
import ctypes, json, os
cuda, nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
name, count, known, major = ctypes.create_string_buffer(96), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
cuda.cuDeviceGetName(name, 96, 0), cuda.cuDeviceGetCount(ctypes.byref(count))
cuda.cuDeviceGetAttribute(ctypes.byref(major), 75, 0), nvml.nvmlDeviceGetCount_v2(ctypes.byref(known))
print(json.dumps([name.value.decode(), major.value, count.value, known.value, dict(os.environ)]))
"""


def describe(tmp_path, option, env=None):
    command = ("run", "--emulate", option, "-o", tmp_path / "run", "--", BIN / "python", "-c", DESCRIBE)
    return json.loads(ledgerprobe(*command, env=HOME | (env or {})).stdout)


@pytest.mark.parametrize(
    ("option", "seen"),
    [
        ("A100", ["NVIDIA A100-SXM4-80GB", 8, 1, 1]),
        ("l20", ["NVIDIA L20", 8, 1, 1]),
        ("L40S:4", ["NVIDIA L40S", 8, 4, 4]),
        ("h100: 2", ["NVIDIA H100 80GB HBM3", 9, 2, 2]),
        ("H200:8", ["NVIDIA H200", 9, 8, 8]),
        ("B200", ["NVIDIA B200", 10, 1, 1]),
    ],
)
def test_the_command_sees_the_gpus_that_were_asked_for(tmp_path, option, seen):
    assert describe(tmp_path, option, {"CUDA_VISIBLE_DEVICES": ""})[:4] == seen


def test_a_real_driver_is_not_loaded_and_the_users_caches_are_not_named(tmp_path):
    (tmp_path / "driver.c").write_text("#include <unistd.h>\n__attribute__((constructor)) void load() { _exit(7); }")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "driver.c", "-o", name], cwd=tmp_path, check=True)
    caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR")
    users = {"LD_LIBRARY_PATH": tmp_path, "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": 1} | dict.fromkeys(caches, "/users")
    *_, environment = describe(tmp_path, "H100", users)
    assert "/users" not in environment.values()
    assert "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE" not in environment


@pytest.mark.parametrize(
    ("options", "env", "cause"),
    [
        (["--emulate", "T4"], {}, "the GPUs that can be emulated are A100, L20"),
        (["--emulate", ""], {}, "the GPUs that can be emulated"),
        (["--emulate", "H100:0"], {}, "a whole number from 1 to 64"),
        (
            ["--emulate", "H100"],
            {"CXX": "no-such-compiler"},
            "needs a C++ compiler with binutils, and found no no-such",
        ),
        (["--emulate", "H100"], {"CXX": "false"}, "could not build the emulated GPU"),
        (["--emulate", "H100"], {"LEDGERPROBE_EMULATOR_HOME": os.devnull}, "set LEDGERPROBE_EMULATOR_HOME"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_run(tmp_path, options, env, cause):
    environment = {"LEDGERPROBE_EMULATOR_HOME": tmp_path / "home", **env}
    done = ledgerprobe("run", *options, "-o", tmp_path / "run", "--", "true", env=environment, status=2)
    (line,) = (line for line in done.stderr.splitlines() if "done once" not in line)
    assert cause in line
    assert not (tmp_path / "run").exists()


@pytest.mark.engine
@pytest.mark.matrix
def test_the_default_experts_need_a_download_and_the_error_names_the_way_round(tmp_path):
    with pytest.raises(AssertionError, match=r"FlashInfer's expert kernels could not start.*--moe-backend triton"):
        start(Case(QWEN3_30B_A3B), tmp_path)


@pytest.mark.engine
@pytest.mark.matrix
def test_cold_and_warm_are_compared_in_full_and_keep_out_of_a_scripts_own_cache(tmp_path):
    write_model(tmp_path / "model", LLAMA_8B)
    script = (ROOT / "examples/without_weights.py").read_text()
    script = script.replace("import sys", "import os, sys; os.environ['TRITON_CACHE_DIR'] = 'own'")
    (tmp_path / "script.py").write_text(script.replace('"max_num_seqs": 32', '"max_num_seqs": 4'))
    command = ("warm-cold", "--emulate", "H100", "-o", "starts", "--repeats", 1, "--format", "json", "--")
    output = offline(tmp_path, "ledgerprobe", *command, "python", "script.py", "model")
    document = checked_json(output[output.index("{") :], "warm-cold")
    (comparison,) = document["comparisons"]
    assert (document["outcome"], comparison["diff"]["not_compared"]) == ("same", ["time: an emulated GPU takes none"])
    cold, warm = (report(tmp_path / "starts" / name)["ranks"][0]["kv_cache_tokens"] for name in ("cold-1", "warm-1"))
    assert cold < warm
    headline = ledgerprobe("diff", tmp_path / "starts/cold-1", tmp_path / "starts/warm-1").stdout
    for verdict in (document["verdict"], " ".join(headline.split())):
        assert f"smaller than the warm one's: {cold:,} tokens against {warm:,}." in verdict
    assert not (tmp_path / "own").exists()
