"""A diff names the kernels that changed, and says how."""

import csv
import io
import json
import re
import shutil

import pytest

from ledgerprobe.analysis.report.cache_state import name_causes
from ledgerprobe.store.records.startup import changed_factors
from tests.support import made_up_traces as made_up
from tests.support.explained import assert_the_manual_shows, upgrade_run
from tests.support.helpers import diff, ledgerprobe, select
from tests.support.plain_model import Decoder, record

NAMED = ("topkGating", "aten::new_ones", "_get_num_sampled_and_rejected_kernel")


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    directory = tmp_path_factory.mktemp("upgrade")
    return upgrade_run(directory, "0.35"), upgrade_run(directory, "0.36")


def kernel_changes(document):
    return {change["name"]: change for change in document["changes"] if change["kind"].startswith("kernel_")}


def aspects(change):
    return [difference["aspect"] for difference in change["differences"]]


def rewritten(run, copy, change):
    """`change` is given each record of the rank, and alters it in place."""
    shutil.copytree(run, copy)
    (stream,) = copy.glob("rank-*.jsonl")
    records = list(map(json.loads, stream.read_text().splitlines()))
    for each in records:
        change(each)
    stream.write_text("".join(json.dumps(each) + "\n" for each in records if each))
    return copy


def as_released(record):
    record.pop("site", None)
    record.get("graph", {}).pop("new_kernels", None)
    for launch in record.get("program", {}).get("launches", ()):
        launch.pop()


def test_an_upgrade_names_the_routing_kernel_and_the_samplers_lost_launch(upgrade):
    """In vLLM's source, 0.36 drops the sampler's `new_ones`, and has the kernel after it write those ones."""
    routing, lost, taking_over = kernel_changes(diff(*upgrade)).values()
    assert (routing["name"], routing["kind"], routing["a"]) == ("_moe_C::topk_softmax", "kernel_changed", 48)
    (arguments,) = routing["differences"]
    assert arguments["aspect"] == "template_arguments" and arguments["b"] == arguments["a"][:-1] + ", false>"
    assert (lost["name"], lost["kind"], lost["segment"]) == ("aten::new_ones", "kernel_removed", "sampler")
    assert lost["caller_a"] == "Sampler.__call__ in vllm/v1/worker/gpu/sample/sampler.py"
    (decode,) = select(lost["steps"], phase="decode")
    assert [(decode[side]["kernels"], decode[side]["activation_bytes"]) for side in "ab"] == [(1, 4), (0, 0)]
    assert (taking_over["name"], aspects(taking_over)) == (NAMED[2], ["code"])


def test_the_gate_and_the_manual_name_them(upgrade):
    gate = ledgerprobe("diff", *upgrade, "--fail-on", "kernels", "--fail-on", "bytes=1", status=1)
    assert all(name in gate.stderr and name in gate.stdout.split("\n")[0] for name in NAMED)
    assert_the_manual_shows("comparing.md", "topkGating", gate.stdout)


@pytest.mark.parametrize("format_", ["table", "markdown", "html", "json", "csv"])
def test_by_kernel_lists_them_all_in_every_format(upgrade, format_):
    printed = ledgerprobe("diff", *upgrade, "--by", "kernel", "--format", format_).stdout.replace("\\", "")
    assert all(name in printed for name in (*NAMED, "fused_moe_kernel"))


def test_by_kernel_adds_up_to_the_step(upgrade):
    rows = list(csv.DictReader(io.StringIO(ledgerprobe("diff", *upgrade, "--by", "kernel", "--format", "csv").stdout)))
    for step in diff(*upgrade)["ranks"][0]["steps"]:
        for side in "ab":
            own = [row for row in rows if row["phase"] == step["phase"]]
            assert sum(int(row[f"kernels_{side}"]) for row in own) == step[side]["kernels"]
            assert sum(int(row[f"weight_bytes_{side}"]) for row in own) == step[side]["weight_bytes"]


def test_a_run_without_call_sites_has_the_same_kernels_and_the_same_changes(upgrade, tmp_path):
    released = rewritten(upgrade[0], tmp_path / "released", as_released)
    assert diff(released, upgrade[0], "--fail-on", "kernels")["changes"] == []
    assert kernel_changes(diff(released, upgrade[1])).keys() == kernel_changes(diff(*upgrade)).keys()


def test_where_no_kernel_can_be_named_it_says_what_differs(upgrade, tmp_path):
    def with_other_graphs(record):
        as_released(record)
        if "graph" in record:
            record["graph"]["digest"] += "x"

    other = rewritten(upgrade[0], tmp_path / "other", with_other_graphs)
    verdict = ledgerprobe("diff", upgrade[0], other).stdout.split("\n")[0]
    assert re.match(
        r"The kernels are not the same\. Of the distinct graphs .*, (\d+) are only A's and \1 only", verdict
    )
    trace = made_up.eager_trace().write(tmp_path / "trace.json")
    assert "names cannot be matched" in diff(upgrade[0], trace)["ranks"][0]["why_unnamed"]


def test_a_recordings_kernel_with_other_template_arguments_is_one_change(tmp_path):
    before = made_up.eager_trace().write(tmp_path / "a.json")
    (after := tmp_path / "b.json").write_text(before.read_text().replace("mul_kernel<bf16>", "mul_kernel<bf16, 8>"))
    (change,) = kernel_changes(diff(before, after)).values()
    assert (change["kind"], change["a"], change["b"]) == ("kernel_changed", made_up.LAYERS, made_up.LAYERS)
    assert aspects(change) == ["template_arguments"]


def test_other_operands_are_named_with_what_they_did_to_the_bytes(tmp_path):
    before, after = record(tmp_path / "a", [8]), record(tmp_path / "b", [8], Decoder().double())
    silu = kernel_changes(diff(before, after))["aten::silu"]
    (operands,) = silu["differences"]
    assert (operands["aspect"], operands["b"]) == ("operands", "float64[8x80], float64[8x80]")
    assert silu["steps"][0]["b"]["activation_bytes"] == 2 * silu["steps"][0]["a"]["activation_bytes"]


def test_a_wider_model_has_the_same_kernels_on_other_operands(tmp_path):
    before, after = record(tmp_path / "a", [8]), record(tmp_path / "b", [8], Decoder(intermediate=160))
    document = diff(before, after, "--by", "kernel")
    assert document["same_kernels"] and not kernel_changes(document)
    changed = {kernel["name"] for kernel in document["kernels"] if aspects(kernel) == ["operands"]}
    assert changed == {"aten::linear", "aten::silu", "aten::mul"}


def test_a_new_version_leads_the_reasons_for_a_cold_start():
    before = {"config.version": "0.35.0", "version.torch": "2.13"}
    after = {"config.attention.new": "1", "config.cache.new": "2", "config.version": "0.36.0", "version.torch": "2.14"}
    first, second, *_ = name_causes(changed_factors(before, after)).split("; ")
    assert (first, second) == (
        "the engine's version went from 0.35.0 to 0.36.0",
        "version torch went from 2.13 to 2.14",
    )
