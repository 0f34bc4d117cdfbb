"""Runs that a release wrote must open, whole, in every later one. Add to these; never write them again."""

import tarfile
from pathlib import Path

import pytest

from ledgerprobe.store.reader import read_run
from tests.support.helpers import BYTE_COLUMNS, diff, ledgerprobe, report, total

FORMAT_1 = Path(__file__).with_name("format-1")
# Steps, tokens, kernels, those in graphs, weight bytes and KV bytes.
FIGURES = {
    "vllm": (9, 28, 556, 0, 15_460_352, 499_712),  # a compiled tiny GPT-2 on vLLM 0.35
    "graphs": (5, 28, 340, 186, 778_240, 138_240),  # stand-in graphs, timed, with old steps rolled up
    "recording": (3, 6, 129, 82, 1_419_648, 156_672),  # of a made-up trace
    "plan": (1, 1, 35, 0, 473_344, 26_112),  # of a made-up engine
}


@pytest.mark.parametrize("name", FIGURES)
def test_a_run_of_format_1_opens_whole(name):
    run = FORMAT_1 / name
    document = report(run)
    sizes = [total(document["phases"], size) for size in ("steps", "tokens")]
    figures = [document["totals"][column] for column in ("kernels", "graph_kernels", "weight_bytes", "kv_bytes")]
    assert (*sizes, *figures) == FIGURES[name]
    assert [(log.damaged_records, log.closed) for log in read_run([run]).ranks] == [(0, True)]
    assert diff(run, run)["same_kernels"]
    assert "<html" in ledgerprobe("report", run, "--format", "html").stdout


@pytest.mark.parametrize(
    ("name", "figures", "fingerprint"),
    [
        # vLLM 0.35 with a drafter, whose adapter named each way through input preparation and the sampler
        # The release also charged the drafter's later passes for the step's tokens, and its bookkeeping for a table.
        ("variants", [31, 3829, 202_191_470_592, 6_521_526_053, 659_357_696], "d12dd1b2684639ea"),
        # SGLang 0.5.23, whose adapter marked each piece of work between steps
        ("asides", [67, 3971, 158_111_006_720, 5_000_015_528, 645_894_144], "031c2b96706f41b9"),
    ],
)
def test_a_run_that_lists_all_its_segments_gives_what_its_release_did(tmp_path, name, figures, fingerprint):
    with tarfile.open(FORMAT_1 / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    document = report(run := tmp_path / "run")
    sums = [document["totals"][column] for column in ("kernels", *BYTE_COLUMNS)]
    assert [total(document["phases"], "steps"), *sums] == figures
    # The release derived 3,881 and 4,217 launches. Sorts and their like now count as one, in a lower bound.
    assert "kernels" in document["totals"]["partial"]
    assert (document["ranks"][0]["fingerprint"], document["totals"]["sampling_error"]) == (fingerprint, {})
    assert diff(run, run, "--fail-on", "bytes=0")["changes"] == []
    assert "sampler" in ledgerprobe("budget", run, "--batch", 8, "--context", 100).stdout


def test_it_keeps_its_start_up_its_graphs_and_its_times():
    (vllm,), (graphs,), (plan,) = (report(FORMAT_1 / name)["ranks"] for name in ("vllm", "graphs", "plan"))
    assert (vllm["compile_cache"]["state"], vllm["fingerprint"]) == ("cold", "18d924799d4d574d")
    assert "VLLM_MAX_STOP_TOKEN_IDS" in vllm["compile_cache"]["why_cold"]
    assert (graphs["graphs_captured"], graphs["timed_steps"], graphs["fingerprint"]) == (4, 4, "524e17dad463942f")
    assert plan["compile_cache"]["state"] == "build-time"
    assert report(FORMAT_1 / "recording")["totals"]["device_ns"] == 258_000


def test_a_run_opens_although_its_config_is_now_refused(tmp_path):
    for path in (FORMAT_1 / "recording").iterdir():
        (tmp_path / path.name).write_text(path.read_text().replace('"model_type"', '"draft_vocab_size":9,"model_type"'))
    document = report(tmp_path)
    assert document["totals"]["kernels"]
    assert any("the config was not used" in warning for warning in document["warnings"])
