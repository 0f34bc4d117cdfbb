"""Data-parallel replicas, on two emulated GPUs."""

import shutil

import pytest

from tests.support.helpers import report, select, total
from tests.support.vllm import tiny_models as tiny
from tests.support.vllm.engine_runs import EAGER, MODES

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def replicas(models, gpu_forks, tmp_path_factory):
    """Of a dense model, whose replicas vLLM tells that they are alone. They decode for 8 steps and for 3."""
    engine = {"model": models["llama"], "replicas": [9, 4], **EAGER}
    return gpu_forks.run(tmp_path_factory.mktemp("replicas"), [engine]).run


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


@pytest.mark.matrix
def test_an_idle_replica_of_experts_keeps_in_step_with_passes_in_its_layers(models, gpu_forks, tmp_path):
    engine = {"model": models["moe"], "replicas": [40, 2], "enable_expert_parallel": True, **MODES["compiled"]}
    engine["max_num_seqs"] = 16  # Its graphs must be large enough for the other replica's prompt of 20 tokens.
    document = report(gpu_forks.run(tmp_path, [engine]).run, "--rank", 1, "--phase", "unknown", "--per", "step")
    assert document["phases"][0]["steps"] >= 39
    assert document["launches"][0]["graph_steps"] == document["phases"][0]["steps"]
    projections = 2 * tiny.HIDDEN * 2 * (tiny.HEADS + tiny.KV_HEADS) * tiny.HEAD_SIZE
    for layer in range(tiny.LAYERS):
        assert total(select(document["rows"], "attn_proj", layer=layer), "weight_bytes") == projections
    assert total(select(document["rows"], "input_prep"), "weight_bytes", "kv_bytes") == 0
