"""The adapter on real TensorRT-LLM, here or in the environment of LEDGERPROBE_TRTLLM_PYTHON."""

import os
import shutil
import sys
from importlib.util import find_spec

import pytest

from tests.gpu.commands import ledgerprobe, needs_a_real_gpu, report, rows_of, total

PYTHON = os.environ.get("LEDGERPROBE_TRTLLM_PYTHON") or (find_spec("tensorrt_llm") and sys.executable)
MODEL, LAYERS, HIDDEN, INTERMEDIATE, CACHED = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 576, 1536, 2 * 3 * 64
SCRIPT = f"""
from tensorrt_llm import LLM, SamplingParams

if __name__ == "__main__":
    with LLM({MODEL!r}, max_batch_size=4, max_seq_len=256, disable_overlap_scheduler=True) as llm:
        llm.generate([list(range(10, 30))], SamplingParams(max_tokens=9, ignore_eos=True))
"""


@pytest.mark.gpu
@pytest.mark.engine
@needs_a_real_gpu
@pytest.mark.skipif(not (PYTHON and shutil.which("nvidia-smi")), reason="needs TensorRT-LLM and a GPU")
def test_a_real_engine_gives_every_layers_weights_and_cache(tmp_path):
    (tmp_path / "generate.py").write_text(SCRIPT)
    ledgerprobe("run", "-o", tmp_path / "run", "--", PYTHON, tmp_path / "generate.py")
    document = report(tmp_path / "run", "--phase", "decode")
    assert [(phase["steps"], phase["context_tokens"]) for phase in document["phases"]] == [(8, sum(range(21, 29)))]
    for layer in range(LAYERS):
        rows = rows_of(document, layer=layer)
        assert total(rows_of(document, "mlp_proj", layer), "weight_bytes") == 8 * 2 * 3 * HIDDEN * INTERMEDIATE
        assert total(rows, "kv_bytes") == 2 * CACHED * (sum(range(21, 29)) + 8)
        assert total(rows, "graph_kernels") > 0
    assert {check["holds"] for check in document["checks"]} == {True}
    assert not [warning for warning in document["warnings"] if "has no" in warning or "turned itself off" in warning]
