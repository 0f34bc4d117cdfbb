"""`ledgerprobe size`, against Little's law and against budgets of the layouts that it names."""

import csv
import html
import io
import json
import math
from functools import cache, partial

import pytest

from ledgerprobe.adapter import CacheLayer
from ledgerprobe.analysis.capacity.config_replica import replicas_to_try
from ledgerprobe.analysis.capacity.replica import Speculation
from ledgerprobe.model.architecture import read_architecture
from tests.support.helpers import ledgerprobe, select
from tests.support.plain_model import record
from tests.support.public_models import DEEPSEEK_V3, LLAMA_8B, LLAMA_70B_FP8, QWEN3_30B_A3B, answer_of, dense, written
from tests.support.scripted_requests import scripted_engine

PROMPT, ANSWER, RATE = 4000, 500, 20
TRAFFIC = ("--prompt", PROMPT, "--answer", ANSWER, "--requests-per-second", RATE)
TARGETS = ("--ttft-ms", 1000, "--tpot-ms", 30)
ONE_H100 = ("--gpu", "H100", "--tp", 1, "--pp", 1, "--mode", "together")


@pytest.fixture
def size(tmp_path):
    return lambda config, *options: answer_of("size", written(tmp_path, config), *TRAFFIC, *options)


def budget_of(directory, pool, gpu, context, *options, batch=None):
    layout = (option for name in ("tp", "ep", "dp", "pp") for option in (f"--{name}", pool[name]))
    sizes = ("--batch", batch or pool["batch"], "--context", context, "--gpu", gpu)
    return answer_of("budget", directory, *layout, *sizes, *options)["budget"]


@pytest.mark.parametrize("config", [LLAMA_70B_FP8, DEEPSEEK_V3])
def test_every_layout_meets_the_targets_and_carries_the_traffic(size, config):
    layouts = size(config, *TARGETS, "--gpu", "H100", "--gpu", "b200", "--top", 4)["layouts"]
    assert [each["gpus"] for each in layouts] == sorted(each["gpus"] for each in layouts)
    assert {(each["gpu"], each["mode"]) for each in layouts} == {
        (gpu, mode) for gpu in ("H100", "B200") for mode in ("together", "apart")
    }
    for each in layouts:
        assert each["ttft_ms"] < each["ttft_percentile_ms"] <= 1000
        assert each["tpot_ms"] < each["tpot_percentile_ms"] <= 30
        assert each["gpus"] == each["tp"] * each["dp"] * each["pp"] + (each["prefill"] or {"gpus": 0})["gpus"]
        # The batch is rounded up, and a prompt that is being read is in it too.
        by_littles_law = RATE * ANSWER * each["tpot_ms"] / 1000 / (each["dp"] * each["pp"])
        assert 0.95 * by_littles_law < each["batch"] < 1.05 * by_littles_law + 2
        assert 0.9 * each["max_requests_per_second"] >= RATE


@pytest.mark.parametrize(("config", "layout"), [(LLAMA_70B_FP8, ("--tp", 4)), (DEEPSEEK_V3, ("--tp", 8, "--ep", 8))])
def test_a_layout_agrees_with_its_own_budget(size, tmp_path, config, layout):
    options = (*layout, "--pp", 1, "--gpu", "H200", "--spread", 0)
    layouts = size(config, *options, "--tpot-ms", 30)["layouts"]
    together, apart = (select(layouts, mode=mode)[0] for mode in ("together", "apart"))
    step_ms = budget_of(tmp_path, apart, "H200", PROMPT + ANSWER // 2)["predicted_step_ns"] / 1e6
    assert apart["tpot_ms"] == pytest.approx(step_ms, rel=0.03)
    # Together, each request's prompt is shared out over the steps of its answer, less what a step does anyway.
    step_ms = budget_of(tmp_path, together, "H200", PROMPT + ANSWER // 2)["predicted_step_ns"] / 1e6
    prompt_ms = budget_of(tmp_path, together, "H200", PROMPT, "--phase", "prefill", batch=1)["predicted_step_ns"] / 1e6
    share = together["batch"] / ANSWER
    assert 0.9 * share * (prompt_ms - step_ms) < together["tpot_ms"] - step_ms < 1.1 * share * prompt_ms
    # With no queue, a first token takes its prompt's step and the server's own time.
    idle = size(config, *options, "--mode", "together", "--requests-per-second", 1e-4)["layouts"][0]
    fixed_ms = 5 + (3 * idle["tpot_ms"] if config is DEEPSEEK_V3 else 0)
    assert idle["ttft_ms"] - fixed_ms == pytest.approx(prompt_ms, rel=0.02)


def test_without_targets_the_cache_of_a_mean_request_limits_the_batch(size, tmp_path):
    (layout,) = size(LLAMA_8B, *ONE_H100, "--answer", 4000, "--spread", 0)["layouts"]
    assert layout["limit"] == "memory"
    assert layout["max_batch"] == budget_of(tmp_path, layout, "H100", PROMPT + 2000)["memory"]["largest_batch"]
    assert 0.9 * layout["max_requests_per_second"] * (1 - 1 / layout["replicas"]) < RATE


def test_a_shared_prefix_spares_its_prefill_and_its_cache(size, tmp_path):
    rare = (*ONE_H100, "--requests-per-second", 1e-3, "--spread", 0)
    plain, shared = (size(LLAMA_8B, *rare, "--prefix-hit-rate", rate)["layouts"][0] for rate in (0, 0.75))
    room = budget_of(tmp_path, plain, "H100", 1)["memory"]
    tokens = room["cache_room_bytes"] / room["cache_bytes_per_request"]
    assert shared["max_batch"] == int((tokens - 3000) / (1000 + ANSWER / 2))
    whole_ms, prefix_ms = (
        budget_of(tmp_path, plain, "H100", length, "--phase", "prefill")["predicted_step_ns"] / 1e6
        for length in (PROMPT, 3000)
    )
    assert shared["ttft_ms"] - 5 == pytest.approx(whole_ms - prefix_ms, rel=0.1)
    assert shared["tpot_ms"] == pytest.approx(plain["tpot_ms"], rel=0.01)


def test_a_cached_prompt_costs_a_model_with_experts_no_more_than_a_step(size):
    rare = ("--gpu", "H200", "--tp", 1, "--ep", 1, "--mode", "together", "--requests-per-second", 1e-3, "--spread", 0)
    layout = size(QWEN3_30B_A3B, *rare, "--prefix-hit-rate", 1)["layouts"][0]
    assert layout["ttft_ms"] - 5 == pytest.approx(layout["tpot_ms"], rel=0.1)


def test_clients_are_shared_among_the_fewest_replicas_that_hold_them(tmp_path):
    def layout(clients, *options):
        asked = (*TRAFFIC[:4], *ONE_H100, "--concurrency", clients, *options)
        return answer_of("size", written(tmp_path, LLAMA_8B), *asked)["layouts"][0]

    few = layout(16)
    assert (few["replicas"], few["batch"]) == (1, 16)
    seconds = (few["ttft_ms"] + (ANSWER - 1) * few["tpot_ms"]) / 1000
    assert few["requests_per_second"] == pytest.approx(16 / seconds, rel=0.01)
    many = layout(200, "--tpot-ms", 20)
    assert many["tpot_percentile_ms"] <= 20 < layout(many["max_batch"] + 1)["tpot_percentile_ms"]
    assert many["replicas"] == math.ceil(200 / many["max_batch"]) > 1


def test_the_same_question_gets_the_same_answer_in_another_process(size, tmp_path):
    here = size(LLAMA_8B, *TARGETS, *ONE_H100)
    there = ledgerprobe(
        "size", tmp_path, *TRAFFIC, *TARGETS, *ONE_H100, "--format", "json", env={"PYTHONHASHSEED": "7"}
    )
    assert json.loads(there.stdout) == here


def test_a_step_holds_no_more_requests_than_tokens(size):
    for layout in size(LLAMA_8B, "--gpu", "H100", "--tp", 1, "--max-tokens", 16)["layouts"]:
        assert layout["batch"] <= layout["max_batch"] <= 16
        assert layout["ttft_ms"] > PROMPT / 16 * 4.5  # No step is quicker than reading the weights.


@pytest.mark.parametrize(
    ("config", "scheme", "splits"),
    [
        # This MLP has 231 groups of 128.
        (dense(8192, 29568, 8, 64, 1000), {"quant_method": "awq", "bits": 4, "group_size": 128}, {(1, 1)}),
        # Qwen3-30B-A3B's experts have 6 blocks, and can be dealt out whole instead.
        (QWEN3_30B_A3B, {"quant_method": "fp8", "weight_block_size": [128, 128]}, {(1, 1), (2, 1)}),
    ],
)
def test_no_layout_cuts_a_block_of_scales(config, scheme, splits):
    shard_of = cache(partial(read_architecture, config | {"quantization_config": scheme}))
    tried = [family[0].traits.parallelism for family in replicas_to_try(shard_of, Speculation(), (), (), (1,))]
    assert {(each.tp, each.ep) for each in tried if each.ep == 1} == splits
    assert (8, 8) in {(each.tp, each.ep) for each in tried} or not shard_of(1).experts


def test_the_short_list_starts_as_the_whole_one_does(size):
    def best(top):
        layouts = size(QWEN3_30B_A3B, *TARGETS, "--gpu", "H100", "--mode", "together", "--top", top)["layouts"]
        return len(layouts), layouts[0]["gpus"]

    (few, first), (many, best_of_all) = best(1), best(100)
    assert few < many
    assert first == best_of_all


def test_weights_that_need_more_than_a_node_get_stages(size):
    layouts = size(DEEPSEEK_V3, "--gpu", "H100", "--tp", 8, "--ep", 1)["layouts"]
    assert min(layout["pp"] for layout in layouts) == 2


def test_tighter_targets_and_headroom_cost_gpus_and_speculation_saves_them(size):
    def fewest(*options):
        fleet = ("--gpu", "H100", "--mode", "together", "--tp", 4, "--requests-per-second", 100)
        return size(LLAMA_70B_FP8, *fleet, *options)["layouts"][0]["gpus"]

    usual = fewest("--tpot-ms", 30)
    assert fewest("--tpot-ms", 20) > usual > fewest()
    assert fewest("--tpot-ms", 30, "--max-load", 0.45) == pytest.approx(2 * usual, abs=4)
    assert fewest("--tpot-ms", 30, "--percentile", 99) > usual > fewest("--tpot-ms", 30, "--percentile", 50)
    assert fewest("--ttft-ms", 1500, "--spread", 1) > fewest("--ttft-ms", 1500)
    assert fewest("--tpot-ms", 30, "--draft-tokens", 3, "--acceptance", 0.8) < usual


def test_a_price_gives_the_cost_of_a_million_tokens(size):
    gpus = ("--gpu", "H100", "--gpu", "H200", "--tp", 1, "--pp", 1)
    for layout in size(LLAMA_8B, *gpus, "--price", "h200 = $4", "--price", 2.5)["layouts"]:
        hourly = layout["gpus"] * {"H100": 2.5, "H200": 4}[layout["gpu"]]
        assert layout["cost_per_hour"] == hourly
        assert layout["cost_per_million_tokens"] == pytest.approx(hourly / (RATE * ANSWER * 3600 / 1e6))
    unpriced = select(size(LLAMA_8B, *gpus, "--price", "H200=4")["layouts"], gpu="H100")
    assert {layout["cost_per_million_tokens"] for layout in unpriced} == {None}


@pytest.mark.parametrize(
    ("options", "limit", "words"),
    [
        (("--tpot-ms", 1), "tpot", "target for TPOT"),
        (("--ttft-ms", 1), "ttft", "target for TTFT"),
        (("--tp", 1, "--pp", 1), "memory", "no layout has room"),
    ],
)
def test_a_gpu_with_no_layout_says_why(size, tmp_path, options, limit, words):
    document = size(LLAMA_70B_FP8, "--gpu", "H100", *options)
    assert (document["layouts"], [miss["limit"] for miss in document["misses"]]) == ([], [limit])
    for format_ in ("table", "csv", "html"):
        done = ledgerprobe("size", tmp_path, *TRAFFIC, "--gpu", "H100", *options, "--format", format_)
        assert words in done.stdout + done.stderr


def test_every_format_has_the_jsons_figures_and_their_errors(size, tmp_path):
    options = (*TARGETS, "--gpu", "H100,B200", "--tp", 4, "--pp", 1)
    document = size(LLAMA_70B_FP8, *options)
    layouts, errors = document["layouts"], document["expected_errors"]
    table, page, records = (
        ledgerprobe("size", tmp_path, *TRAFFIC, *options, "--format", name).stdout for name in ("table", "html", "csv")
    )
    rows = list(csv.DictReader(io.StringIO(records)))
    for name in ("gpus", "tpot_ms", "ttft_percentile_ms"):
        assert [float(row[name]) for row in rows] == [layout[name] for layout in layouts]
    assert {name: float(rows[0][f"{name}_expected_error"]) for name in errors} == errors
    for text in (table, html.unescape(page)):
        assert f"±{errors['ttft']:.0%} in TTFT, ±{errors['tpot']:.0%} in TPOT" in text
        for layout in layouts:
            assert f"{layout['gpus']} {layout['gpu']}" in text
            assert f"{layout['ttft_percentile_ms']:.0f} ms" in text


def test_collectives_that_the_model_is_known_to_miss_are_flagged(size):
    for layout in size(LLAMA_8B, "--gpu", "L40S", "--pp", 1, "--mode", "together")["layouts"]:
        assert any("PCIe" in warning for warning in layout["warnings"]) == (layout["tp"] > 1)


def test_a_gpus_name_stays_text_in_a_spreadsheet(tmp_path):
    gpu = ("--gpu", "=1+1", "--bandwidth", 3000, "--memory", 100, "--teraflops", 900)
    assert "\n'=1+1," in ledgerprobe("size", written(tmp_path, LLAMA_8B), *TRAFFIC, *gpu, "--format", "csv").stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (TRAFFIC[:2], "give --answer, --requests-per-second"),
        ((*TRAFFIC, "--tpot-ms", "nan"), "--tpot-ms"),
        ((*TRAFFIC, "--concurrency", 8), "give --requests-per-second or --concurrency"),
        ((*TRAFFIC[:4], "--concurrency", 0), "--concurrency"),
        ((*TRAFFIC, "--percentile", 0.99), "--percentile"),
        ((*TRAFFIC, "--percentile", 100), "--percentile"),
        ((*TRAFFIC, "--prefix-hit-rate", 80), "--prefix-hit-rate"),
        ((*TRAFFIC, "--spread", "nan"), "--spread"),
        ((*TRAFFIC, "--max-tokens", 16, "--max-requests", 64), "a token for each request"),
        ((*TRAFFIC, "--max-tokens", 2, "--draft-tokens", 2, "--acceptance", 0.5), "too few for a request"),
        ((*TRAFFIC, "--price", "2,5"), "is not a price"),
        ((*TRAFFIC, "--price", "T4=1"), "the GPUs that are tried are"),
        ((*TRAFFIC, "--bandwidth", 3000, "--memory", 80), "--teraflops"),
        ((*TRAFFIC, "--tp", 3), "32 heads do not divide among 3"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, options, cause):
    error = ledgerprobe("size", written(tmp_path, LLAMA_8B), *options, status=2).stderr
    assert cause in error
    assert error.count("\n") == 1


def test_a_run_that_lacks_a_phase_or_its_cache_is_refused(tmp_path):
    decodes, both = record(tmp_path / "a", [], decode_batches=[2]), record(tmp_path / "b", [4], decode_batches=[2])
    assert "has no prefill step" in ledgerprobe("size", decodes, *TRAFFIC, status=2).stderr
    assert "does not describe its KV cache" in ledgerprobe("size", both, *TRAFFIC, status=2).stderr


def test_a_run_is_sized_by_its_own_requests(tmp_path):
    with scripted_engine(tmp_path, caches=[CacheLayer("attention", 64)]) as engine:
        for number in range(8):
            engine.serve(f"short {number}")
        for name in ("long", "long again"):
            engine.cache(name, 600)
            engine.step(prompts=[(name, 1020, 420, 0)])
            engine.decode(8, name)
            engine.finish(name)
    document = answer_of("size", tmp_path, "--gpu", "H100")
    asked = document["workload"]
    assert (asked["prompt"], asked["answer"], asked["spread"]) == (220, 5, None)
    assert asked["prefix_hit_rate"] == pytest.approx(1200 / 2200)
    assert asked["from_run"] == ["prompt", "answer", "requests_per_second", "prefix_hit_rate"]
    changed = answer_of("size", tmp_path, "--gpu", "H100", "--concurrency", 2, "--prefix-hit-rate", 0, "--spread", 0)
    assert changed["workload"]["from_run"] == ["prompt", "answer"]
    assert [changed["workload"][name] for name in ("requests_per_second", "prefix_hit_rate", "spread")] == [None, 0, 0]
    other = answer_of("size", tmp_path, "--gpu", "H100", "--prompt", 4000)["workload"]
    assert (other["prefix_hit_rate"], other["spread"], other["answer"]) == (0, 0.1, 5)
