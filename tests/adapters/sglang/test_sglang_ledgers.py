"""The ledger of SGLang's CUDA path, against the device's log and the reference ledger."""

import pytest

from tests.support.helpers import BYTE_COLUMNS, report, select, total
from tests.support.ledger_checks import (
    DECODE,
    assert_counts_equal_the_devices,
    assert_each_kernel_equals_the_devices,
    budget,
    launches_in,
    layer_of,
)
from tests.support.sglang.cases import CASES, for_cases
from tests.support.sglang.starts import SETTINGS_BY_RELEASE

REFERENCE_OPTIONS = {"fp8": ("--weight-dtype", "fp8", "--kv-dtype", "fp8"), "tensor-parallel": ("--tp", 2)}
# What SGLang stores in a layer that the config does not tell of, in bytes.
STORED_BESIDES = {
    "fp8": {"attn_proj": 4 * (6144 + 4096), "mlp_proj": 4 * (24576 + 4096)},  # a float32 scale for each output
    "latent": {"routing": 64 * 2},  # the router's bias is in float32
    # For each of 4 experts: float32 biases, and matrices and scales that are padded to the kernel's tiles.
    "gpt-oss": {"moe": 4 * (3 * 2880 * 2 + 5888 * (1472 + 768) + 2944 * (184 + 96) - 3 * 2880 * (1440 + 90))},
}
NEVER_READ = {"gpt-oss": ["w13_weight_scale", "w2_weight_scale"]}  # it keeps them after it has laid out copies
PREFILL = ("--batch", 1, "--context", 112, "--phase", "prefill")  # which fills a graph; padded rows choose experts too


def attention_backend_of(directory):
    """The one that the case was started with on this run's release."""
    release = report(directory / "run")["run"]["engine_version"]
    return SETTINGS_BY_RELEASE.get(release, {}).get("attention_backend", "fa3")


@for_cases()
def test_counts_equal_the_devices(directory):
    assert_counts_equal_the_devices(directory)


@for_cases("dense")
def test_a_short_run_equals_the_devices_log_kernel_by_kernel(directory):
    assert_each_kernel_equals_the_devices(directory)


@for_cases()
def test_every_weight_and_nearly_every_byte_has_a_term(directory, case):
    document, config = report(directory / "run"), CASES[case].config
    for rank in document["ranks"]:
        unseen = [sorted(name.rpartition(".")[2] for name in layer["unseen"]) for layer in rank["weights_seen"]]
        assert unseen == [NEVER_READ.get(case, [])] * config["num_hidden_layers"]
    assert total(select(document["rows"], "other")) < 0.01 * total(document["rows"])
    assert not {*BYTE_COLUMNS, "flops"} & set(document["totals"]["partial"])
    assert (document["run"]["engine"], document["run"]["emulated"]) == ("sglang", True)
    # Not even that the engine was killed, which is how `Engine.shutdown` ends it.
    assert ["not seen being read" in warning for warning in document["warnings"]] == [True] * (case in NEVER_READ)


@for_cases()
@pytest.mark.parametrize("size", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_each_layers_weights_cache_and_flops_equal_the_references(directory, case, size):
    live, reference = (
        budget(directory / "run", *size),
        budget(directory / "model", *size, *REFERENCE_OPTIONS.get(case, ())),
    )
    # The first layer has no residual to add to its first norm.
    for layer in range(1, max(row["layer"] or 0 for row in reference) + 1):
        ours, theirs = select(live, layer=layer), select(reference, layer=layer)
        for column in ("flops", "kv_bytes"):
            assert total(ours, column) == total(theirs, column)
        besides = sum(size for term, size in STORED_BESIDES.get(case, {}).items() if select(theirs, term))
        if case == "gpt-oss" and size is PREFILL:  # its tokens choose all 32 experts, all but certainly
            besides = pytest.approx(8 * besides, rel=1e-5)
        assert total(ours, "weight_bytes") - total(theirs, "weight_bytes") == besides
    assert total(live, "flops") == total(reference, "flops")


@for_cases()
def test_the_embedding_reads_one_row_for_each_token(directory, case):
    document = report(directory / "run", "--rank", 0, "--phase", "decode")
    rows = document["phases"][0]["padded_tokens"]
    hidden = CASES[case].config["hidden_size"]
    assert total(select(document["rows"], "embedding"), "weight_bytes") == rows * 2 * hidden


@for_cases("dense", "experts", "eager", "mixed-chunks")
def test_what_the_radix_cache_holds_is_read_and_not_computed(directory, case, answers):
    """SGLang's answers say how much of each prompt it found."""
    assert sum(answer["cached_tokens"] for answer in answers) == (96 if case == "mixed-chunks" else 99)
    computed = sum(answer["prompt_tokens"] - answer["cached_tokens"] + answer["given"] - 1 for answer in answers)
    document = report(directory / "run")
    assert total(document["phases"], "tokens") == computed
    token_bytes = 2 * CASES[case].config["num_key_value_heads"] * 128 * 2
    assert total(select(document["rows"], "kv_write", layer=1), "kv_bytes") == computed * token_bytes
    # Each computed token attends to all before it, whether those were found or not.
    lengths = [(answer["cached_tokens"], answer["prompt_tokens"] + answer["given"] - 1) for answer in answers]
    pairs = sum(sum(range(found + 1, whole + 1)) for found, whole in lengths)
    assert total(select(document["rows"], "attention", layer=1), "flops") == pairs * 4 * 32 * 128


@for_cases("dense")
def test_kernels_called_through_tvm_ffi_have_their_terms_and_operands(directory):
    rows = {tuple(row["terms"]): row for row in layer_of(directory, 1)}
    # RoPE turns Q and K in place, and reads a row of its float32 table and a position.
    assert total([rows["rope",]]) == 2 * 2 * (4096 + 1024) + 4 * 128 + 8
    assert total([rows["activation",]]) == 2 * 3 * 14336
    # Each of Triton's two kernels also reads the request's two offsets, and the first a flag.
    indices = {"fa3": 0, "triton": 4 * (2 + 2 + 1)}[attention_backend_of(directory)]
    assert total([rows["attention",]], "activation_bytes") == 2 * 2 * 4096 + indices
    document = report(directory / "run", "--by", "kernel", "--phase", "decode")
    (direct,) = select(document["rows"], name="tvm_ffi::clamp_position_cuda")  # which no operator wraps
    assert (direct["kernels"], total([direct])) == (
        document["phases"][0]["steps"],
        16 * document["phases"][0]["tokens"],
    )


@for_cases("dense", "full-prefill")
@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_breakable_graphs_leave_out_attention_and_full_ones_do_not(directory, case, phase):
    in_graphs = {row["terms"][0] for row in launches_in(directory, 1, phase) if row["graph_kernels"]}
    assert {"attn_proj", "rope", "mlp_proj"} <= in_graphs
    is_breakable = (case, phase) == ("dense", "prefill")
    assert {"attention", "kv_write"} & in_graphs == (set() if is_breakable else {"attention", "kv_write"})


@for_cases("dense")
def test_the_report_says_how_the_engine_was_set_up_and_why_a_prefill_ran_eagerly(directory):
    document = report(directory / "run")
    (prefill,) = select(document["launches"], phase="prefill")
    assert (prefill["graph_steps"], prefill["eager_steps"]) == (4, {"more than 128 tokens, the largest graph": 3})
    assert not select(document["rows"], "other")
    assert document["ranks"][0]["settings"].items() >= {
        ("cudagraph_mode", "FULL_DECODE_BREAKABLE_PREFILL"),
        ("attention_backend", attention_backend_of(directory)),
        ("overlap_scheduler", "True"),
        ("max_model_len", "4096"),
    }


@for_cases("experts")
def test_one_token_reads_only_its_own_experts(directory):
    experts = select(layer_of(directory, 1), "moe")
    assert total(experts, "weight_bytes") == total(experts, "flops") == 8 * 3 * 2048 * 768 * 2


@for_cases("tensor-parallel")
def test_each_rank_has_two_all_reduces_a_layer(directory):
    rows = report(directory / "run", "--phase", "decode", "--per", "step")["rows"]
    for rank in (0, 1):
        assert total(select(rows, "collective", rank=rank, layer=1), "kernels") == 2
