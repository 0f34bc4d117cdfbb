"""Quantised projections, experts, latent attention, state, drafters and encoders, on the stand-in for TensorRT-LLM."""

import pytest

from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.trtllm_cases import DRAFTS, LATENT, PROMPT, ROTATED, STEPS
from tests.support.vllm.tiny_models import (
    EXPERT_SIZE,
    EXPERTS,
    EXPERTS_PER_TOKEN,
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    INTERMEDIATE,
    KV_HEADS,
    LAYERS,
    VOCAB,
)

pytestmark = pytest.mark.engine
PROJECTIONS = HIDDEN * (2 * (HEADS + KV_HEADS) * HEAD_SIZE + 3 * INTERMEDIATE)


@pytest.fixture
def layer_of(ran):
    def rows_of(name, phase="decode", layer=1):
        document = report(ran / name / "run", "--phase", phase, "--layer", layer, "--by", "kernel")
        assert {layer["share"] for layer in document["ranks"][0]["weights_seen"]} == {1}
        return document["rows"]

    return rows_of


def named(rows, operator):
    """In a graph, a launch's name goes on with its kernels."""
    return [row for row in rows if row["name"].partition(" > ")[0] == operator]


@pytest.mark.parametrize(("name", "weight_bytes"), [("FP8", 1), ("FP8_BLOCK_SCALES", 1), ("NVFP4", 0.5 + 1 / 16)])
def test_each_quantised_projection_is_seen_with_all_its_flops(layer_of, name, weight_bytes):
    rows = layer_of(name)
    products = [*select(rows, "attn_proj"), *select(rows, "mlp_proj")]
    assert total(products, "kernels") == 4 * STEPS
    # FP8's scale is found by one kernel and applied by another.
    assert total(select(rows, terms=["quant"]), "kernels") == 4 * STEPS * (2 if name == "FP8" else 1)
    assert total(products, "flops") == STEPS * 2 * PROJECTIONS
    assert total(products, "weight_bytes") == pytest.approx(STEPS * weight_bytes * PROJECTIONS, rel=0.001)


@pytest.mark.parametrize("backend", ["TRTLLM", "DEEPGEMM"])
def test_a_token_is_charged_only_the_experts_that_it_takes(layer_of, backend):
    experts = select(layer_of(backend), "moe")
    scales = 2 * 4  # one block of each stack
    assert total(experts, "weight_bytes") == STEPS * EXPERTS_PER_TOKEN * (3 * HIDDEN * EXPERT_SIZE + scales)
    assert total(experts, "activation_bytes") < STEPS * EXPERTS * 2 * HIDDEN  # and no whole workspace
    activation = 5 * (backend == "TRTLLM")  # DeepGEMM's has only a workspace to tell its size
    assert total(experts, "flops") == STEPS * EXPERTS_PER_TOKEN * EXPERT_SIZE * (6 * HIDDEN + activation)


def test_latent_attention_reads_one_latent_for_each_token_and_no_block_table(layer_of):
    rows, contexts = layer_of("latent"), sum(range(PROMPT + 1, PROMPT + 1 + STEPS))
    assert total(rows, "kv_bytes") == 2 * (LATENT + ROTATED) * (contexts + STEPS)
    pairs, rotation = contexts * 2 * HEADS * (2 * LATENT + ROTATED), STEPS * 3 * (HEADS + 1) * ROTATED
    assert total(select(rows, "rope"), "flops") == pairs + rotation
    (rope,) = named(rows, "trtllm::mla_rope_generation")
    assert rope["activation_bytes"] == STEPS * 2 * (2 * HEADS * ROTATED + LATENT + ROTATED)


def test_latent_attention_has_the_projections_of_its_plan(layer_of, engines, tmp_path):
    (tmp_path / "options.yaml").write_text("cuda_graph_config: null")
    model = engines["latent"]["model"]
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
    assert load["activation_bytes"] == 2 * PROMPT * (LATENT + ROTATED)


def test_a_recurrent_layer_reads_and_writes_each_requests_state_and_not_the_whole_pool(layer_of):
    state = 2 * HIDDEN * (3 + 16)
    assert total(layer_of("hybrid", layer=2), "kv_bytes") == STEPS * 2 * state
    assert total(select(layer_of("hybrid", layer=2), "linear_attention"), "kv_bytes") == STEPS * 2 * state
    assert select(layer_of("hybrid", layer=1), "attention")


# MTP's first pass takes all of a step's tokens. A draft model's takes a prompt's, or else one of each request.
@pytest.mark.parametrize(("case", "decoded_rows"), [("MTP", 45 + 15), ("draft model", 15 + 15)])
def test_a_drafters_passes_are_counted_apart_from_the_layers(ran, case, decoded_rows):
    rows = report(ran / case / "run", "--phase", "decode")["rows"]
    drafted = select(rows, "draft")
    projections = [*select(drafted, "attn_proj"), *select(drafted, "mlp_proj")]
    assert total(projections, "weight_bytes") == 8 * DRAFTS * 2 * PROJECTIONS
    assert total(projections, "flops") == decoded_rows * 2 * PROJECTIONS
    assert total(select(drafted, "lm_head"), "flops") == DRAFTS * 15 * 2 * HIDDEN * VOCAB
    context = report(ran / case / "run", "--phase", "decode")["phases"][0]["context_tokens"]
    assert total(drafted, "kv_bytes") == 2 * 2 * KV_HEADS * HEAD_SIZE * (DRAFTS * context + decoded_rows)
    assert {row["layer"] for row in drafted} == {None}
    assert {row["layer"] for row in rows} == {None, *range(LAYERS)}
    assert total(select(rows, terms=["lm_head"]), "weight_bytes") == 8 * 2 * HIDDEN * VOCAB


@pytest.mark.parametrize(("case", "pairs"), [("encode only", 15 + 45 + 210 + 3 * 6), ("bert", 25 + 81 + 400 + 3 * 9)])
def test_a_model_that_generates_nothing_has_a_ledger_with_no_cache(ran, case, pairs):
    document = report(ran / case / "run", "--layer", 1)
    assert [(phase["phase"], phase["steps"], phase["tokens"]) for phase in document["phases"]] == [("prefill", 3, 43)]
    assert {check["holds"] for check in document["checks"]} == {True}
    assert total(select(document["rows"], "attention"), "flops") == pairs * 4 * HEADS * HEAD_SIZE
    assert (document["totals"]["kv_bytes"], document["totals"]["weight_bytes"]) == (
        0,
        3 * 2 * (PROJECTIONS + 2 * HIDDEN),
    )
