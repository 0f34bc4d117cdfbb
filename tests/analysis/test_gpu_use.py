"""The GPUs' counters in a report, against arithmetic on made-up ones."""

import shutil

import pytest
from pytest import approx

from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.plain_model import record
from tests.support.stand_in_counters import (
    BYTES_A_SECOND,
    SERVES_FROM,
    SERVES_UNTIL,
    TOKENS_A_SECOND,
    WATTS,
    add_counters,
    counted_run,
    serve_on,
    span,
    steady_spans,
)

SERVING = range(SERVES_FROM, SERVES_UNTIL)


@pytest.fixture(scope="module")
def uncounted(tmp_path_factory):
    return serve_on(tmp_path_factory.mktemp("one") / "run", "a")


@pytest.fixture
def run(uncounted, tmp_path):
    return shutil.copytree(uncounted, tmp_path / "run")


def figures(run, *options):
    counters = report(run, *options)["gpu_counters"]
    return counters["gpus"][0] | {"joules_per_token": counters["engines"][0]["joules_per_token"]}


def test_the_figures_are_for_the_time_of_serving_and_each_has_its_basis(run):
    found = figures(add_counters(run, steady_spans()), "--layer", 1)
    assert (found["time_ns"], found["watts"], found["dram_bytes_per_second"]) == (20 * 10**9, WATTS, BYTES_A_SECOND)
    assert found["ledger_bytes_per_second"] == approx(total(report(run)["rows"]) / 20)
    assert found["joules_per_token"] == WATTS / TOKENS_A_SECOND
    measured = dict.fromkeys(("watts", "dram_bytes_per_second"), "measured")
    assert found["basis"] == measured | {"ledger_bytes_per_second": "operands"}


def test_a_reading_that_began_in_start_up_is_left_out_with_its_steps(run):
    spans = [span(SERVES_FROM - 0.25, 700), *(span(at + 0.75) for at in SERVING)]
    found = figures(add_counters(run, spans))
    assert (found["time_ns"], found["joules_per_token"]) == (19 * 10**9, WATTS / TOKENS_A_SECOND)
    assert found["ledger_bytes_per_second"] == approx(total(report(run)["rows"]) / 20)


def test_a_window_has_its_own_figures_and_a_short_one_has_none(run):
    add_counters(run, [span(at, 100 if at < 20 else 300) for at in range(40)])
    windows = (("--until", "20s"), ("--since", "20s"), (), ("--since", "-4s"))
    assert [figures(run, *window)["watts"] for window in windows] == [100, 300, 200, None]
    assert "less than 5 s" in figures(run, "--since", "-4s")["why_unknown"]


@pytest.mark.parametrize(("missing", "watts"), [(2, WATTS), (5, None)])
def test_a_figure_needs_nine_tenths_of_the_time(run, missing, watts):
    spans = [span(at)._replace(millijoules=0, energy_ns=0) if 15 <= at < 15 + missing else span(at) for at in SERVING]
    found = figures(add_counters(run, spans))
    assert (found["watts"], found["joules_per_token"]) == (watts, watts and watts / TOKENS_A_SECOND)
    assert found["dram_bytes_per_second"] == BYTES_A_SECOND


@pytest.mark.parametrize(
    ("gpus", "replicas", "joules_a_second"),
    [("ab", 1, 2 * WATTS), ("aa", 1, WATTS), ("ab", 2, WATTS), ("aa", 2, WATTS / 2), ("ab", None, None)],
)
def test_energy_is_summed_over_gpus_and_tokens_over_replicas(tmp_path, gpus, replicas, joules_a_second):
    document = report(counted_run(tmp_path, gpus, replicas))
    [engine] = document["gpu_counters"]["engines"]
    assert engine["joules_per_token"] == (joules_a_second and joules_a_second / TOKENS_A_SECOND)
    assert len(document["gpu_counters"]["gpus"]) == len(set(gpus))
    for gpu in document["gpu_counters"]["gpus"]:
        own_bytes = sum(total(select(document["rows"], rank=rank)) for rank in gpu["ranks"])
        assert (gpu["ledger_bytes_per_second"], gpu["watts"]) == (approx(own_bytes / 20), WATTS)


@pytest.mark.parametrize("split", [{"attn_dp_size": "2"}, {"enable_attention_dp": "True", "tensor_parallel_size": "2"}])
def test_under_data_parallel_attention_each_rank_has_tokens_of_its_own(tmp_path, split):
    add_counters(serve_on(tmp_path, "ab", **split), steady_spans())
    assert figures(tmp_path)["joules_per_token"] == WATTS / TOKENS_A_SECOND


def test_energy_for_each_token_needs_every_ranks_gpu(tmp_path):
    add_counters(serve_on(tmp_path, "ab"), steady_spans(), only="a")
    assert (figures(tmp_path)["watts"], figures(tmp_path)["joules_per_token"]) == (WATTS, None)
    assert figures(tmp_path, "--rank", 1)["why_unknown"] == "its counters were not read"
    next(tmp_path.glob("rank-1-*")).unlink()
    assert "ranks are missing" in report(tmp_path)["gpu_counters"]["engines"][0]["why_unknown"]


def test_damaged_and_repeated_spans_are_left_out(run):
    add_counters(run, [each for at in SERVING for each in (span(at, -5), span(at), span(at, 900))])
    with next(run.glob("counters-*")).open("a") as file:
        file.write(f'[1,2,{"9" * 400},1,1,1]\n{{"a":1}}\n[1,')
    assert figures(run)["watts"] == WATTS


@pytest.mark.parametrize("format_", ["table", "markdown", "html"])
def test_each_page_says_that_they_are_the_whole_devices(run, format_):
    page = " ".join(ledgerprobe("report", add_counters(run, steady_spans()), "--format", format_).stdout.split())
    assert all(words in page for words in ("3 MB/s", "200 W", "25 J, measured", "other processes included"))


def test_a_run_with_no_gpu_says_nothing_of_counters(tmp_path):
    assert report(record(tmp_path, [4]))["gpu_counters"] == {"gpus": [], "engines": []}
    assert "counters" not in ledgerprobe("report", tmp_path).stdout
