"""The simulation of continuous batching: against schedules done by hand, queueing theory and real servers."""

import itertools
import os
import statistics
from pathlib import Path

import pytest

from benchmarks.replayed_requests import SERVERS, compared
from ledgerprobe.analysis.capacity.simulation import Engine, Job, Simulation
from ledgerprobe.analysis.capacity.workload import Request, Workload
from tests.support.helpers import ledgerprobe
from tests.support.public_models import answer_of

CORPUS = Path(os.environ.get("LEDGERPROBE_CORPUS", "unset"))
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="LEDGERPROBE_CORPUS names no folder of recordings")


def engine(**changes):
    """A step takes 10 ms, and 1 ms more for ten tokens of prompts. A token of cache takes a byte."""
    settings = {"max_requests": 100, "max_tokens": 1000, "cache_bytes": 1e9, "bytes_per_request": 0}
    settings |= {"bytes_per_token": 1, "attention_ms": lambda length: 0}
    return Engine(**{"step_ms": lambda batch, context, prompts, tokens: 10 + tokens / 10, **settings, **changes})


def times(engine, *arrivals):
    jobs = [Job(request, sent) for sent, request in arrivals]
    Simulation(engine, jobs).run()
    return [(pytest.approx(job.first_token), pytest.approx(job.last_token)) for job in jobs]


def test_a_prompt_goes_in_chunks_and_only_its_uncached_part():
    assert times(engine(), (0, Request(2500, 11))) == [(110 + 110 + 60, 380)]
    assert times(engine(), (0, Request(2500, 11, cached=2000))) == [(60, 160)]
    squared = engine(attention_ms=lambda length: (length / 100) ** 2)
    assert times(squared, (0, Request(2500, 2, cached=1000))) == [(170 + 625 - 100, 705)]


def test_a_late_request_misses_the_step_that_is_already_scheduled_and_then_holds_up_the_others():
    # Steps begin at 20, 30, 40 and 50. That at 40 was put together at 30, and the answer takes a token of the next.
    first, second = times(engine(), (0, Request(100, 21)), (35, Request(1000, 2)))
    assert second == (50 + 109.9 + 10.1, 180)
    assert first == (20, 320)


@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"cache_bytes": 199}])
def test_a_request_waits_for_a_place(limit):
    assert times(engine(**limit), (0, Request(100, 11)), (0, Request(100, 11))) == [(20, 120), (140, 240)]


def test_a_full_cache_preempts_the_newest_request_which_is_then_read_again():
    jobs = [Job(Request(100, 101), 0), Job(Request(100, 101), 1)]
    simulation = Simulation(engine(cache_bytes=302), jobs).run()
    # The second starts two steps after the first. When they have 152 and 150 tokens, it waits for the first to end.
    assert simulation.preemptions == 1
    assert [job.last_token for job in jobs] == pytest.approx([1030, 1030 + 25 + 500])


def test_strides_of_many_steps_follow_the_growing_context():
    growing = engine(step_ms=lambda batch, context, prompts, tokens: context / 100)
    assert times(growing, (0, Request(100, 10_001))) == [(1, 1 + 10_000 * 51)]


def test_a_short_last_chunk_follows_the_long_one_through_a_pipeline():
    job = Job(Request(1100, 1), 0)
    Simulation(engine(writes=False, stages=4), [job]).run()
    assert job.first_token == pytest.approx(4 * 110 + 20)


def test_accepted_drafts_shorten_an_answer():
    assert times(engine(checked=4, gained=2.5), (0, Request(100, 101))) == [(20, 20 + 400)]


def test_each_client_sends_a_request_when_its_last_ends():
    simulation = Simulation(engine(), [Job(Request(100, 11), 0)], [Request(100, 11)] * 2).run()
    assert [job.sent for job in simulation.finished] == [0, 121, 242]


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_poisson_arrivals_wait_as_pollaczek_and_khinchine_say(load):
    gaps = Workload(100, 1, sample=5000).gaps
    jobs = [Job(Request(100, 1), sent) for sent in itertools.accumulate(20 * gap / load for gap in gaps)]
    Simulation(engine(max_requests=1, writes=False), jobs).run()
    waited = statistics.fmean(job.first_token - job.sent for job in jobs) - 20
    assert waited == pytest.approx(20 * load / (2 * (1 - load)), rel=0.1)


def test_a_sample_has_the_workloads_means_and_spread():
    prompts, answers, cached = zip(*Workload(4000, 500, prefix_hit_rate=0.3, spread=0.5).requests, strict=True)
    assert list(map(statistics.fmean, (prompts, answers, cached))) == pytest.approx([4000, 500, 1200], abs=0.1)
    assert [statistics.stdev(prompts), statistics.stdev(answers)] == pytest.approx([2000, 250], rel=0.03)


def test_a_runs_own_requests_are_the_sample():
    seen = [Request(100, 10), Request(100, 10), Request(100, 10), Request(1700, 50, 1000)]
    assert set(Workload(500, 20, prefix_hit_rate=0.5, seen=seen).requests) == set(seen)
    assert set(Workload(500, 20, seen=seen).requests) == {Request(100, 10), Request(1700, 50)}
    assert Workload(500, 20, seen=seen).context == round((30 * 105 + 50 * 1725) / 80)


@needs_corpus
@pytest.mark.parametrize("server", SERVERS)
def test_a_real_servers_arrivals_give_its_throughput_and_its_batch(server):
    figures = compared(CORPUS / "served-requests", server)
    for name, error in (("tokens a second", 0.15), ("mean batch", 0.05), ("TPOT p99, ms", 0.15)):
        measured, predicted = figures[name]
        assert predicted == pytest.approx(measured, rel=error)


@needs_corpus
def test_a_real_eager_recording_buys_no_gpus_for_its_profiler(tmp_path):
    trace, config = CORPUS / "vllm-b200-gptoss120b-tp8-eager/trace.json.gz", CORPUS / "configs/gpt-oss-120b.json"
    ledgerprobe("import", trace, "--model", config, "-o", tmp_path / "run")
    question = ("--prompt", 1000, "--answer", 200, "--requests-per-second", 40, "--tpot-ms", 30, "--mode", "together")
    (layout,) = answer_of("size", tmp_path / "run", *question)["layouts"]
    assert (layout["gpus"], layout["calibrated"]) == (8, False)
