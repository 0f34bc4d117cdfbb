"""Data-parallel replicas, and a LoRA adapter."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import tiny_models as tiny
from engine_runs import EAGER
from helpers import report, select, total

QUICK = {**EAGER, "kernel_config": {"enable_jit_warmup": False}}
RANK = 8


@pytest.fixture(scope="module")
def replicas(models, forks, tmp_path_factory):
    """Of a dense model, whose replicas vLLM tells that they are alone. They decode for 8 steps and for 3."""
    # With the second variable set at all, replicas may share a NUMA node.
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_CPU_SIM_MULTI_NUMA": "0"}
    engine = {"model": models["llama"], "replicas": [9, 4], **QUICK}
    return forks.run(tmp_path_factory.mktemp("replicas"), [engine], env=env).run


def test_each_replica_has_a_ledger_of_its_own_traffic(replicas):
    document = report(replicas, "--phase", "decode")
    assert [(phase["rank"], phase["steps"]) for phase in document["phases"]] == [(0, 8), (1, 3)]
    mlp = select(document["rows"], "mlp_proj", layer=2)
    assert [row["weight_bytes"] for row in mlp] == [steps * 3 * tiny.HIDDEN * tiny.INTERMEDIATE * 2 for steps in (8, 3)]
    (tokens,) = select(document["skew"], figure="tokens")
    assert (tokens["across"], tokens["values"]) == ("replicas", [8, 3])
    assert document["warnings"] == []


def test_the_first_replica_knows_that_the_second_is_missing(replicas, tmp_path):
    shutil.copytree(replicas, tmp_path / "run", ignore=shutil.ignore_patterns("rank-1-*"))
    assert "1 of 2 ranks are missing (rank 1)" in report(tmp_path / "run")["warnings"][0]


def test_lora_is_counted_and_named_as_not_attributed(models, forks, tmp_path):
    shapes = {"A": (RANK, tiny.INTERMEDIATE), "B": (tiny.HIDDEN, RANK)}
    weights = {
        f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_{half}.weight": torch.ones(shape)
        for layer in range(tiny.LAYERS)
        for half, shape in shapes.items()
    }
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"r": RANK, "lora_alpha": RANK, "target_modules": ["down_proj"]})
    )
    lora = {"enable_lora": True, "max_lora_rank": RANK, "lora_target_modules": ["down_proj"]}
    engine = {"model": models["llama"], "workload": "single_with_adapter", **lora, **QUICK}
    run = forks.run(tmp_path, [engine], env={"ADAPTER": str(tmp_path)}).run

    document = report(run, "--phase", "decode", "--per", "step", "--layer", 2)
    base, adapter = 3 * tiny.HIDDEN * tiny.INTERMEDIATE, RANK * (tiny.HIDDEN + tiny.INTERMEDIATE)
    assert total(select(document["rows"], "mlp_proj"), "weight_bytes") == (base + adapter) * 2
    assert "LoRA is not attributed" in document["warnings"][0]
