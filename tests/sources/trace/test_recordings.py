"""Real GPU recordings, against counts that were taken from them independently."""

import gzip
import json
import os
from collections import Counter
from pathlib import Path

import pytest

from tests.support.helpers import checked_json, diff, ledgerprobe, report, select, total

pytestmark = pytest.mark.slow
CORPUS = Path(os.environ.get("LEDGERPROBE_CORPUS", "unset"))
if not (CORPUS / "facts.json").exists():
    pytest.skip("LEDGERPROBE_CORPUS does not name a folder of recordings", allow_module_level=True)
FACTS = json.loads((CORPUS / "facts.json").read_text())

TRACES = {
    "B200": ("vllm-b200-gptoss120b-tp8-eager/trace.json.gz", "gpt-oss-120b", "--tp", 8, "--kv-dtype", "fp8"),
    "3090": ("vllm-rtx3090-gptoss20b-graphs/run1.pt.trace.json.gz", "gpt-oss-20b"),
    "GB10": (
        *("vllm-gb10-qwen35-27b-nvfp4-piecewise/rank0.pt.trace.json.gz", "qwen3.5-27b"),
        *("--weight-dtype", "nvfp4", "--kv-dtype", "fp8", "--context", 100),
    ),
    "MI": ("vllm-mi300x-gptoss20b-full-graph/replay.json.gz", "gpt-oss-20b", "--gpu", "MI300X"),
    "SGL": ("sglang-mi300x-qwen3-8b/replay.json.gz", "qwen3-8b"),
    "HF": ("hf-qwen15-05b-unfused/h100.json.gz",),
}
L20_TRACE = "nsys-csv-vllm-l20/startup.cuda_gpu_trace.csv.gz"
ENGINES = ["B200", "3090", "GB10", "MI", "SGL"]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    runs = {}

    def run_of(name, model=False, capture=False):
        if (name, model, capture) not in runs:
            trace, *config = TRACES[name]
            options = ["--model", CORPUS / f"configs/{config[0]}.json", *config[1:]] if model else []
            options += ["--capture", (CORPUS / trace).with_name("capture.json.gz")] if capture else []
            run = runs[name, model, capture] = tmp_path_factory.mktemp("run")
            ledgerprobe("import", CORPUS / trace, "-o", run, *options)
        return runs[name, model, capture]

    return run_of


@pytest.mark.parametrize("name", FACTS["kineto"])
def test_a_traces_counts_equal_the_facts(name):
    facts = FACTS["kineto"][name]
    if not facts["kernels"]:
        error = ledgerprobe("report", CORPUS / name, status=2).stderr
        assert "holds no GPU kernels" in error
        assert error.count("\n") == 1
        return
    totals = report(CORPUS / name, "--by", "term")["totals"]
    totals["device_ns"] += totals["waiting_ns"] or 0  # it is unknown where most launches ran no kernel
    assert [totals[column] for column in ("kernels", "graph_kernels", "host_launches", "device_ns", "copy_ns")] == [
        facts["kernels"],
        facts["kernels_via_graph"],
        sum(facts["launch_api_calls"].values()),
        facts["kernel_duration_ns"],
        facts["memcpy_duration_ns"] + facts["memset_duration_ns"],
    ]


@pytest.mark.parametrize("name", FACTS["nsys_sqlite"])
def test_a_sqlite_exports_counts_equal_the_facts(name):
    facts, document = FACTS["nsys_sqlite"][name], report(CORPUS / name, "--by", "term")
    by_rank = {str(rank): total(select(document["rows"], rank=rank), "kernels") for rank in (0, 1)}
    assert by_rank == facts["kernels_by_device"]
    assert document["totals"]["device_ns"] == facts["kernel_duration_ns"]
    assert document["totals"]["graph_kernels"] == facts["kernels_via_graph"]
    assert document["totals"]["host_launches"] == sum(facts["launch_api_calls"].values())


@pytest.mark.parametrize("name", [name for name, facts in FACTS["nsys_stats"].items() if "kernels" in facts])
def test_a_stats_reports_counts_equal_the_facts(name):
    calls = f"{name.partition('.')[0]}.cuda_api_sum.csv"
    document = report(CORPUS / name, CORPUS / calls, "--by", "term")
    assert [document["totals"][column] for column in ("kernels", "device_ns", "host_launches")] == [
        FACTS["nsys_stats"][name]["kernels"],
        FACTS["nsys_stats"][name]["kernel_duration_ns"],
        sum(FACTS["nsys_stats"][calls]["launch_api_calls"].values()),
    ]
    assert any("--cuda-graph-trace=node" in warning for warning in document["warnings"])


def test_layers_are_found_in_a_timeline_with_no_step_marks():
    assert report(CORPUS / L20_TRACE, "--by", "term")["ranks"][0]["layers"] == 28


@pytest.mark.parametrize("name", FACTS["ncu"])
def test_dram_bytes_equal_the_facts(name):
    launches = FACTS["ncu"][name]["launches"]
    measured = sum(value for launch in launches for key, value in launch.items() if key.startswith("dram__"))
    document = report(CORPUS / name, "--by", "kernel")
    assert {row["name"] for row in document["rows"]} == {launch["name"] for launch in launches}
    assert (document["totals"]["kernels"], document["totals"]["dram_bytes"]) == (len(launches), measured or None)
    assert any("no DRAM bytes" in warning for warning in document["warnings"]) == (not measured)


@pytest.mark.parametrize(
    ("name", "phase", "layers", "launches"),
    [
        ("SGL", "decode", 36, [15]),
        ("3090", "decode", 24, [17]),
        ("GB10", "decode", 64, [20]),
        ("B200", "prefill", 36, [21]),
        ("MI", "decode", 24, [17, 18]),
        ("HF", "prefill", 24, [42]),
    ],
)
def test_layers_are_found_and_alike(imported, name, phase, layers, launches):
    document = report(imported(name), "--phase", phase, "--per", "step")
    assert document["ranks"][0]["layers"] == layers
    assert {row["layer"] for row in document["rows"]} == {None, *range(layers)}
    for layer in range(1, layers - 1):
        assert total(select(document["rows"], layer=layer), "kernels") == launches[layer % len(launches)]


def test_the_hybrid_models_layers_are_told_apart(imported):
    rows = report(imported("GB10"))["rows"]
    assert {row["layer"] for row in select(rows, "kv_write")} == set(range(3, 64, 4))
    assert len({row["layer"] for row in select(rows, "linear_attention")}) == 48


def test_kernels_with_no_launch_are_of_unknown_phase(imported):
    rows = select(report(imported("HF"))["rows"], phase="unknown")
    assert total(rows, "kernels") == FACTS["kineto"][TRACES["HF"][0]]["kernels_without_launch_event"]


def test_the_sampler_outside_the_step_mark_belongs_to_its_step(imported):
    for name, kernels in (("3090", 26), ("GB10", 30)):
        rows = report(imported(name), "--phase", "decode", "--per", "step")["rows"]
        assert total(select(rows, "sampler"), "kernels") == kernels


@pytest.mark.parametrize("name", ENGINES)
def test_kernel_time_has_terms_and_products_have_roles(imported, name):
    bare, modelled = report(imported(name)), report(imported(name, model=True))
    assert total(select(bare["rows"], "other"), "device_ns") < 0.02 * bare["totals"]["device_ns"]
    assert total(select(modelled["rows"], "gemm"), "device_ns") < 0.02 * modelled["totals"]["device_ns"]
    assert not any("peak" in warning or "config has" in warning or "fit" in warning for warning in modelled["warnings"])


@pytest.mark.parametrize(
    "name",
    [*(name for name, facts in FACTS["kineto"].items() if facts["kernels"]), *FACTS["nsys_sqlite"], L20_TRACE],
)
def test_a_sound_recording_is_not_doubted(name):
    doubts = ("not fit", "encoder", "drafter", "overlap", "outlast", "skipped", "no mark", "not known", "neighbours")
    assert [w for w in report(CORPUS / name, "--by", "term")["warnings"] if any(map(w.__contains__, doubts))] == []


def test_misleading_names_do_not_mislead(imported):
    sgl = Counter()
    for row in report(imported("SGL"), "--by", "kernel")["rows"]:
        if "add_rmsnorm_quant" in row["name"]:
            sgl[tuple(row["terms"])] += row["kernels"]
    assert sgl == {("norm",): 73, ("norm", "residual"): 72}

    launches = report(imported("GB10"), "--layer", 5, "--by", "kernel")["rows"]
    named = [at for at, row in enumerate(launches) if "scaled_fp4_quant" in row["name"]]
    assert len(named) == 2
    for at in named:
        assert "norm" in launches[at]["terms"] and "quant" not in launches[at]["terms"]
        assert launches[at + 1]["terms"] == ["quant"]


@pytest.mark.parametrize(("options", "basis"), [({"capture": True}, "operands"), ({"model": True}, "config")])
def test_shapes_and_the_config_agree_on_weights(imported, options, basis):
    rows = report(imported("SGL", **options), "--layer", 7)["rows"]
    projections = select(rows, "attn_proj") + select(rows, "mlp_proj")
    assert total(projections, "weight_bytes") == 385_875_968
    assert {row["basis"]["weight_bytes"] for row in projections} == {basis}
    assert total(select(rows, "attention"), "kv_bytes") == 32_785 * 2 * 8 * 128 * 2


def test_with_neither_shapes_nor_config_bytes_are_unknown(imported):
    document = report(imported("GB10"))
    assert (document["totals"]["weight_bytes"], document["totals"]["kv_bytes"]) == (None, None)
    assert {row["activation_bytes"] for row in select(document["rows"], "mlp_proj")} == {None}


def test_the_capture_shows_the_casts_of_the_whole_rope_table(imported):
    rows = select(report(imported("MI", capture=True), "--by", "kernel")["rows"], "copy")
    assert (total(rows, "kernels"), total(rows, "activation_bytes")) == (23, 1_157_627_904)


def test_the_configs_own_dtype_would_outrun_the_gpu(tmp_path):
    trace, config = TRACES["GB10"][:2]
    ledgerprobe("import", (CORPUS / trace).parent, "-o", tmp_path, "--model", CORPUS / f"configs/{config}.json")
    assert any("peak is 273" in warning for warning in report(tmp_path, "--by", "term")["warnings"])


def test_a_blocking_copy_is_flagged_and_kept_out_of_idle_time(imported):
    document = report(imported("SGL"))
    (decode,) = document["phases"]
    assert decode["stall_ns"] > 400e6 > 1e6 > decode["idle_ns"]
    assert any("hipMemcpyWithStream" in warning for warning in document["warnings"])


def test_overlapping_kernels_are_busy_time_once(imported):
    document = report(imported("3090"), "--by", "term")
    totals = document["totals"]
    assert total(document["phases"], "busy_ns") == totals["device_ns"] + totals["copy_ns"]
    assert round(totals["waiting_ns"], -3) == 191_000


def test_a_cut_off_file_gives_what_it_holds(tmp_path):
    whole = (CORPUS / TRACES["3090"][0]).read_bytes()
    for name, content in (("zipped", whole), ("plain", gzip.decompress(whole))):
        # The profiler writes the host's events first, so an earlier cut would leave no kernel.
        (tmp_path / name).write_bytes(content[: len(content) * 9 // 10])
        document = report(tmp_path / name, "--by", "term")
        assert 0 < document["totals"]["kernels"] < 7415
        assert any("cut off" in warning for warning in document["warnings"])


def test_recordings_can_be_diffed(imported):
    same = diff(imported("GB10"), imported("GB10", model=True), "--fail-on", "kernels,time=0")
    assert same["ranks"][0]["decode_time"]["noise_percent"] > 0
    assert {time["percent"] for time in same["ranks"][0]["steps"][0]["times"]} == {0}
    engines = diff(imported("SGL", model=True), imported("MI", model=True))
    assert not engines["same_kernels"]
    assert "different models" in engines["warnings"][0]
    assert "time in attention" in ledgerprobe("diff", imported("SGL"), imported("MI")).stdout


def finding_of(document, kind):
    (finding,) = select(document["findings"], kind=kind)
    return finding


def test_plain_pytorch_is_unfused_in_norm_rope_and_swiglu(imported):
    document = report(imported("HF"))
    verdicts = {verdict["term"]: verdict for verdict in document["verdicts"]}
    above = {t: v["launches_above_floor"] for t, v in verdicts.items() if v["verdict"] == "unfused"}
    assert above == {"norm": 49 * 7, "rope": 24 * 9, "activation": 24}
    assert verdicts["activation"]["bytes_above_floor"] == 24 * 2 * 8944 * 2816 * 2
    assert verdicts["rope"]["bytes_above_floor"] == pytest.approx(24 * 16 * 8944 * 1024 * 2, rel=0.01)
    assert [finding["terms"] for finding in document["findings"][:2]] == [["norm"], ["rope"]]


@pytest.mark.parametrize("options", [{}, {"capture": True}, {"model": True}])
def test_sglang_is_fused_but_for_six_small_launches(imported, options):
    document = report(imported("SGL", **options))
    verdicts = {verdict["term"]: (verdict["verdict"], verdict["fused_with"]) for verdict in document["verdicts"]}
    assert (verdicts["residual"], verdicts["activation"]) == (("fused_with", ["norm"]), ("single_kernel", []))
    first = document["findings"][0]
    assert (first["kind"], first["terms"]) == ("small_launches", ["norm", "rope", "kv_write", "copy"])
    assert first["saves_at_most"]["launches"] == 5 * 36
    assert "216 launches a step: 10.7% of the kernel time" + " for 0.4% of" * ("capture" in options) in first["detail"]


def test_the_table_casts_are_a_finding(imported):
    casts = finding_of(report(imported("MI", capture=True)), "table_casts")
    assert casts["kernels"] == ["triton_poi_fused__to_copy_1"]
    assert (casts["saves_at_most"]["launches"], casts["saves_at_most"]["activation_bytes"]) == (23, 1_157_627_904)
    # With no shapes they are still casts that cost time.
    assert finding_of(report(imported("MI")), "copies")["saves_at_most"]["time_ns"] == casts["saves_at_most"]["time_ns"]


@pytest.mark.parametrize("model", [False, True])
def test_the_sorting_sampler_the_plain_head_and_the_idle_gpu_are_findings(imported, model):
    rtx, gb10, b200 = (report(imported(name, model)) for name in ("3090", "GB10", "B200"))
    assert 0.05 < finding_of(rtx, "sorting_sampler")["shares"]["time"] < 0.07
    assert gb10["findings"][0]["kind"] == "unquantised_head"
    assert gb10["findings"][0]["saves_at_most"]["activation_bytes"] == 0
    assert (b200["bounds"][0]["limit"], b200["findings"][0]["kind"]) == ("launch", "no_graphs")
    assert b200["findings"][0]["shares"]["time"] > 0.8
    assert "--enforce-eager" in b200["findings"][0]["setting"]
    assert {rtx["bounds"][0]["limit"], gb10["bounds"][0]["limit"]} == {"bandwidth" if model else "unknown"}
    assert not select(report(imported("SGL", model))["findings"], kind="unquantised_head")


@pytest.mark.parametrize("options", [{}, {"model": True}, {"model": True, "capture": True}])
def test_the_experts_slow_down_projection_is_the_first_finding(imported, options):
    document = report(imported("MI", **options))
    first = document["findings"][0]
    assert (first["kind"], first["kernels"]) == ("slow_kernel", ["_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1"])
    assert 0.18 < first["shares"]["time"] < 0.21
    assert "3,762 µs" in first["detail"]
    assert "3,273 µs for twice the work" in first["detail"]
    assert document["bounds"][0]["limit"] == ("latency" if options else "unknown")


def test_the_routers_product_is_slow_and_no_other_recording_has_a_slow_kernel(imported):
    router = finding_of(report(imported("3090", model=True)), "slow_kernel")
    assert router["terms"] == ["routing"]
    assert "530 µs a step, at 9 GB/s" in router["detail"]
    for run in (*(imported(name, model=True) for name in ("B200", "GB10", "SGL")), imported("HF")):
        assert not select(report(run)["findings"], kind="slow_kernel")


def test_a_term_above_the_peak_and_a_step_after_a_stall_are_set_apart(imported):
    (gb10,) = report(imported("GB10", model=True))["bounds"]
    assert (gb10["above_peak"], round(gb10["share_of_peak"], 2)) == (["linear_attention", "activation+quant"], 0.80)
    assert "!726 GB" in ledgerprobe("report", imported("GB10", model=True), "--by", "term").stdout
    stalled = report(imported("SGL", model=True))
    assert stalled["bounds"][0]["limit"] == "unknown"
    assert not select(stalled["findings"], kind="host")
    assert finding_of(report(imported("B200")), "small_launches")["setting"] is None


@pytest.mark.parametrize("name", ENGINES)
def test_savings_are_within_the_step_and_are_never_weights(imported, name):
    document = report(imported(name, model=True), "--per", "step")
    rows = select(document["rows"], phase=document["bounds"][0]["phase"])
    saved = sum(finding["saves_at_most"]["activation_bytes"] or 0 for finding in document["findings"])
    assert saved <= sum(row["activation_bytes"] or 0 for row in rows)
    shares = [finding["shares"]["time"] for finding in document["findings"]]
    assert shares == sorted(shares, reverse=True)
    assert 0 < sum(shares) < 1


def test_a_budget_does_not_grow_a_tables_casts_with_the_batch(imported):
    options = ("--batch", 320, "--context", 100, "--by", "term", "--format", "json")
    budget = checked_json(ledgerprobe("budget", imported("MI", model=True, capture=True), *options).stdout, "budget")
    assert total(select(budget["rows"], "copy"), "activation_bytes") == 1_157_627_904
    assert total(select(budget["rows"], "residual"), "activation_bytes") == 48 * 4 * 320 * 2880 * 2
    assert 0.2 < budget["budget"]["achieved"]["share_of_ceiling"] < 0.35


@pytest.mark.parametrize("name", ["3090", "GB10"])
@pytest.mark.parametrize("source", ["recording", "config"])
def test_a_decode_step_in_graphs_is_predicted_with_no_calibration(imported, name, source):
    run, (_, config, *dtypes) = imported(name, model=True), TRACES[name]
    given = [run, "--no-calibration"] if source == "recording" else [CORPUS / f"configs/{config}.json", *dtypes[:4]]
    options = ("--batch", 4, "--context", 100, "--gpu", name, "--format", "json")
    summary = checked_json(ledgerprobe("budget", *given, *options).stdout, "budget")["budget"]
    (phase,) = report(run, "--phase", "decode")["phases"]
    assert summary["prediction"]["calibration"] is None
    assert summary["predicted_step_ns"] == pytest.approx(phase["wall_ns"] / phase["steps"], rel=0.25)


def test_a_timeline_of_tensorrt_llm_whose_graph_has_no_correlation(tmp_path):
    trace = CORPUS / "trtllm-b200-gptoss120b-graphs/trace.sqlite.gz"
    ledgerprobe("import", trace, "-o", tmp_path, "--model", CORPUS / "configs/gpt-oss-120b.json")
    document = report(tmp_path, "--by", "term")
    (decode,), totals = document["phases"], document["totals"]
    assert (decode["steps"], document["ranks"][0]["layers"], document["warnings"]) == (51, 36, [])
    assert (totals["kernels"], totals["graph_kernels"]) == (51 * 502, 51 * 485)
    assert (totals["device_ns"], totals["device_ns"] + totals["waiting_ns"]) == (244_522_344, 268_786_849)
    assert decode["wall_ns"] / 51 == pytest.approx(4.97e6, rel=0.005)
    terms = ("input_prep", "embedding", "lm_head", "sampler")
    assert [total(select(document["rows"], term), "kernels") / 51 for term in terms] == [2, 9, 7, 15]
    product, choice = select(report(tmp_path, "--layer", 3, "--by", "kernel", "--per", "step")["rows"], "routing")
    assert "tinygemm" in product["name"]
    assert (product["weight_bytes"], choice["weight_bytes"]) == (2 * (2880 + 1) * 128, 0)


@pytest.fixture(scope="module")
def trtllm_server(tmp_path_factory):
    """Its plan, its recording alone, and its recording with its options, as the manual's recipe imports it."""
    folder, runs = CORPUS / "trtllm-b200-gptoss120b-graphs", tmp_path_factory.mktemp("trtllm")
    options, trace = folder / "options.yaml", folder / "trace.sqlite.gz"
    for name, inputs in {"plan": [options], "alone": [trace], "timed": [options, trace]}.items():
        ledgerprobe(
            "import", *inputs, "-o", runs / name, "--model", CORPUS / "configs/gpt-oss-120b.json", "--context", 1100
        )
    return runs


@pytest.mark.parametrize("recording", ["alone", "timed"])
def test_tensorrt_llms_plan_lacks_only_the_split_sums_of_its_recording(trtllm_server, recording):
    document = diff(trtllm_server / "plan", trtllm_server / recording)
    (step,) = document["ranks"][0]["steps"]
    assert (step["a"]["kernels"], step["b"]["kernels"]) == (485 - 36, 485)
    rows = select(document["changes"], kind="row")
    assert [(row["layer"], row["terms"], row["b"]["kernels"] - row["a"]["kernels"]) for row in rows] == [
        (layer, ["attn_proj"], 1) for layer in range(36)
    ]
    assert not select(document["changes"], kind="fusion")
    assert any("split-K sums" in gap and " 36 " in gap for gap in document["not_compared"])
    assert "LayerNorm" not in ledgerprobe("report", trtllm_server / "plan").stdout


def test_a_recording_of_tensorrt_llm_with_its_options_has_every_layers_bytes_and_times(trtllm_server):
    hidden, heads, kv_heads, head, experts, batch = 2880, 64, 8, 64, 128, 16
    projections = 2 * ((hidden + 1) * (heads + 2 * kv_heads) * head + (heads * head + 1) * hidden)
    expert = 3 * hidden * 2880 * (0.5 + 1 / 32) + 2 * 3 * 2880
    touched = experts * (1 - (1 - 4 / experts) ** batch)
    document = report(trtllm_server / "timed", "--per", "step")
    assert document["warnings"] == []
    for layer in range(36):
        rows = select(document["rows"], layer=layer)
        assert total(select(rows, "attn_proj"), "weight_bytes") == projections
        assert total(select(rows, "moe"), "weight_bytes") == pytest.approx(touched * expert, abs=2)
        # The options ask for an FP8 cache, and every other layer has a window of 128 tokens.
        assert (
            total(select(rows, "attention"), "kv_bytes") == batch * (1100 if layer % 2 else 128) * 2 * kv_heads * head
        )
        assert total(select(rows, "quant"), "activation_bytes") == batch * hidden * (2 + 1 + 1 / 32)
        assert all(row["device_ns"] > 0 and not row["partial"] for row in rows)
    kernels = select(report(trtllm_server / "timed", "--by", "kernel", "--per", "step")["rows"], "lm_head")
    assert [row["weight_bytes"] for row in kernels if "nvjet" in row["name"]] == [2 * hidden * 201_088]


@pytest.mark.parametrize("name", ENGINES)
def test_no_check_trips_on_a_real_recording_with_its_config(imported, name):
    checks = report(imported(name, model=True))["checks"]
    assert {(check["name"], check["holds"]) for check in checks} == {("layers", True), ("speed", True)}
