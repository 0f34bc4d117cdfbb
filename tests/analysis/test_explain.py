"""`explain`, on live runs, recordings, plans and the runs of an earlier release."""

import pytest

from tests.support import made_up_traces as made_up
from tests.support.explained import assert_sums_close, assert_the_manual_shows, explain, upgrade_run
from tests.support.helpers import BYTE_COLUMNS, ROOT, ledgerprobe, report
from tests.support.plain_model import HIDDEN, INTERMEDIATE, record

FORMAT_1 = ROOT / "tests/store/format-1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("run"), [10, 20, 30, 40, 77], decode_batches=[2] * 6 + [3])


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return upgrade_run(tmp_path_factory.mktemp("upgrade"), "0.36")


def shapes(launch):
    return [operand["shape"] for operand in launch["operands"]]


def test_a_terms_launches_have_their_operands_modules_and_lines(run):
    document = explain(run, "--layer", 1, "--term", "mlp_proj")
    assert (document["phase"], document["step"]["requests"]) == ("decode", 2)
    up, down = document["launches"]
    assert (up["modules"], down["modules"]) == (["layers.1.gate_up_proj"], ["layers.1.down_proj"])
    assert shapes(down) == [[2, INTERMEDIATE], [HIDDEN, INTERMEDIATE], [2, HIDDEN]]
    assert down["figures"]["weight_bytes"] == 4 * HIDDEN * INTERMEDIATE
    source = (ROOT / "tests/support/plain_model.py").read_text().split("\n")
    assert "self.down_proj(" in source[down["call_site"][0]["line"] - 1]


def test_a_step_that_was_not_observed_has_the_shapes_of_its_own_size(run):
    (step,) = (own for own in report(run, "--by", "step")["steps"] if own["tokens"] == 77)
    assert not step["observed"]
    document = explain(run, "--step", f"{step['start_ns'] / 1e9:.9f}s")
    assert document["step"]["tokens"] == 77
    assert sum(launch["figures"]["kernels"] for launch in document["launches"]) == step["kernels"]
    assert shapes(document["launches"][-1])[0] == [77, HIDDEN]
    assert not any(launch["other_bytes"] or launch["operands_seen_at_tokens"] for launch in document["launches"])
    assert_sums_close(document["launches"])


def test_a_step_adds_up_to_the_report(tmp_path):
    run = record(tmp_path, [30])
    launches, totals = explain(run)["launches"], report(run)["totals"]
    for column in ("kernels", *BYTE_COLUMNS):
        assert sum(launch["figures"][column] for launch in launches) == totals[column]


def test_like_layers_are_folded_for_people(run):
    printed = ledgerprobe("explain", run, "--term", "activation", "--batch", 3).stdout
    assert "3 requests" in printed and "1. aten::silu: activation, layers 0-2" in printed
    assert "layers.N.o_proj" in ledgerprobe("explain", run, "--term", "attn_proj", "--format", "markdown").stdout


def test_the_experts_and_the_cache_are_what_the_config_gives(experts):
    up, down = explain(experts, "--layer", 30, "--kernel", "fused_moe_kernel", "--batch", 1)["launches"]
    assert [(own["count"], own["bytes_each"]) for own in up["other_bytes"]] == [(8, 2 * 768 * 2048 * 2)]
    assert down["modules"] == ["model.layers.30.mlp.experts.routed_experts"]  # a layer that was not started
    document = explain(experts, "--layer", 30, "--term", "attention")
    (cache,) = document["launches"][0]["other_bytes"]
    assert (cache["count"], cache["bytes_each"]) == (document["step"]["context_tokens"], 2 * 4 * 128 * 2)


def test_a_kernel_that_the_usual_step_lacks_is_found_in_another(experts):
    assert explain(experts, "--term", "routing")["step"]["requests"] == 1
    document = explain(experts, "--kernel", "COUNT_AND_SORT")
    assert document["step"]["requests"] > 1 and len(document["launches"]) == 48
    assert explain(experts, "--kernel", "_prepare_prefill_inputs")["phase"] == "prefill"


def test_the_manual_shows_what_it_prints(experts):
    printed = ledgerprobe("explain", experts, "--layer", 7, "--term", "routing", "--batch", 8).stdout
    assert_the_manual_shows("explaining.md", "topkGating", printed)


def test_a_recording_has_shapes_and_times_but_no_call_sites(tmp_path):
    trace = made_up.eager_trace().write(tmp_path / "trace.json")
    _, down = explain(trace, "--layer", 2, "--term", "mlp_proj")["launches"]
    assert shapes(down)[:2] == [[2, made_up.INTERMEDIATE], [made_up.INTERMEDIATE, made_up.HIDDEN]]
    assert (down["kernels"][0]["grid"], down["inside"], down["figures"]["device_ns"]) == ([4, 1, 1], ["aten::mm"], 2000)
    assert (down["call_site"], down["modules"]) == (None, None)


@pytest.mark.parametrize("name", ["vllm", "graphs", "recording", "plan"])
def test_runs_of_an_earlier_release_give_what_they_have(name):
    document = explain(FORMAT_1 / name, "--layer", 1)
    assert_sums_close(document["launches"])
    assert {launch["call_site"] for launch in document["launches"]} == {None}
    assert any("call sites" in note for note in document["notes"])
    assert any(launch["operands"] for launch in document["launches"]) == (name != "plan")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--layer", 9), "has no launch in layer 9"),
        (("--term", "nrom"), "is not a term; the terms are input_prep"),
        (("--kernel", "gemv", "--phase", "decode"), "has no launch with 'gemv' in its name in a decode step"),
        (("--batch", 5), "has no launch in a step of 5 requests"),
        (("--rank", 1), "has no rank 1"),
        (("--step", "9h"), "the run holds no step at that time; the nearest is at"),
        (("--step", "soon"), "is not a time"),
        (("--step", "1s", "--batch", 2), "names one step"),
    ],
)
def test_what_it_cannot_find_gets_one_line(run, options, cause):
    refusal = ledgerprobe("explain", run, *options, status=2).stderr
    assert cause in refusal and refusal.count("\n") == 1
