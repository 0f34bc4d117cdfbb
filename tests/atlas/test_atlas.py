"""The atlas's data, against the reference ledger, the public configs and a fresh start."""

import json
import os
from pathlib import Path

import pytest

from atlas.commands import budget
from atlas.entries import ENTRIES, SET_UPS, TITLES, entry
from atlas.ledgers import STEPS, emulated_rows, planned_rows
from atlas.real_server import recorded_rows
from atlas.rendering import atlas_page, render
from atlas.tables import AtlasEntry, Sum, entries_of, read_csv
from ledgerprobe.model.architecture import read_architecture
from tests.support.atlas_runs import ENTRIES as STORED_ENTRIES
from tests.support.helpers import ROOT, diff, ledgerprobe, report, select
from tests.support.plain_runs import stored_vllm_run
from tests.support.public_models import answer_of

ATLAS = {each.facts["command"]: each for each in entries_of(read_csv(ROOT / "docs/atlas.csv"))}
OF_MODELS = [start for start in ENTRIES if start.model not in SET_UPS]
PUBLIC = Path(os.environ.get("LEDGERPROBE_CORPUS", "unset"), "configs")
STALE = "docs/atlas.csv is stale; run make atlas"


def as_in_the_csv(rows):
    return [{name: None if value == "" else value for name, value in row.items()} for row in rows]


def whole_step(rows, step):
    return Sum([row for row in rows if (row["phase"], row["batch"], row["context"]) == step])


def test_the_csv_has_every_entry_and_a_plan_beside_each_model():
    assert len(ENTRIES) >= 20
    assert {command for command, each in ATLAS.items() if not each.is_predicted} == {each.command for each in ENTRIES}
    assert [each.model for each in ATLAS.values() if each.is_predicted] == list(TITLES)


def test_the_page_shows_the_csv_files():
    assert (ROOT / "docs/atlas.md").read_text() == atlas_page(), "run python -m atlas.rendering"


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs LEDGERPROBE_CORPUS")
def test_the_real_servers_layer_is_that_of_its_recording_and_stands_beside_both_engines():
    rows = read_csv(ROOT / "docs/real-server.csv")
    assert select(rows, source="recorded") == recorded_rows()
    assert sum(row["kernels"] for row in recorded_rows()) * 36 + 17 == 485  # 17 are outside the layers
    assert {row["engine"] for row in select(rows, source="emulated")} == {"vllm", "sglang"}


def test_the_part_on_fusion_holds_the_default_start_against_the_plain_one():
    default = ATLAS[entry("llama-3-8b", "vllm").command]
    part = render("fusion-and-cache.md", entries=list(ATLAS.values()), plain=default, eager=default, cold_and_warm=[])
    assert "| all bytes, default against plain | same | same | same | same |" in part


@pytest.mark.parametrize("step", STEPS[:3], ids=lambda step: step.title)
def test_each_rank_has_half_of_the_experts_work_in_the_model_and_in_its_drafter(step):
    """A request has a token and a draft, which both go through the 58 layers with experts, and then the drafter's."""
    entry_, for_a_token = ATLAS[entry("deepseek-v3-mtp", "vllm").command], 8 * 6 * 7168 * 2048 // 2
    assert entry_.at(step, "moe").of("flops") == 58 * 2 * step.batch * for_a_token
    assert entry_.at(step, "draft+moe").of("flops") == 2 * step.batch * for_a_token


@pytest.mark.parametrize(
    "each",
    [each for each in ATLAS.values() if each.model not in SET_UPS],
    ids=lambda each: f"{each.model}-{each.engine}-{each.gpu}",
)
def test_an_entrys_flops_equal_the_reference_ledgers(each):
    for step in STEPS:
        reference = budget(f"atlas/models/{each.model}.json", *step, "--tp", each.facts["tp"])["totals"]
        assert whole_step(each.rows, step).of("flops") == reference["flops"]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs LEDGERPROBE_CORPUS")
@pytest.mark.parametrize(
    "model", ["llama-3-8b", "qwen3-8b", "qwen3-30b-a3b", "gpt-oss-20b", "deepseek-v3", "qwen3.5-27b"]
)
def test_a_config_has_the_public_models_shape(model):
    folders = (ROOT / "atlas/models", PUBLIC)
    ours, public = (read_architecture(json.loads((folder / f"{model}.json").read_text())) for folder in folders)
    assert (ours.layers, ours.head, ours.tied) == (public.layers, public.head, public.tied)


@pytest.mark.engine
def test_a_fresh_emulation_equals_its_entry_and_every_command_takes_it(tmp_path, stored_run):
    start, run = entry("llama-3-8b", "vllm"), tmp_path / "run"
    start.record(run)
    assert as_in_the_csv(emulated_rows(start, run)) == ATLAS[start.command].rows, STALE

    document = report(run)
    assert document["run"]["emulated"]
    assert document["run"]["model"] == "llama-3-8b"
    assert [phase["phase"] for phase in document["phases"]] == ["prefill", "decode"]
    steps = diff(run, stored_run("llama-3-8b-sglang"), "--batch", 32, "--context", 1024)["ranks"][0]["steps"]
    assert steps[0]["a"]["flops"] == steps[0]["b"]["flops"] > 0
    workload = ("--prompt", 1000, "--answer", 200, "--requests-per-second", 5)
    assert answer_of("size", run, *workload)["layouts"][0]["gpus"] == 1


def test_a_plan_equals_its_entry():
    rows = planned_rows(entry("llama-3-70b", "vllm"))
    assert as_in_the_csv(rows) == ATLAS[rows[0]["command"]].rows, STALE


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED_ENTRIES)
def test_a_stored_run_still_reads_as_its_entry(name, stored_run):
    start = STORED_ENTRIES[name]
    ours = AtlasEntry(as_in_the_csv(emulated_rows(start, stored_run(name))))
    assert [ours.at(step) for step in STEPS] == [ATLAS[start.command].at(step) for step in STEPS], STALE


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED_ENTRIES)
def test_a_stored_runs_ledger_balances(name, stored_run):
    assert {check["holds"] for check in report(stored_run(name))["checks"]} == {True}


@pytest.mark.parametrize("start", OF_MODELS, ids=lambda start: f"{start.model}-{start.engine}-{start.gpu}")
def test_no_entry_counts_a_weight_twice_or_a_table_whole(start):
    """Padded experts and unpacked projections are all that an engine reads beyond the config's weights."""
    for step in STEPS:
        ours, reference = ATLAS[start.command].at(step), budget(start.config, *step, "--tp", start.tp)["totals"]
        most = 1.08 if start.model == "gpt-oss-20b" else 1.03
        assert 1 <= round(ours.of("weight_bytes") / reference["weight_bytes"], 3) < most
        assert ours.of("activation_bytes") < 2 * reference["activation_bytes"]


@pytest.mark.parametrize("step", STEPS[2:], ids=["its own kernel", "NCCL's"])
def test_sglangs_all_reduce_reads_and_writes_the_stream(step, stored_run):
    stream_bytes = step.batch * (step.context if step.phase == "prefill" else 1) * 8192 * 2
    size = ("--phase", step.phase, "--batch", step.batch, "--context", step.context)
    (row,) = select(answer_of("budget", stored_run("sglang-all-reduce"), *size)["rows"], "collective", layer=5)
    assert row["kernels"] == 2
    assert row["activation_bytes"] == pytest.approx(2 * 2 * stream_bytes, abs=64)  # and a few addresses


def test_a_scaled_model_that_would_not_fit_says_so(stored_run):
    output = ledgerprobe("budget", stored_run("small-fp8-products"), "--batch", 1, "--context", 100)
    assert "629 GiB here, which one H100 cannot hold" in output.stdout + output.stderr


def test_what_cannot_save_a_hundredth_of_the_predicted_step_is_no_finding(stored_run, tmp_path):
    """The sampler's 6 spare launches take 23 µs: much for three layers of Llama-3-8B, and 0.3% for all of them."""
    document = report(stored_run("llama-3-8b-vllm"), "--phase", "decode")
    (sampler,) = select(document["verdicts"], title="sampler")
    assert sampler["verdict"] == "unfused"
    assert document["findings"] == []
    three_layers = report(stored_vllm_run(tmp_path), "--phase", "decode")["findings"]
    assert "The sampler takes many launches" in [finding["title"] for finding in three_layers]
