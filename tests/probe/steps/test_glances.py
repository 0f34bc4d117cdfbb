"""Over its limit the probe only glances at steps. The scheduler and the clock here are stand-ins."""

import random
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from helpers import ledgerprobe, report
from ledgerprobe import Probe
from ledgerprobe.ledger.model import CacheLayer
from ledgerprobe.ledger.step import SegmentRun, StepTemplate
from ledgerprobe.probe import api
from ledgerprobe.probe.steps import observation_limit as budget
from ledgerprobe.probe.steps import repeats
from ledgerprobe.probe.steps.glances import Glances
from ledgerprobe.store import writer
from ledgerprobe.store.reader import read_run
from ledgerprobe_vllm.steps import step_calls
from ledgerprobe_vllm.steps.batch import HeldRequests
from ledgerprobe_vllm.steps.sizes import sizes_of

STEP_NS = 5_000_000


def sampling(temperature):
    unset = ("logit_bias", "allowed_token_ids", "logprobs", "prompt_logprobs", "structured_outputs")
    zero = ("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "top_k", "bad_words_token_ids")
    return SimpleNamespace(
        temperature=temperature, top_p=1, repetition_penalty=1, **dict.fromkeys(unset), **dict.fromkeys(zero, 0)
    )


def stand_in_scheduler(steps, arrivals):
    """Prompts with cached prefixes, cut into chunks of 16; a request sometimes waits a step."""
    choose, held, finished = random.Random(0), {}, set()
    for step in range(steps):
        running, new = [request for request in held.values() if choose.random() > 0.02], []
        if choose.random() < arrivals or not (held or finished):
            prompt = choose.randrange(1, 40)
            new.append(SimpleNamespace(req_id=str(step), prompt=prompt, num_computed_tokens=choose.randrange(prompt)))
            new[0].sampling_params, new[0].outputs = sampling(choose.choice([0, 0, 1])), 0
        tokens = {each.req_id: min(max(each.prompt - each.num_computed_tokens, 1), 16) for each in running + new}
        yield SimpleNamespace(
            scheduled_new_reqs=new,
            scheduled_cached_reqs=SimpleNamespace(
                req_ids=[each.req_id for each in running],
                num_computed_tokens=[each.num_computed_tokens for each in running],
                num_output_tokens=[each.outputs for each in running],
            ),
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=sum(tokens.values()),
            finished_req_ids=finished,
            scheduled_spec_decode_tokens={},
            new_block_ids_to_zero=None,
            kv_cache_block_copies=None,
        )
        for request in running + new:
            request.num_computed_tokens += tokens[request.req_id]
            request.outputs += request.num_computed_tokens >= request.prompt
            held[request.req_id] = request
        finished = {request.req_id for request in running + new if request.outputs and choose.random() < 0.08}
        held = {name: request for name, request in held.items() if name not in finished}


class Steps:
    """Follows a step in one segment, at a cost of its choosing."""

    def __init__(self, probe, cost_ns):
        self.probe, self.batch, self.cost_ns, self.samplers = probe, HeldRequests(probe.windows), cost_ns, {}

    def begin(self, scheduled):
        self.batch.follow(scheduled)
        self.probe.begin_step(*sizes_of(scheduled))
        self.probe.segment("forward")
        self.probe.budget.hooks_ns += self.cost_ns
        if scheduled.total_num_scheduled_tokens:
            self.samplers[api.perf_counter_ns()] = self.batch.sampling

    def end(self):
        self.probe.end_step() if self.probe.repeats.start_ns is None else self.probe.repeats.finish()

    drop, stages_writes = None, False


@pytest.fixture
def serve(monkeypatch):
    clock = [0]
    for module in (api, budget, repeats, step_calls):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: clock[0])
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 3600)
    monkeypatch.setattr(writer, "time", SimpleNamespace(thread_time_ns=lambda: 0, monotonic=time.monotonic))
    monkeypatch.setattr(budget, "ALLOWANCE_NS", 10**8)

    def execute(scheduler_output):
        clock[0] += STEP_NS
        return torch.ones(1)

    def served(run, cost_ns, steps=4000, arrivals=0.2, windows=(), flushes=True):
        clock[0], caches = 0, [CacheLayer(module=f"layer{window}", window=window) for window in windows]
        with Probe(torch.nn.Identity(), run, caches=caches) as probe:
            probe.hold_to_limit()
            followed = Steps(probe, cost_ns)
            step = step_calls.StepCalls(probe, followed, followed.batch.glance, lambda act, *args: act(*args))
            step = step.wrap_execute(execute)
            for number, scheduled in enumerate(stand_in_scheduler(steps, arrivals)):
                step(scheduled)
                if number % 150 == 1 and (flushes or number == 1):
                    probe._writer.flush()
        return read_run([run]).ranks[0], followed.samplers

    return served


@pytest.mark.parametrize("windows", [(), (4, 30)])
@pytest.mark.parametrize("arrivals", [0.02, 0.5])
def test_a_glance_keeps_a_steps_phase_sizes_and_time(tmp_path, serve, windows, arrivals):
    options = {"windows": windows, "arrivals": arrivals}
    (followed, _), (glanced, _) = (serve(tmp_path / str(cost), cost, **options) for cost in (0, 10**6))
    assert (followed.overhead.estimated_steps, set(followed.phases)) == (0, {"prefill", "mixed", "decode"})
    assert glanced.overhead.estimated_steps > 3000
    assert glanced.phases == followed.phases
    assert report(tmp_path / "0")["totals"]["basis"]["kernels"] == "operators"
    assert report(tmp_path / "1000000")["totals"]["basis"]["kernels"] == "estimated"


def test_a_request_admitted_at_a_glance_keeps_its_sampling_options(tmp_path, serve):
    (_, always), (_, sometimes) = (serve(tmp_path / str(cost), cost) for cost in (0, 200_000))
    assert set(sometimes.values()) == {"greedy", "random"}
    assert sometimes.items() < always.items()


@pytest.mark.parametrize(("cost_ns", "limit"), [(50_000, None), (500_000, None), (500_000, "2")])
def test_the_probes_time_settles_under_its_limit(tmp_path, serve, monkeypatch, cost_ns, limit):
    monkeypatch.setenv("LEDGERPROBE_MAX_OVERHEAD", limit or "")
    log, _ = serve(tmp_path, cost_ns, steps=20_000, arrivals=0.05)
    share = (log.overhead.counting_ns + log.overhead.observing_ns - budget.ALLOWANCE_NS) / (20_000 * STEP_NS)
    assert 0.6 < 100 * share / float(limit or 0.5) < 0.9


def test_the_probe_stops_glancing_while_the_disk_hangs(tmp_path, serve):
    log, _ = serve(tmp_path, 10**7, flushes=False)
    assert 0 < log.overhead.estimated_steps * STEP_NS <= 5 * 10**9


def test_on_a_gpu_the_time_that_the_host_waits_earns_credit_too(monkeypatch):
    def credit(runs_ahead):
        monkeypatch.setattr(budget, "perf_counter_ns", iter([0, 10**9]).__next__)
        spending = budget.ObservationLimit(runs_ahead)
        spending.limit, spending.credit_ns = 0.005, 0
        spending.settle(10**8, spending.overhead(0, 0, 0, 0))
        return spending.credit_ns

    assert credit(runs_ahead=True) == 10 * credit(runs_ahead=False) > 0


@pytest.mark.parametrize(("tokens", "padded", "key"), [(3, 4, 4), (4, 4, 4), (5, 8, 8), (9, 9, 0)])
def test_a_glance_takes_the_smallest_graph_with_room(tokens, padded, key):
    glances = Glances(Mock(as_estimates=lambda outline: outline))
    for graph, its_tokens in [(8, 7), (0, 20), (4, 2)]:
        passes = (SegmentRun(99, (40, 0, 1)), SegmentRun(graph, (its_tokens, 2)))
        glances.followed["mixed", False, False, graph] = StepTemplate("mixed", its_tokens, graph or 20, 2, (0,), passes)
    assert (glances.begin_spell(0), glances.begin_spell(0) > 0) == (0, True)
    passes = (SegmentRun(99, (40, 0, 1)), SegmentRun(key, (tokens, 3)))
    assert glances.predict(("mixed", tokens, 3)) == StepTemplate("mixed", tokens, padded, 3, (0,), passes)


def test_the_audit_mode_has_no_limit(tmp_path):
    with Probe(torch.nn.Identity(), tmp_path, observe="every-step") as probe:
        probe.hold_to_limit()
        assert (probe.budget.limit, probe.repeats.glances) == (None, None)


def test_the_launcher_passes_the_limit_on(tmp_path):
    done = ledgerprobe(
        "run", "-o", tmp_path / "run", "--max-overhead", "2%", "--", "printenv", "LEDGERPROBE_MAX_OVERHEAD"
    )
    assert done.stdout == "2.0\n"


@pytest.mark.parametrize("limit", ["0", "-1", "101", "nan", "lots"])
def test_the_launcher_refuses_an_impossible_limit(tmp_path, limit):
    done = ledgerprobe("run", "-o", tmp_path / "run", "--max-overhead", limit, "--", "true", status=2)
    assert (done.stderr.count("\n"), "percentage" in done.stderr, (tmp_path / "run").exists()) == (1, True, False)
