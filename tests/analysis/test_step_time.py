"""A config's predicted time, layouts and memory: against sums done by hand, and against what others measured."""

import re

import pytest

from ledgerprobe.emulator.profiles import PROFILES
from ledgerprobe.hardware.gpus import find_gpu
from ledgerprobe.hardware.launch_time import FITTED, ROOFLINE, Demand, launch_ns
from tests.support.helpers import ledgerprobe, select, total
from tests.support.public_models import (
    DEEPSEEK_V3,
    LLAMA_8B,
    LLAMA_70B_FP8,
    QWEN3_06B,
    QWEN3_30B_A3B,
    answer_of,
    dense,
    written,
)

GIB = 2**30
H100 = find_gpu("H100")


@pytest.fixture
def budget(tmp_path):
    def of(config, *options, batch=8, context=1000, gpu="H100"):
        sizes = ("--batch", batch, "--context", context, "--gpu", gpu)
        return answer_of("budget", written(tmp_path, config), *sizes, *options)

    return of


def of_term(document, term, column):
    return total(select(document["rows"], term), column)


def test_a_launch_takes_a_floor_and_the_longer_of_its_bytes_and_flops():
    reading, computing = Demand(weight_bytes=3.35e9, flops=1e9), Demand(weight_bytes=1e6, flops=989e9)
    assert launch_ns(reading, H100, ROOFLINE) == launch_ns(computing, H100, ROOFLINE) == pytest.approx(1e6)
    assert launch_ns(reading, H100) == pytest.approx(FITTED.floor_ns + 1e6 / FITTED.bandwidth_share)
    assert launch_ns(computing, H100) == pytest.approx(FITTED.floor_ns + 1e6 / FITTED.compute_share)
    assert launch_ns(Demand(kernels=3), H100) == 3 * FITTED.floor_ns


def test_a_collective_that_leaves_the_node_goes_at_the_networks_speed():
    inside, across = (Demand("collective", sent_bytes=450e6, ranks=ranks) for ranks in (8, 16))
    assert launch_ns(inside, H100, ROOFLINE) == pytest.approx(1e6)
    assert launch_ns(across, H100, ROOFLINE) == pytest.approx(1e9 * 225e6 / 50e9)


# Microseconds that NVIDIA's aiconfigurator project measured on a B200, on which nothing was fitted.
@pytest.mark.parametrize(
    ("dtype", "rows", "measured"),
    [("bfloat16", 1, 23.8), ("bfloat16", 512, 47.3), ("bfloat16", 8192, 651.9), ("nvfp4", 1, 14.8)],
)
def test_a_product_takes_about_what_was_measured(budget, dtype, rows, measured):
    model = dense(8192, 8192, 1, 64, 1000, num_key_value_heads=64)
    document = budget(model, "--weight-dtype", dtype, batch=rows, context=1, gpu="B200")
    # The MLP is one such product and one of twice its width. A measurement takes in the input's quantisation.
    floors = FITTED.floor_ns * (1 + 3 * (dtype == "nvfp4"))
    assert (of_term(document, "mlp_proj", "device_ns") + floors) / 3000 == pytest.approx(measured, rel=0.3)


@pytest.mark.parametrize("config", [LLAMA_8B, DEEPSEEK_V3])
@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_the_rows_add_up_to_the_step_which_is_slower_than_its_ceilings(budget, config, phase):
    document = budget(config, "--tp", 8, "--phase", phase)
    summary = document["budget"]
    assert {row["basis"]["device_ns"] for row in document["rows"]} == {"predicted"}
    assert total(document["rows"], "device_ns") == pytest.approx(summary["predicted_step_ns"], rel=1e-4)
    assert summary["predicted_step_ns"] > max(summary["bandwidth_ns"], summary["compute_ns"])
    assert sum(summary["prediction"]["time_shares"].values()) == pytest.approx(1)


def test_with_no_gpu_time_is_unknown(tmp_path):
    document = answer_of("budget", written(tmp_path, LLAMA_8B), "--batch", 1, "--context", 1)
    assert (document["budget"]["predicted_step_ns"], document["totals"]["device_ns"]) == (None, None)


@pytest.mark.parametrize(
    ("config", "options", "bound", "words"),
    [
        (LLAMA_8B, (), "bandwidth", "bandwidth"),
        (QWEN3_06B, (), "launch", "kernels' floors"),
        (LLAMA_8B, ("--phase", "prefill"), "compute", "arithmetic"),
        (LLAMA_8B, ("--phase", "prefill", "--tp", 8, "--gpu", "L40S"), "interconnect", "interconnect"),
    ],
)
def test_a_budget_names_one_bound_and_it_is_the_predictions(budget, tmp_path, config, options, bound, words):
    summary = budget(config, *options)["budget"]
    shares = summary["prediction"]["time_shares"]
    assert summary["prediction"]["bound"] == summary["with_graphs"]["bound"] == max(shares, key=shares.get) == bound
    table = ledgerprobe("budget", tmp_path, "--batch", 8, "--context", 1000, "--gpu", "H100", *options).stdout
    assert re.findall(r"\bbound +([^;]*)", table) == [words]
    assert "-bound" not in table


# Microseconds that NVIDIA's aiconfigurator project measured for 2,097,152 elements of 16 bits on L40S.
@pytest.mark.parametrize(("ranks", "measured"), [(4, 1649), (8, 4014)])
def test_ranks_share_the_hosts_pcie(ranks, measured):
    demand = Demand("collective", sent_bytes=2 * 4_194_304 * (1 - 1 / ranks), ranks=ranks)
    assert launch_ns(demand, find_gpu("L40S")) / 1000 == pytest.approx(measured, rel=0.1)
    assert launch_ns(demand, find_gpu("L40S"), ROOFLINE) == pytest.approx(demand.sent_bytes / 32)


def test_a_slow_host_sets_the_step(budget):
    summary = budget(LLAMA_8B, "--phase", "prefill", "--launch-us", 100, batch=1, context=10)["budget"]
    assert summary["predicted_step_ns"] == 324 * 100_000


@pytest.mark.parametrize(
    ("dtype", "gpu", "teraflops"),
    [
        ("fp8", "H100", 1979),
        ("nvfp4", "B200", 9000),
        ("fp8", "A100", 312),
        ("nvfp4", "H100", 989),
        ("int4", "B200", 2250),
    ],
)
def test_products_run_at_the_peak_of_their_dtype_where_the_gpu_has_one(budget, dtype, gpu, teraflops):
    document = budget(LLAMA_8B, "--weight-dtype", dtype, "--phase", "prefill", gpu=gpu)
    products = of_term(document, "attn_proj", "flops") + of_term(document, "mlp_proj", "flops")
    others = (document["totals"]["flops"] - products) / find_gpu(gpu).flops_per_second
    assert document["budget"]["compute_ns"] == pytest.approx(products / teraflops / 1000 + 1e9 * others)


@pytest.mark.parametrize(
    ("options", "groups"), [(("--tp", 8, "--ep", 8), 1), (("--tp", 8, "--ep", 2), 1), (("--ep", 8), 8)]
)
def test_every_way_to_share_the_experts_does_the_same_work(budget, options, groups):
    whole, rank = budget(QWEN3_30B_A3B, batch=64), budget(QWEN3_30B_A3B, *options, batch=64 // groups)
    for column in ("weight_bytes", "flops"):
        assert 8 * of_term(rank, "moe", column) == pytest.approx(of_term(whole, "moe", column), rel=1e-6)


def test_each_rate_says_whose_it_is(budget, tmp_path):
    sharded, copied = (budget(DEEPSEEK_V3, *options)["budget"] for options in (("--tp", 8), ("--ep", 8, "--dp", 16)))
    assert (sharded["ceiling_is_for"], copied["ceiling_is_for"]) == ("replica", "rank")
    assert sharded["tokens_per_second"]["ceiling"]["replica"] == sharded["ceiling_tokens_per_second"]
    each = copied["ceiling_tokens_per_second"]
    expected = {"request": each / 8, "rank": each, "replica": 8 * each, "node": 8 * each, "all_replicas": 16 * each}
    assert copied["tokens_per_second"]["ceiling"] == pytest.approx(expected)
    assert (copied["ranks"], copied["layout"]["replicas"]) == (16, 2)
    table = ledgerprobe("budget", tmp_path, "--batch", 8, "--context", 1000, "--gpu", "H100", "--ep", 8).stdout
    assert f"{8 * each:,.0f} tokens/s by bandwidth for a replica" in table


def test_a_pipeline_shares_the_memory_and_is_no_quicker(budget):
    whole, staged = budget(LLAMA_8B), budget(LLAMA_8B, "--pp", 4)
    assert {row["layer"] for row in staged["rows"]} == {None, *range(24, 32)}
    one, four = whole["budget"], staged["budget"]
    layer, head = 2 * (4096 * (6144 + 4096 + 3 * 14336 + 2)), 2 * 4096 * (128256 + 1)
    assert four["memory"]["weight_bytes"] == 8 * layer + head
    assert 4 * four["memory"]["cache_bytes_per_request"] == one["memory"]["cache_bytes_per_request"]
    assert four["predicted_step_ns"] == pytest.approx(4 * total(staged["rows"], "device_ns"), rel=1e-4)
    assert four["predicted_step_ns"] > one["predicted_step_ns"]


def test_speculation_checks_its_drafts_in_one_pass_over_the_weights_and_the_cache(budget):
    plain, drafted = budget(LLAMA_8B), budget(LLAMA_8B, "--draft-tokens", 2, "--acceptance", 0.5)
    for term, column, factor in (("mlp_proj", "flops", 3), ("lm_head", "flops", 3), ("attention", "kv_bytes", 1)):
        assert total(select(drafted["rows"], terms=[term]), column) == factor * of_term(plain, term, column)
    a_pass = total(select(plain["rows"], layer=5), "weight_bytes") + total(
        select(plain["rows"], layer=None), "weight_bytes"
    )
    assert of_term(drafted, "draft", "weight_bytes") == 2 * a_pass
    summary = drafted["budget"]
    assert summary["tokens_per_second"]["predicted"]["request"] == pytest.approx(1.75e9 / summary["predicted_step_ns"])
    ngrams = budget(LLAMA_8B, "--draft-tokens", 2, "--acceptance", 0.5, "--draft-layers", 0)
    assert not select(ngrams["rows"], "draft")


QWEN3_8B = dense(4096, 12288, 36, 32, 151936, model_type="qwen3")
QWEN25_72B = dense(8192, 29568, 80, 64, 152064, model_type="qwen2")


# The GiB that vLLM 0.19 had for its cache with 95% of an H100, from llm-d-planner's accuracy/results/v0.19.0.
@pytest.mark.parametrize(
    ("config", "tp", "logged"),
    [(LLAMA_8B, 1, 58.11), (LLAMA_8B, 2, 63.76), (LLAMA_8B, 4, 67.44), (QWEN3_8B, 1, 57.5), (QWEN25_72B, 2, 3.04),
     (LLAMA_70B_FP8, 2, 37.28), (LLAMA_70B_FP8, 4, 54.09)],
)  # fmt: skip
def test_the_cache_has_the_room_that_an_engine_logged(budget, config, tp, logged):
    memory = budget(config, "--tp", tp, "--memory-share", 0.95)["budget"]["memory"]
    # That version captured its graphs afterwards, outside its share.
    assert (memory["cache_room_bytes"] + memory["graph_bytes"]) / GIB == pytest.approx(logged, abs=0.25)


@pytest.mark.parametrize(("context", "fits"), [(8192, True), (32768, False)])
def test_a_tight_fit_follows_the_room_that_was_logged(budget, context, fits):
    """Its 3.04 GiB hold 19,900 tokens."""
    document = budget(QWEN25_72B, "--tp", 2, "--memory-share", 0.95, batch=1, context=context)
    assert document["budget"]["memory"]["fits"] is fits


@pytest.mark.parametrize("name", PROFILES)
def test_the_visible_memory_is_what_cuda_reports(name):
    assert find_gpu(name).visible_bytes == pytest.approx(PROFILES[name].memory_mib * 2**20, rel=0.002)


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (LLAMA_8B, ("--ep", 2), "no experts"),
        (QWEN3_30B_A3B, ("--ep", 3), "128 experts do not divide among 3"),
        (QWEN3_30B_A3B, ("--tp", 4, "--ep", 6), "must divide the other"),
        (QWEN3_30B_A3B, ("--ep", 8, "--dp", 4), "--dp must be a multiple of 8"),
        (LLAMA_8B, ("--pp", 33), "32 layers do not fill 33 stages"),
        (LLAMA_8B, ("--draft-tokens", 2), "needs both"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(tmp_path, config, options, cause):
    arguments = (written(tmp_path, config), "--batch", 1, "--context", 1, *options)
    assert cause in ledgerprobe("budget", *arguments, status=2).stderr
