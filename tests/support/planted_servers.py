"""Stock servers on the emulated GPU, in which plant_delays.py plants a long prompt, a preemption and a compile."""

import json

from huggingface_hub import snapshot_download

from tests.support.helpers import BIN, ROOT
from tests.support.sglang import starts as sglang
from tests.support.vllm.engine_runs import SMOL
from tests.support.vllm.starts import offline

# Its own nine heads could not be shared between two GPUs.
SHAPE = json.dumps({"num_hidden_layers": 3, "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})


def _plant(directory, gpus, command, env):
    launcher = ("ledgerprobe", "run", "--emulate", gpus, "-o", "run", "--")
    offline(directory, BIN / "python", ROOT / "tests/support/plant_delays.py", *launcher, *command, env=env)
    return directory


def _model():
    return snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def plant_in_vllm(directory, *options, gpus="H100"):
    sizes = "--max-model-len 4000 --max-num-seqs 4 --max-num-batched-tokens 128 --block-size 16"
    command = ("vllm", "serve", _model(), "--host", "127.0.0.1", "--load-format", "dummy", "--hf-overrides", SHAPE)
    command += (*sizes.split(), "--num-gpu-blocks-override", 256, "--enable-prompt-tokens-details", *options)
    return _plant(
        directory, gpus, command, {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_ALLREDUCE_USE_FLASHINFER": 0}
    )


def plant_in_sglang(directory, *options, gpus="H100"):
    sizes = "--context-length 4000 --max-running-requests 4 --chunked-prefill-size 128 --max-total-tokens 4096"
    command = (sglang.PYTHON, "-m", "sglang.launch_server", "--model-path", _model(), "--host", "127.0.0.1")
    command += ("--load-format", "dummy", "--json-model-override-args", SHAPE, "--sampling-backend", "pytorch")
    # It would otherwise admit no more than its cache will hold.
    command += (
        *sizes.split(),
        "--enable-cache-report",
        "--enable-metrics",
        "--schedule-conservativeness",
        "0.1",
        *options,
    )
    return _plant(directory, gpus, command, sglang.ENVIRONMENT)
