"""The ledger of vLLM's CUDA path, against the device's log and the reference ledger."""

import pytest

from tests.support.helpers import BYTE_COLUMNS, diff, ledgerprobe, report, select, total
from tests.support.ledger_checks import (
    DECODE,
    PREFILL,
    assert_counts_equal_the_devices,
    assert_each_kernel_equals_the_devices,
    budget,
    launches_in,
    layer_of,
)
from tests.support.vllm.cases import CASES, DRAFT_TOKENS, LORA_RANK, for_cases

REFERENCE_OPTIONS = {
    "fp8": ("--weight-dtype", "fp8", "--kv-dtype", "fp8"),
    "drafts": ("--draft-tokens", DRAFT_TOKENS, "--acceptance", 0),
    **dict.fromkeys(("tensor-parallel", "default-all-reduce"), ("--tp", 2)),
}
# What vLLM stores in a layer that the config does not tell of, in bytes.
STORED_BESIDES = {
    "fp8": {"attn_proj": 2 * 4, "mlp_proj": 2 * 4},  # a float32 scale for each product
    "block-fp8": {"attn_proj": 4 * (48 + 32) * 32, "mlp_proj": 4 * (192 + 96) * 32},  # or for each 128 by 128
    "latent": {"routing": 64 * 2},  # the router's bias is in float32
    "hybrid": {"linear_attention": 48 * 2},  # and so are the decay rates
    # For each of 4 experts: float32 biases, and scales padded to the kernel's tiles.
    "gpt-oss": {"moe": 4 * (3 * 2880 * 2 + 2944 * (184 + 96) - 3 * 2880 * 90)},
}


@for_cases()
def test_counts_equal_the_devices(directory):
    assert_counts_equal_the_devices(directory)


@for_cases("dense")
def test_a_short_run_equals_the_devices_log_kernel_by_kernel(directory):
    assert_each_kernel_equals_the_devices(directory)


@for_cases()
def test_every_weight_and_nearly_every_byte_has_a_term(directory, case):
    document = report(directory / "run")
    config = CASES[case].config
    for rank in document["ranks"]:
        layers = config.get("text_config", config)["num_hidden_layers"]
        assert [layer["share"] for layer in rank["weights_seen"]] == [1] * layers
    assert total(select(document["rows"], "other")) < 0.01 * total(document["rows"])
    assert not {*BYTE_COLUMNS, "flops"} & set(document["totals"]["partial"])
    assert document["run"]["emulated"]
    assert {check["holds"] for check in document["checks"]} == {True}
    assert not [warning for warning in document["warnings"] if "speculative" not in warning]


@for_cases()
@pytest.mark.parametrize("size", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_each_layers_weights_and_flops_equal_the_references(directory, case, size):
    live = [row for row in budget(directory / "run", *size) if "lora" not in row["terms"]]
    reference = budget(directory / "model", *size, *REFERENCE_OPTIONS.get(case, ()))
    last = max(row["layer"] or 0 for row in reference)
    # The first layer may be fused with the embedding, and an unfused add counts in the layer that it ends.
    for layer in range(1, last + 1):
        ours, theirs = select(live, layer=layer), select(reference, layer=layer)
        assert total(ours, "flops") == total(theirs, "flops")
        besides = sum(size for term, size in STORED_BESIDES.get(case, {}).items() if select(theirs, term))
        if case == "gpt-oss" and size is PREFILL:  # 100 tokens choose all 32 experts, all but certainly
            besides = pytest.approx(8 * besides, rel=1e-5)
        assert total(ours, "weight_bytes") - total(theirs, "weight_bytes") == besides
    if case != "drafts":  # whose head also scores the drafts
        assert total(live, "flops") == total(reference, "flops")


@for_cases()
def test_the_embedding_reads_one_row_for_each_token(directory, case):
    config = CASES[case].config
    row_bytes = 2 * config.get("text_config", config)["hidden_size"]
    document = report(directory / "run", "--rank", 0, "--phase", "decode")
    (steps,), lookups = document["phases"], [row for row in document["rows"] if row["terms"][0] == "embedding"]
    fused_norms = steps["steps"] * len(select(lookups, "norm"))
    assert total(lookups, "weight_bytes") == (steps["padded_tokens"] + fused_norms) * row_bytes


@pytest.mark.parametrize("compiled", ["dense", "breakable"])
def test_attention_that_splits_at_some_sizes_is_not_called_unfused(stored, compiled):
    changes = diff(stored("eager") / "run", stored(compiled) / "run")["changes"]
    assert changes
    assert "attention" not in [change["term"] for change in select(changes, kind="fusion")]


@for_cases("experts")
def test_one_token_reads_only_its_own_experts(directory):
    experts = select(layer_of(directory, 1), "moe")
    assert total(experts, "weight_bytes") == total(experts, "flops") == 75_497_472
    assert {row["basis"]["weight_bytes"] for row in experts} == {"operands"}
    (many,) = select(layer_of(directory, 1, PREFILL), "moe")
    assert (many["weight_bytes_range"], many["basis"]["weight_bytes"]) == ([75_497_472, 1_207_959_552], "estimated")


@for_cases("dense", "a100", "latent")
def test_attention_moves_its_queries_and_its_output(directory, case):
    elements = 128 * (576 + 512) if case == "latent" else 2 * 4096
    assert total(select(layer_of(directory, 1), "attention"), "activation_bytes") == 2 * elements


@for_cases("fp8")
def test_quantisers_have_their_term_fused_or_not(directory):
    assert [row["terms"] for row in select(launches_in(directory, 1), "quant")] == [
        ["norm", "residual", "quant"],
        ["norm", "rope", "quant"],  # Q, for the FP8 cache
        ["quant"],
        ["norm", "residual", "quant"],
        ["activation", "quant"],
    ]
    assert "no launch was seen: all-reduce\n" in ledgerprobe("report", directory / "run").stdout


@for_cases("block-fp8")
def test_a_quantiser_inside_a_product_is_seen_but_not_called_fused(directory):
    document = report(directory / "run", "--phase", "decode")
    assert {row["terms"][0] for row in select(document["rows"], "quant", layer=1)} == {"attn_proj", "mlp_proj"}
    assert [each["verdict"] for each in document["verdicts"] if each["term"] == "quant"] == ["single_kernel"]


@for_cases("gpt-oss")
def test_hand_written_routing_and_expert_kernels_have_their_terms(directory):
    terms = {row["name"]: row["terms"] for row in launches_in(directory, 1)}
    for name in ("_topk_forward", "_sum_bitmatrix_rows", "_combined_routing_memset", "_combined_routing_compute_pow2"):
        assert terms[name] == ["routing"]
    assert terms["_reduce_grouped"] == ["moe"]


@for_cases("hybrid")
def test_each_recurrent_kernel_has_its_own_state_and_cute_norms_their_operands(directory):
    rows = budget(directory / "run", *DECODE)
    assert total(select(rows, "norm", layer=1), "activation_bytes") >= 2 * 4 * 5120 * 2
    (phase,) = report(directory / "run", "--phase", "decode")["phases"]
    requests = phase["requests"] / phase["steps"]
    convolution, recurrence = (row["kv_bytes"] / requests for row in launches_in(directory, 1) if row["kv_bytes"])
    assert (convolution, recurrence) == pytest.approx((2 * 10240 * 3 * 2, 2 * 48 * 128 * 128 * 4))


@for_cases("lora")
def test_adapters_are_a_term_of_their_own(directory):
    widths = 3 * 4096 + 6144 + 2 * 4096 + 2 * 4096 + 28672 + 14336 + 4096  # of each slice's two matrices
    adapters = select(layer_of(directory, 1), "lora")
    assert total(adapters, "weight_bytes") == total(adapters, "flops") == 2 * LORA_RANK * widths


@for_cases("drafts")
def test_a_drafter_stays_apart_from_the_layers(directory):
    document = report(directory / "run", "--phase", "decode", "--per", "step")
    rows, steps = document["rows"], document["phases"][0]["steps"]
    passes = DRAFT_TOKENS - (DRAFT_TOKENS - 1) * 5 / steps  # the last step of each of five batches drafts once
    draft = select(rows, "draft")
    layer, head = (total(select(rows, **where), "weight_bytes") for where in ({"layer": 1}, {"terms": ["lm_head"]}))
    assert {row["layer"] for row in draft} == {None}
    assert total(draft, "weight_bytes") == pytest.approx(passes * (layer + head + 2 * 2 * 4096 * 4096), rel=0.001)
    # Its one layer is like the model's, and each pass reads that layer's cache.
    assert total(draft, "kv_bytes") == pytest.approx(passes * total(select(rows, layer=1), "kv_bytes"), rel=0.05)


@for_cases("dense")
def test_the_report_says_why_a_prefill_ran_eagerly_and_names_the_last_copy(directory):
    document = report(directory / "run")
    (prefill,) = select(document["launches"], phase="prefill")
    assert (prefill["graph_steps"], prefill["eager_steps"]) == (1, {"more than 16 tokens, the largest graph": 4})
    (copy,) = select(document["rows"], "copy", phase="decode")
    assert (copy["kernels"], copy["copies"]) == (0, select(document["phases"], phase="decode")[0]["steps"])
    assert not any(row["copies"] for row in select(document["rows"], "norm"))


@for_cases("dense", "experts", "hybrid")
def test_a_diff_of_the_same_traffic_leaves_out_only_time(directory):
    document = diff(directory / "run", directory / "run")
    assert document["not_compared"] == ["time: an emulated GPU takes none"]
    assert [step["phase"] for step in document["ranks"][0]["steps"]] == ["decode", "prefill"]
