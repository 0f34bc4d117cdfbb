"""Shared experts, drafters, encoders, KV transfer and unusual models on stock vLLM, held to arithmetic."""

import json

import pytest

from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.ledger_checks import (
    DECODE,
    assert_counts_equal_the_devices,
    assert_each_kernel_equals_the_devices,
    budget,
)
from tests.support.vllm.production import for_production

EXPERT_FLOPS = 8 * 6 * 2048 * 768  # for each token and layer of Qwen3-30B-A3B


@for_production()
def test_the_ledger_balances_and_has_every_step_and_every_graphs_kernels(directory):
    document = report(directory / "run")
    assert [check for check in document["checks"] if not check["holds"]] == []
    assert {"weights", "flops", "layers", "passes", "device"} <= {check["name"] for check in document["checks"]}
    assert total(select(document["rows"], "other")) < 0.01 * total(document["rows"])
    for rank, logged in enumerate(json.loads((directory / "counts.json").read_text())):
        for column, rows in (("steps", document["phases"]), ("graph_kernels", document["rows"])):
            assert total(select(rows, rank=rank), column) == sum(phase.get(column, 0) for phase in logged.values())


@for_production("connector", "mtp", "eagle3", "granite")
def test_counts_outside_graphs_equal_the_devices_too(directory):
    """The other set-ups use operators whose kernels only `--kernel-timing` counts."""
    assert_counts_equal_the_devices(directory)


@for_production("expert-parallel")
def test_the_replicas_experts_serve_every_token_once(directory):
    document = report(directory / "run")
    # The prompts, and every answer but its last token.
    tokens = (10 + 100 + 30 + 40 + 300 + 20 + 50) + (4 * 11 + 8 + 19 + 4)
    assert total(document["phases"], "tokens") == tokens
    for rank in (0, 1):  # Each holds half of the experts, however few of the requests it has.
        experts = select(document["rows"], "moe", rank=rank)
        assert total(experts, "flops") == tokens * 2 * EXPERT_FLOPS // 2
        assert "estimated" not in {row["basis"].get("flops") for row in experts}


@for_production("expert-parallel")
def test_an_idle_replicas_passes_are_in_its_layers(directory):
    document = report(directory / "run", "--rank", 1, "--phase", "unknown")
    (phase,), rows = document["phases"], document["rows"]
    assert (phase["tokens"], document["totals"]["kv_bytes"]) == (0, 0)
    (projections,) = select(rows, "attn_proj", layer=1)
    assert (projections["weight_bytes"], projections["flops"]) == (phase["steps"] * 2 * 2048 * (5120 + 4096), 0)
    assert total(select(rows, "input_prep"), "weight_bytes") == 0


@for_production("expert-parallel")
def test_dispatch_and_combine_are_collectives_and_no_all_reduce(directory):
    (exchanges,) = select(budget(directory / "run", *DECODE), "collective", layer=1)
    # A token's row, its 8 weights and its 8 choices go out, two of each come in, and the rows return summed.
    assert (exchanges["kernels"], exchanges["activation_bytes"]) == (4, 3 * (2 * 2048 + 8 * 4 + 8 * 4) + 3 * 2 * 2048)
    assert "all-reduce" not in ledgerprobe("report", directory / "run").stdout.lower()


@for_production("connector")
def test_a_connectors_stores_and_loads_are_counted_as_they_happen(directory):
    assert_each_kernel_equals_the_devices(directory)
    rows = report(directory / "run", "--by", "kernel")["rows"]
    stores, loads = (select(rows, "kv_transfer", name=name) for name in ("aten::index", "aten::index_put_"))
    # 12 prompts in 3 layers. Each moves the 576 tokens that fill whole blocks, with 4,096 bytes a token.
    assert (total(stores, "kernels"), total(loads, "kernels")) == (36, 36)
    assert total(stores, "kv_bytes") == total(loads, "kv_bytes") == 36 * 576 * 4096
    assert not select(rows, "draft")


@for_production("offloading")
def test_offloading_moves_each_prompts_blocks_out_and_in(directory):
    transfers = select(report(directory / "run")["rows"], "kv_transfer")
    assert (total(transfers, "copies"), total(transfers, "kv_bytes")) == (2 * 12, 2 * 36 * 576 * 4096)


def drafters(rows, term):
    return select(select(rows, "draft"), term)


@for_production("mtp")
def test_each_of_a_drafters_passes_has_its_own_tokens(directory):
    rows = report(directory / "run", "--phase", "decode", "--per", "step")["rows"]
    # The first pass takes the step's 3 tokens and the second 1, and each asks the head for one.
    assert total(drafters(rows, "moe"), "flops") == (3 + 1) * 8 * 6 * 7168 * 2048
    assert total(drafters(rows, "lm_head"), "flops") == 2 * 2 * 7168 * 49152
    assert 3 * total(drafters(rows, "attn_proj"), "flops") == 4 * total(select(rows, "attn_proj", layer=1), "flops")
    assert {row["layer"] for row in select(rows, "draft")} == {None}


@for_production("eagle3")
@pytest.mark.parametrize(("batch", "context"), [(1, 100), (64, 2000)])
def test_a_budget_scales_the_drafter(directory, batch, context):
    rows = budget(directory / "run", "--batch", batch, "--context", context, "--gpu", "H100")
    assert total(drafters(rows, "attention"), "kv_bytes") == 3 * batch * context * 4096
    assert total(drafters(rows, "mlp_proj"), "flops") == (4 + 1 + 1) * batch * 6 * 4096 * 14336
    assert total(drafters(rows, "mlp_proj"), "weight_bytes") == 3 * 6 * 4096 * 14336
    # With no checkpoint to load a head from, it shares the model's.
    assert total(drafters(rows, "lm_head"), "flops") == 3 * batch * 2 * 4096 * 49152


@for_production("images")
def test_a_vision_tower_is_an_encoder_with_terms_of_its_own(directory):
    rows = report(directory / "run", "--phase", "prefill")["rows"]
    tower, patches = select(rows, "encoder"), 2 * 1024 + 256 + 512
    assert total(select(tower, "attn_proj"), "flops") == 3 * patches * 2 * 4 * 1152 * 1152
    assert total(select(tower, "mlp_proj"), "flops") == 3 * patches * 2 * 2 * 1152 * 4304
    assert total(select(tower, "gemm"), "flops") == 2 * patches // 4 * 2 * 4608 * (4608 + 4096)  # its two mergers
    # The last request's two pictures are taken to be of one size.
    (attention,) = select(tower, "attention")
    assert (attention["flops"], attention["basis"]["flops"]) == (3 * 4 * 1152 * 2 * (1024**2 + 384**2), "estimated")
    assert [row["layer"] for row in select(rows, "lm_head")] == [None]
    assert len({row["flops"] for row in select(rows, "mlp_proj") if row["layer"] is not None}) == 1


@for_production("embedding")
def test_an_embedding_model_attends_both_ways(directory):
    document = report(directory / "run")
    rows = select(document["rows"], layer=1)
    assert total(select(rows, "attention"), "flops") == 4 * 384 * (2 * 100**2 + 10**2 + 20**2 + 70**2)
    assert total(select(rows, "mlp_proj"), "flops") == 300 * 2 * 2 * 384 * 1536
    assert {term for row in rows for term in row["terms"]}.isdisjoint({"gemm", "other", "sampler"})
    assert "cudagraph_mode" not in json.dumps(document["findings"])


@for_production("nemotron-h")
def test_a_layer_that_is_only_an_mlp(directory):
    rows = select(budget(directory / "run", *DECODE), layer=1)
    assert [row["terms"] for row in rows] == [["norm", "residual"], ["mlp_proj"], ["activation"]]
    assert rows[1]["weight_bytes"] == 2 * 2 * 4096 * 21504


@for_production("falcon-h1")
def test_a_layer_with_attention_and_a_recurrence_is_one_layer(directory):
    rows = budget(directory / "run", *DECODE)
    for term in ("attention", "linear_attention"):
        assert [row["layer"] for row in select(rows, term) if row["kv_bytes"]] == [0, 1]
    assert not select(rows, "gemm")


@for_production("granite", "falcon-h1")
def test_scaled_residual_adds_are_seen(directory, case):
    rows = select(report(directory / "run", "--by", "kernel", "--phase", "decode", "--per", "step")["rows"], "residual")
    assert total(rows, "kernels") == 2 * (3 if case == "granite" else 2)
