"""Fusion verdicts, bounds and findings, on a plain model and on made-up traces."""

import csv
import io
import json

import pytest
import torch

from ledgerprobe.analysis.findings.remedies import remedy
from ledgerprobe.store.records.timing import StepTimes
from tests.support import made_up_traces as made_up
from tests.support import plain_model as plain
from tests.support.helpers import ledgerprobe, report, select

ROWS = 2
ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, {}>()"
SORT = "void at_cuda_detail::cub::DeviceRadixSortOnesweepKernel<float>()"


def verdicts_of(document):
    return {verdict["term"]: verdict for verdict in document["verdicts"]}


def named(*names):
    return [(name, None, None) for name in names]


def with_layers(change):
    """The made-up forward pass and head, each layer changed."""
    layers = [kernel for _ in range(made_up.LAYERS) for kernel in change(made_up.layer(ROWS))]
    return layers + made_up.layer(ROWS)[:1] + made_up.head(ROWS)


@pytest.fixture
def reported(tmp_path):
    return lambda trace: report(trace.write(tmp_path / "trace.json"))


def test_an_eager_models_verdicts_give_what_lies_above_the_floor(tmp_path):
    document = report(plain.record(tmp_path, [5], decode_batches=[ROWS] * 3))
    verdicts, stream = verdicts_of(document), ROWS * plain.HIDDEN * 4
    norms = 2 * plain.LAYERS
    assert {term: verdict["verdict"] for term, verdict in verdicts.items()} == {
        **dict.fromkeys(("norm", "activation"), "unfused"),
        **dict.fromkeys(("rope", "sampler", "quant", "collective"), "unknown"),
        "residual": "single_kernel",
        "softmax": "fused_with",
    }
    assert {verdict["phase"] for verdict in verdicts.values()} == {"decode"}
    assert (verdicts["norm"]["launches"], verdicts["norm"]["launches_above_floor"]) == (6 * norms, 5 * norms)
    assert verdicts["norm"]["bytes_above_floor"] == norms * (5 * stream + 6 * ROWS * 4)
    assert verdicts["residual"]["bytes_above_floor"] == norms * stream
    assert verdicts["activation"]["bytes_above_floor"] == plain.LAYERS * 2 * ROWS * plain.INTERMEDIATE * 4
    assert {kernel["name"] for kernel in verdicts["activation"]["kernels"]} == {"aten::silu", "aten::mul"}
    assert verdicts["rope"]["launches_above_floor"] is None

    findings = document["findings"]
    assert [finding["terms"] for finding in findings] == [["norm"], ["residual"], ["activation"]]
    assert {finding["saves_at_most"]["time_ns"] for finding in findings} == {None}
    assert findings[0]["setting"] == "torch.compile(model)"
    assert document["bounds"][0]["limit"] == "unknown"
    assert report(tmp_path, "--phase", "prefill")["findings"][0]["phase"] == "prefill"


def test_a_softmax_of_its_own_is_a_finding(tmp_path, monkeypatch):
    def attention(q, k, v, is_causal):
        return torch.softmax(q @ k.mT, -1) @ v

    monkeypatch.setattr(plain.F, "scaled_dot_product_attention", attention)
    document = report(plain.record(tmp_path, [20]))
    softmax = verdicts_of(document)["softmax"]
    assert (softmax["verdict"], softmax["launches_above_floor"]) == ("single_kernel", plain.LAYERS)
    assert softmax["bytes_above_floor"] == plain.LAYERS * 2 * 20 * 20 * 4
    assert any("Softmax" in finding["title"] for finding in document["findings"])


def test_a_fused_engine_has_nothing_above_the_floor(reported):
    document = reported(made_up.Trace().decode(ROWS).replay(with_layers(list)))
    verdicts = verdicts_of(document)
    assert (verdicts["residual"]["verdict"], verdicts["residual"]["fused_with"]) == ("fused_with", ["norm"])
    assert {verdicts[term]["verdict"] for term in ("activation", "rope", "sampler")} == {"single_kernel"}
    assert {verdict["launches_above_floor"] for verdict in verdicts.values()} == {0, None}
    assert [finding["kind"] for finding in document["findings"]] == []


def timed(kernels, each, gap, graph):
    trace = made_up.Trace().decode(ROWS)
    trace = trace.replay(kernels) if graph else trace.eager(kernels)
    for number, event in enumerate(event for event in trace.events if event["cat"] == "kernel"):
        event |= {"ts": 1000 + number * (each + gap), "dur": each}
    return trace


@pytest.mark.parametrize(
    ("each", "gap", "graph", "limit", "waits"),
    [
        (20, 60, False, "launch", ["no_graphs"]),
        (20, 60, True, "launch", []),  # the host launched the replay long before these gaps
        (2, 0, True, "launch", []),
        (20, 0, False, "latency", []),  # 20 µs for a few kilobytes
        (20, 0, True, "unknown", []),  # a replay has no shapes
    ],
)
def test_the_bound_follows_the_timeline(reported, each, gap, graph, limit, waits):
    document = reported(timed(with_layers(list), each, gap, graph))
    assert document["bounds"][0]["limit"] == limit
    assert [finding["kind"] for finding in document["findings"]] == waits
    for finding in document["findings"]:
        assert finding["saves_at_most"]["time_ns"] == document["phases"][0]["idle_ns"]


@pytest.mark.parametrize(("launch_us", "limit", "waits"), [(1, "launch", []), (9000, "host", ["host"])])
def test_gaps_in_a_replay_are_the_hosts_only_while_it_is_still_launching(reported, launch_us, limit, waits):
    trace = timed(with_layers(list), 20, 60, graph=True)
    select(trace.events, name="cudaGraphLaunch")[0]["dur"] = launch_us
    document = reported(trace)
    assert (document["bounds"][0]["limit"], [finding["kind"] for finding in document["findings"]]) == (limit, waits)


def test_only_the_gaps_before_a_late_launch_are_the_hosts(reported):
    trace, kernels = made_up.Trace(), with_layers(list)
    for _ in range(6):
        trace.decode(ROWS).replay(kernels)
        trace.now += 200
    for event in select(trace.events, cat="kernel"):
        event["ts"] -= 995  # the device follows close behind the host
    document = reported(trace)
    (finding,) = select(document["findings"], kind="host")
    inside_replays_ns = 6 * (len(kernels) - 1) * 1000
    assert finding["saves_at_most"]["time_ns"] == pytest.approx(
        (document["phases"][0]["idle_ns"] - inside_replays_ns) / 6
    )


def test_a_live_run_on_a_gpu_is_judged_by_its_peaks_and_its_sampled_steps(tmp_path):
    """A CPU's run stands in, renamed and given the times that CUDA events would."""
    (path,) = plain.record(tmp_path, [], decode_batches=[ROWS] * 4).glob("rank-*.jsonl")
    path.write_text(path.read_text().replace('"cpu"', '"NVIDIA L4"'))
    document = report(tmp_path)
    assert (document["bounds"][0]["limit"], document["bounds"][0]["basis"]) == ("launch", "predicted")
    assert document["findings"][0]["kind"] == "no_graphs"

    with path.open("a") as file:
        print(json.dumps({"step_times": [StepTimes("decode", 2, 5000, 2000, 0, 1, 3000)]}), file=file)
    document = report(tmp_path)
    assert (document["bounds"][0]["limit"], document["bounds"][0]["basis"]) == ("host", "measured")
    first = document["findings"][0]
    assert (first["kind"], first["saves_at_most"]["time_ns"], first["shares"]["time"]) == ("host", 3000, 0.75)
    assert "4 µs a step, measured" in ledgerprobe("budget", tmp_path).stdout


def test_many_tokens_are_compute_bound(reported):
    wide = [(made_up.GEMM, "aten::mm", [[8192, 8192], [8192, 8192]])]
    kernels = with_layers(lambda layer: layer[:-1] + wide)
    trace, now = timed(kernels, 5, 0, graph=False), 1000
    for kernel, event in zip(kernels, (event for event in trace.events if event["cat"] == "kernel"), strict=True):
        event |= {"ts": now, "dur": 2000 if kernel in wide else 5}
        now += event["dur"]
    document = reported(trace)
    assert document["bounds"][0]["limit"] == "compute"


@pytest.mark.parametrize(
    ("change", "kind", "launches"),
    [
        (lambda k: k[:2] + named("vllm::rms_norm_kernel<bf16>()") * 2 + k[2:], "small_launches", 3),
        (lambda k: k[:7] + named("vllm::scaled_fp8_quant_kernel<bf16>()") + k[7:], "separate_quant", 1),
        (lambda k: k[:6] + named("ncclDevKernel_AllReduce_Sum()") + k[6:], "separate_all_reduce", 1),
        (lambda k: k[:2] + named(ELEMENTWISE.format("direct_copy_kernel")) + k[2:], "copies", 1),
        (lambda k: k[:8] + named(*map(ELEMENTWISE.format, ("silu_kernel", "MulFunctor"))) + k[9:], "unfused", 1),
    ],
)
def test_each_waste_is_found_and_priced(reported, change, kind, launches):
    finding, *others = reported(timed(with_layers(change), 20, 0, graph=True))["findings"]
    assert [other["kind"] for other in others] == ["unquantised_head"] * (kind == "separate_quant")
    saved = launches * made_up.LAYERS
    assert finding["kind"] == kind
    assert finding["saves_at_most"] == {"time_ns": 20_000 * saved, "activation_bytes": None, "launches": saved}


def test_findings_are_ranked_by_time_and_share_no_launch(reported):
    kernels = with_layers(lambda k: k[:2] + named(ELEMENTWISE.format("direct_copy_kernel")) + k[2:])
    findings = reported(timed(kernels[:-1] + named(SORT) * 9 + kernels[-1:], 20, 0, graph=True))["findings"]
    assert [(f["kind"], f["saves_at_most"]["launches"]) for f in findings] == [("sorting_sampler", 9), ("copies", 4)]


def test_an_unquantised_head_saves_time_and_no_bytes(reported):
    def quantised(layer):
        return [("marlin::Marlin<4>()" if name == made_up.GEMM else name, *rest) for name, *rest in layer]

    document = reported(timed(with_layers(quantised), 20, 0, graph=False))
    (finding,) = select(document["findings"], kind="unquantised_head")
    assert finding["saves_at_most"] == {"time_ns": 15_000, "activation_bytes": 0, "launches": 0}


def test_a_setting_that_is_in_force_is_not_suggested():
    assert "--enforce-eager" in remedy("vllm", "qk_norm", {"enforce_eager": "True"})
    compiled = {"enforce_eager": "False"}
    compiled |= {"platform": "cuda", "fusion.enable_qk_norm_rope_fusion": "False"}
    assert "enable_qk_norm_rope_fusion" in remedy("vllm", "qk_norm", compiled)
    assert remedy("vllm", "qk_norm", {**compiled, "fusion.enable_qk_norm_rope_fusion": "True"}) is None
    assert remedy("another engine", "qk_norm", {}) is None


COMPILED = {"enforce_eager": "False", "platform": "cuda", "fusion.enable_qk_norm_rope_fusion": "False"}
COMPILED |= {"fusion.fuse_norm_quant": "False", "custom_ops": "[+quant_fp8, none]"}


@pytest.mark.parametrize(
    ("cause", "where_it_does_nothing"),
    [
        ("rope", {"transformers_backend": "True"}),
        ("qk_norm", {"architectures": "[Qwen3ForCausalLM]"}),
        ("separate_quant", {"products_quantise": "True"}),
        ("separate_quant", {"custom_ops": "[none]"}),
    ],
)
def test_a_setting_is_not_suggested_where_its_trial_did_nothing(cause, where_it_does_nothing):
    assert remedy("vllm", cause, COMPILED)
    assert remedy("vllm", cause, COMPILED | where_it_does_nothing) is None


def test_sglang_is_not_told_to_raise_the_size_of_graphs_that_are_off():
    sizes = {"cudagraph_capture_sizes": "[1, 2]", "prefill_cudagraph_capture_sizes": "[4]"}
    assert "max-bs-decode" in remedy("sglang", "no_graphs", sizes | {"phase": "decode"})
    assert "max-bs-prefill" in remedy("sglang", "no_graphs", sizes | {"phase": "prefill"})
    off = dict.fromkeys(sizes, "[]")
    assert "backend-decode disabled" in remedy("sglang", "no_graphs", off | {"phase": "decode"})
    assert remedy("sglang", "no_graphs", off | {"phase": "prefill"}) is None


@pytest.mark.parametrize("start", ["=", " +", "-", "@", "\t=", "1e5"])
def test_names_stay_text_in_csv_and_in_the_terminal(tmp_path, start):
    name = f'{start}rms_norm("\x1b[2J[bold red]\u202e",\r\n:smile:)'
    kernels = with_layers(lambda layer: layer[:2] + named(name) * 2 + layer[2:])
    trace = timed(kernels, 20, 0, graph=True).write(tmp_path / "=\x1b[31m.json")
    done = ledgerprobe("report", trace, "--by", "kernel", "--format", "csv")
    (cell,) = (row["name"] for row in csv.DictReader(io.StringIO(done.stdout)) if "smile" in row["name"])
    assert cell[0] in "'?"
    assert "small launches" in done.stderr
    for output in (ledgerprobe("report", trace).stdout, ledgerprobe("budget", trace, "--context", 5).stdout):
        assert output.replace("\n", "").isprintable()
    assert "[bold red]" in ledgerprobe("report", trace, "--by", "kernel").stdout
