"""Quantised projections, experts and latent attention, on the stand-in for TensorRT-LLM."""

from types import SimpleNamespace

import pytest

from ledgerprobe_trtllm import facts
from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.stand_in_runs import IN_ONE_PROCESS, request, run_stand_in
from tests.support.vllm.tiny_models import (
    CONFIGS,
    EXPERT_SIZE,
    EXPERTS,
    EXPERTS_PER_TOKEN,
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    INTERMEDIATE,
    KV_HEADS,
    write_model,
)

pytestmark = pytest.mark.slow
PROMPT, STEPS = 40, 4  # the prompt takes two chunks
PROJECTIONS = HIDDEN * (2 * (HEADS + KV_HEADS) * HEAD_SIZE + 3 * INTERMEDIATE)
LATENT, ROTATED = 64, 16
DEEPSEEK = {
    **CONFIGS["llama"],
    "model_type": "deepseek_v3",
    "q_lora_rank": 48,
    "kv_lora_rank": LATENT,
    "qk_rope_head_dim": ROTATED,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "first_k_dense_replace": 99,
    "n_routed_experts": 0,
}
ENGINES = {
    "fp8": ({**CONFIGS["qwen3"], "quantization_config": {"quant_algo": "FP8_BLOCK_SCALES"}}, "CUTLASS"),
    "nvfp4": ({**CONFIGS["qwen3"], "quantization_config": {"quant_algo": "NVFP4"}}, "CUTLASS"),
    "TRTLLM": (CONFIGS["moe"], "TRTLLM"),
    "DEEPGEMM": (CONFIGS["moe"], "DEEPGEMM"),
    "latent": (DEEPSEEK, "CUTLASS"),
}


@pytest.fixture(scope="module")
def layer_of(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    engines = [
        {"model": write_model(name, home, config), "moe_config": {"backend": backend}}
        for name, (config, backend) in ENGINES.items()
    ]
    run = run_stand_in(home, [{**e, "requests": [request(PROMPT, 1 + STEPS)]} for e in engines], env=IN_ONE_PROCESS).run

    def report_of(name, phase="decode"):
        life = 1 + list(ENGINES).index(name)
        document = report(run, "--life", life, "--phase", phase, "--layer", 1, "--by", "kernel")
        assert {layer["share"] for layer in document["ranks"][0]["weights_seen"]} == {1}
        assert not select(document["rows"], "other")
        assert {check["holds"] for check in document["checks"]} == {True}
        return document["rows"]

    return report_of


@pytest.mark.parametrize(("name", "weight_bytes"), [("fp8", 1), ("nvfp4", 0.5 + 1 / 16)])
def test_each_quantised_projection_is_seen_with_all_its_flops(layer_of, name, weight_bytes):
    rows = layer_of(name)
    products = [*select(rows, "attn_proj"), *select(rows, "mlp_proj")]
    assert total(products, "kernels") == total(select(rows, terms=["quant"]), "kernels") == 4 * STEPS
    assert total(products, "flops") == STEPS * 2 * PROJECTIONS
    assert total(products, "weight_bytes") == pytest.approx(STEPS * weight_bytes * PROJECTIONS, rel=0.001)


@pytest.mark.parametrize("backend", ["TRTLLM", "DEEPGEMM"])
def test_a_token_is_charged_only_the_experts_that_it_takes(layer_of, backend):
    experts = select(layer_of(backend), "moe")
    scales = 2 * 4  # one block of each stack
    assert total(experts, "weight_bytes") == STEPS * EXPERTS_PER_TOKEN * (3 * HIDDEN * EXPERT_SIZE + scales)
    assert total(experts, "activation_bytes") < STEPS * EXPERTS * 4 * HIDDEN  # and no whole workspace
    activation = 5 * (backend == "TRTLLM")  # DeepGEMM's has only a workspace to tell its size
    assert total(experts, "flops") == STEPS * EXPERTS_PER_TOKEN * EXPERT_SIZE * (6 * HIDDEN + activation)


def test_latent_attention_reads_one_latent_for_each_token_and_no_block_table(layer_of):
    rows, contexts = layer_of("latent"), sum(range(PROMPT + 1, PROMPT + 1 + STEPS))
    assert total(rows, "kv_bytes") == 4 * (LATENT + ROTATED) * (contexts + STEPS)
    pairs, rotation = contexts * 2 * HEADS * (2 * LATENT + ROTATED), STEPS * 3 * (HEADS + 1) * ROTATED
    assert total(select(rows, "rope"), "flops") == pairs + rotation
    (rope,) = select(rows, name="trtllm::mla_rope_generation")
    assert rope["activation_bytes"] == STEPS * 4 * (2 * HEADS * ROTATED + LATENT + ROTATED)


def test_latent_attention_has_the_projections_of_its_plan(layer_of, tmp_path):
    (tmp_path / "options.yaml").write_text("cuda_graph_config: null")
    model = write_model("latent", tmp_path, DEEPSEEK)
    ledgerprobe("import", tmp_path / "options.yaml", "--model", model, "-o", tmp_path / "plan")
    planned = select(report(tmp_path / "plan", "--layer", 1, "--by", "kernel")["rows"], "attn_proj")
    ran = select(layer_of("latent"), "attn_proj")
    for column in ("kernels", "weight_bytes", "activation_bytes", "flops"):
        assert [row[column] for row in ran] == [STEPS * row[column] for row in planned]


def test_latent_attention_loads_its_cache_only_for_a_prompts_later_chunk(layer_of):
    rows = layer_of("latent", "prefill")
    launches = {row["name"]: row["kernels"] for row in rows}
    assert launches["trtllm::mla_rope_append_paged_kv_assign_q"] == launches["trtllm::load_paged_kv_cache_for_mla"] == 1
    (load,) = select(rows, name="trtllm::load_paged_kv_cache_for_mla")
    assert load["activation_bytes"] == 4 * PROMPT * (LATENT + ROTATED)


@pytest.mark.parametrize(("use_dp", "ep_size"), [(False, 1), (False, 4), (True, 1), (True, 4), (True, 32)])
def test_the_ranks_experts_together_do_the_work_of_every_token(use_dp, ep_size):
    ranks, width, top_k = max(ep_size, 4), 768, 8
    module = SimpleNamespace(
        _parameters={"w2_weight": None},
        routing_method=SimpleNamespace(experts_per_token=top_k),
        num_experts=128,
        hidden_size=2048,
        intermediate_size=width,
        tp_size=ranks // ep_size,
        ep_size=ep_size,
        parallel_size=ranks,
        use_dp=use_dp,
    )
    (layer,) = facts.expert_layers(SimpleNamespace(named_modules=lambda: [("experts", module)]))
    assert layer.per_token <= layer.experts
    assert layer.held_experts == 128 // ep_size
    tokens = ranks if use_dp else 1  # where each rank's step has one
    rows = layer.replicas * layer.per_token * layer.held_experts / layer.experts
    assert ranks * rows * layer.width == tokens * top_k * width
