"""The adapter on a stand-in for TensorRT-LLM, on the emulated GPU."""

import json
import sys

import pytest

from ledgerprobe.sources.ledgers import ledgers_of
from ledgerprobe.store.reader import read_run
from tests.support.helpers import diff, ledgerprobe, report, select, total
from tests.support.ledger_checks import assert_counts_equal_the_devices, assert_each_kernel_equals_the_devices
from tests.support.made_up_engines import write_engine
from tests.support.stand_in_runs import STAND_IN, run_in_turn, run_in_workers
from tests.support.trtllm_cases import DECODED_CONTEXT, TRAFFIC
from tests.support.vllm.device_log import served_lines
from tests.support.vllm.tiny_models import HEAD_SIZE, HEADS, HIDDEN, INTERMEDIATE, KV_HEADS, LAYERS, VOCAB

pytestmark = pytest.mark.engine
QKV, CACHED = (HEADS + 2 * KV_HEADS) * HEAD_SIZE, 2 * KV_HEADS * HEAD_SIZE
LAUNCHES = 9  # of a layer, whose attention is two


def phases_of(document):
    return {p["phase"]: (p["steps"], p["tokens"], p["context_tokens"]) for p in document["phases"]}


def assert_balances(document):
    assert {check["holds"] for check in document["checks"]} == {True}
    assert not select(document["rows"], "other")


@pytest.mark.parametrize(
    "case",
    ["dense", "in order", "compiled", "window", "qwen3", "FP8", "FP8_BLOCK_SCALES", "NVFP4", "TRTLLM", "DEEPGEMM",
     "latent", "hybrid", "MTP", "draft model"],
)  # fmt: skip
def test_each_step_equals_the_devices_log_and_the_ledger_balances(ran, case):
    assert_counts_equal_the_devices(ran / case)
    assert_each_kernel_equals_the_devices(ran / case)
    assert_balances(report(ran / case / "run"))


def test_eager_attention_is_a_lower_bound_until_it_is_timed(ran):
    (logged,) = json.loads((ran / "timed/counts.json").read_text())
    on_device = logged["decode"]["kernels"] + logged["prompt"]["kernels"]
    untimed, timed = (report(ran / case / "run")["totals"] for case in ("eager", "timed"))
    assert (untimed["kernels"], "kernels" in untimed["partial"]) == (on_device - 10 * LAYERS, True)
    assert (timed["kernels"], "kernels" in timed["partial"]) == (on_device, False)


@pytest.mark.parametrize("case", ["dense", "eager", "in order", "compiled"])
def test_steps_are_the_served_ones_with_and_without_overlap(ran, case):
    expected = {"prefill": (2, 54, 32 + 40 + 5 + 9), "decode": (8, 15, DECODED_CONTEXT)}
    assert phases_of(report(ran / case / "run")) == expected


def test_each_layer_reads_its_own_weights_and_cache(ran):
    document = report(ran / "eager/run", "--phase", "decode")
    for layer in range(LAYERS):
        rows = select(document["rows"], layer=layer)
        assert total(rows, "weight_bytes") == 8 * 2 * HIDDEN * (QKV + HEADS * HEAD_SIZE + 3 * INTERMEDIATE + 2)
        (attention,) = select(rows, terms=["rope", "kv_write", "attention"])
        assert attention["kv_bytes"] == 2 * CACHED * (DECODED_CONTEXT + 15)
        assert attention["activation_bytes"] == 2 * 15 * (QKV + HEADS * HEAD_SIZE)
    assert total(select(document["rows"], "lm_head"), "flops") == 15 * 2 * HIDDEN * VOCAB
    assert select(document["rows"], "sampler") and select(document["rows"], "input_prep")
    assert {layer["share"] for layer in document["ranks"][0]["weights_seen"]} == {1}
    assert document["warnings"] == []


def test_replays_count_what_was_captured_at_the_padded_size(ran):
    eager, replayed = (report(ran / case / "run", "--phase", "decode", "--layer", 2) for case in ("eager", "dense"))
    assert replayed["phases"][0]["padded_tokens"] == 5 * 4 + 3
    assert (replayed["totals"]["graph_kernels"], replayed["totals"]["host_launches"]) == (8 * LAUNCHES, 0)
    for column in ("weight_bytes", "kv_bytes", "flops"):
        assert replayed["totals"][column] == eager["totals"][column]
    assert replayed["totals"]["activation_bytes"] * 15 == eager["totals"]["activation_bytes"] * 23


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_under_torch_compile_the_operator_that_allocates_attentions_output_is_no_launch(ran, phase):
    documents = (report(ran / case / "run", "--phase", phase, "--layer", 2) for case in ("dense", "compiled"))
    plain, compiled = documents
    assert compiled["rows"] == plain["rows"]
    assert compiled["warnings"] == []  # Nothing was compiled again for the probe's sake.


def test_the_trial_passes_of_a_capture_during_a_step_are_warm_up_and_the_capture_is_told_of(ran):
    early, late = (report(ran / case / "run") for case in ("dense", "late capture"))
    assert late["rows"] == early["rows"]
    assert early["warnings"] == []
    assert [warning for warning in late["warnings"] if "captur" in warning]


def test_a_window_cuts_the_cache_that_its_layers_read(ran, release):
    document = report(ran / "window/run", "--phase", "decode")
    windowed = 8 * 8 + (6 + 7 + 8 + 8 + 8) + 2 * 8
    read = [total(select(document["rows"], layer=layer), "kv_bytes") // (2 * CACHED) - 15 for layer in (0, 1)]
    assert read == [DECODED_CONTEXT, windowed]
    # After 1.2 each window has a pool of its own, so the cache has no one capacity.
    assert document["ranks"][0]["kv_cache_tokens"] == (3200 if release == "1.2" else None)


def test_a_failed_step_is_left_out_and_the_sampler_follows_its_options(ran):
    document = report(ran / "failing/run", "--by", "kernel")
    assert phases_of(document) == {"prefill": (1, 4, 4), "decode": (2, 2, 11)}
    assert "aten::exponential_" in {row["name"] for row in select(document["rows"], "sampler")}


def test_the_settings_are_recorded(ran, release):
    eager, in_order, graphs = (report(ran / case / "run")["ranks"][0] for case in ("eager", "in order", "dense"))
    assert {name: graphs["settings"][name] for name in ("cudagraph_mode", "cuda_graph_config.batch_sizes")} == {
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cuda_graph_config.batch_sizes": "[1, 4]",
    }
    assert [rank["settings"]["disable_overlap_scheduler"] for rank in (eager, in_order)] == ["False", "True"]
    named = ("cudagraph_mode", "torch_compile", "enable_autotuner", "attn_backend", "moe_config.backend")
    assert [eager["settings"][name] for name in named] == ["NONE", "False", "True", "TRTLLM", "CUTLASS"]
    assert (eager["engine"], eager["kv_cache_tokens"]) == ("trtllm", 3200)  # the second executor's
    assert eager["engine_version"].startswith(release)
    assert "overlap scheduler: off" in ledgerprobe("report", ran / "in order/run").stdout


def requests_of(run):
    (first, *others) = ledgers_of(read_run([run])).ranks
    assert not any(ledger.requests for ledger in others)
    return sorted((r.id, r.prompt_tokens, r.output_tokens, r.first_token_ns is not None) for r in first.requests)


def test_requests_have_their_lengths_and_their_preemptions(ran):
    assert requests_of(ran / "dense/run") == [("0", 40, 9, True), ("1", 5, 6, True), ("2", 9, 3, True)]
    assert requests_of(ran / "preempted/run") == [("0", 9, 6, True), ("1", 5, 6, True)]
    (ledger,) = ledgers_of(read_run([ran / "preempted/run"])).ranks
    assert [len(request.preemptions) for request in ledger.requests] == [0, 1]


@pytest.mark.parametrize(
    ("case", "method", "steps"), [("no sampler", "_sample_async", 10), ("no steps", "_forward_step", 0)]
)
def test_a_missing_hook_is_named_once_and_stops_nothing(ran, case, method, steps):
    document = report(ran / case / "run")
    assert sum(phase["steps"] for phase in document["phases"]) == steps
    assert sum(f"has no {method} " in warning for warning in document["warnings"]) == 1
    assert served_lines(ran / case) == served_lines(ran / "dense")


@pytest.mark.matrix
def test_the_probe_changes_no_launch(ran, engines, release, tmp_path):
    run_in_turn(tmp_path, engines, release, probed=False)
    for case in engines:
        assert not (tmp_path / case / "run").exists()
        assert served_lines(tmp_path / case) == served_lines(ran / case), case


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, engines, release):
    directory = tmp_path_factory.mktemp("sharded")
    output = run_in_workers(directory, engines["dense"] | {"tensor_parallel_size": 2}, release)
    assert "recorded 10 steps on 2 emulated ranks" in output
    return directory


def test_spawned_workers_are_reached_and_each_has_its_shard(sharded):
    assert_counts_equal_the_devices(sharded)
    assert_each_kernel_equals_the_devices(sharded)
    assert_balances(report(sharded / "run"))
    assert len(requests_of(sharded / "run")) == len(TRAFFIC)
    document = report(sharded / "run", "--phase", "decode", "--layer", 1)
    for rank in (0, 1):
        rows = select(document["rows"], rank=rank)
        assert total(select(rows, "mlp_proj"), "weight_bytes") == 8 * 2 * 3 * HIDDEN * INTERMEDIATE // 2
        assert total(rows, "kv_bytes") == 2 * CACHED // 2 * (DECODED_CONTEXT + 15)
        (fused,) = select(rows, terms=["norm", "residual", "collective"])
        assert (fused["kernels"], fused["activation_bytes"]) == (2 * 8, 2 * 4 * 23 * 2 * HIDDEN)
    assert document["warnings"] == []


def test_a_diff_shows_where_a_run_departs_from_its_plan(sharded, engines, tmp_path):
    (tmp_path / "arguments.yaml").write_text("tensor_parallel_size: 2")
    ledgerprobe("import", tmp_path / "arguments.yaml", "--model", engines["dense"]["model"], "-o", tmp_path / "plan")
    document = diff(tmp_path / "plan", sharded / "run", "--batch", 4, "--context", 20)
    changes = select(document["changes"], rank=1)
    fused = {change["term"] for change in select(changes, kind="fusion") if change["verdict"] == "fused"}
    assert {"collective", "attention"} <= fused
    unchanged = {"attn_proj", "mlp_proj", "activation"}
    assert not [change for change in select(changes, kind="row") if unchanged & set(change["terms"])]


@pytest.mark.matrix
def test_a_pipelines_first_stage_ends_its_steps_without_sampling(tmp_path, engines, release):
    run_in_workers(tmp_path, engines["dense"] | {"pipeline_parallel_size": 2}, release)
    assert_counts_equal_the_devices(tmp_path)
    document = report(tmp_path / "run", "--phase", "decode")
    assert [phase["steps"] for phase in document["phases"]] == [8, 8]
    assert [{row["layer"] for row in select(document["rows"], "attention", rank=n)} for n in (0, 1)] == [{0, 1}, {2, 3}]
    assert {row["rank"] for row in select(document["rows"], "sampler")} == {1}
    assert [total(select(document["rows"], "collective", rank=n), "kernels") for n in (0, 1)] == [2 * 8, 2 * 8]

    # Each stage has the other's layers too, without weights, and must not count their cache.
    budget = ledgerprobe("budget", tmp_path / "run", "--batch", 1, "--context", 100, "--format", "json")
    assert json.loads(budget.stdout)["budget"]["memory"]["cache_bytes_per_request"] == 100 * 2 * CACHED * LAYERS // 2


def test_the_engine_backend_leaves_its_plan_and_says_how_to_time_it(tmp_path):
    engine = write_engine(tmp_path / "engine", mapping={"world_size": 2, "tp_size": 2})
    arguments = {"model": engine, "backend": "tensorrt", "tensor_parallel_size": 2, "requests": TRAFFIC}
    output, run = run_in_workers(tmp_path, arguments), tmp_path / "run"
    assert output.count("nsys profile") == 1
    assert "recorded the engine's plan" in output
    document = report(run)
    assert [rank["compile_cache"]["state"] for rank in document["ranks"]] == ["build-time"] * 2
    assert document["rows"] == report(engine)["rows"]
    assert "someone" not in "".join(path.read_text() for path in run.iterdir())

    ledgerprobe("import", run, "--batch", 8, "-o", tmp_path / "at-8")
    assert [phase["tokens"] for phase in report(tmp_path / "at-8")["phases"]] == [8, 8]


def test_a_script_with_a_model_runner_leaves_its_plan_and_a_bad_directory_stops_nothing(tmp_path):
    engine = write_engine(tmp_path / "engine")
    script = "from tensorrt_llm.runtime.model_runner_cpp import ModelRunnerCpp as R; print(type(R.from_dir({})))"
    for directory, said in ((engine, "recorded the engine's plan"), (tmp_path / "none", "the engine is unaffected")):
        command = (sys.executable, "-c", script.format(json.dumps(str(directory))))
        done = ledgerprobe(
            "run", "-o", tmp_path / f"{directory.name}-run", "--", *command, env={"PYTHONPATH": STAND_IN}
        )
        assert "ModelRunnerCpp" in done.stdout
        assert said in done.stderr
