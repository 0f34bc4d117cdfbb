"""Over HTTP on the emulated GPU: each planted delay is named, and token counts equal the server's own `usage`."""

import json
import re

import pytest

from tests.support.helpers import explained_requests, report, total
from tests.support.planted_servers import plant_in_sglang, plant_in_vllm

pytestmark = [pytest.mark.engine, pytest.mark.matrix]
DRAFTS = json.dumps({"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 3})
TWO_SHARDS = ("--tensor-parallel-size", 2, "-cc.pass_config.fuse_allreduce_rms=false")
SERVERS = {
    "vllm": plant_in_vllm,
    # Its scheduler has a process of its own, and schedules more tokens than it keeps.
    "vllm-shards-drafts": lambda path: plant_in_vllm(path, *TWO_SHARDS, "--speculative-config", DRAFTS, gpus="H100:2"),
    "sglang": plant_in_sglang,
    "sglang-shards": lambda path: plant_in_sglang(path, "--tp-size", 2, gpus="H100:2"),
}


class Planted:
    def __init__(self, name, directory):
        self.engine, self.run = name.partition("-")[0], directory / "run"
        self.answers = json.loads((directory / "answers.json").read_text())
        self.log = (directory / "output.log").read_text()

    def requests(self, part):
        return explained_requests(self.run, self.answers[part]["id"])

    def causes(self, part):
        (request,) = self.requests(part)
        return {cause["kind"]: cause for cause in request["causes"]}


@pytest.fixture(scope="module", params=SERVERS)
def planted(request, tmp_path_factory):
    return Planted(request.param, SERVERS[request.param](tmp_path_factory.mktemp(request.param)))


def test_token_counts_equal_the_servers_usage_and_times_lie_within_the_clients(planted):
    tested_below = ("two choices", "hangs up", "stop string")
    single = {part: answer for part, answer in planted.answers.items() if part not in tested_below}
    for part, answer in single.items():
        (request,), usage = planted.requests(part), answer["usage"]
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        counts = [request[key] for key in ("prompt_tokens", "cached_tokens", "output_tokens", "state")]
        assert counts == [usage["prompt_tokens"], cached, usage["completion_tokens"], "finished"], part
        assert 0 < request["queue_ns"] < request["ttft_ns"] < answer["ttft_ns"], part
        assert answer["latency_ns"] - 500e6 < request["latency_ns"] < answer["latency_ns"], part
        assert total(request["causes"], "time_ns") == pytest.approx(request["latency_ns"], abs=20), part
    assert planted.requests("repeats a prefix")[0]["cached_tokens"] >= 64


def test_choices_are_found_and_a_client_that_hung_up_is_aborted(planted):
    # SGLang gives each choice an id of its own, and its client one of those.
    assert [each["output_tokens"] for each in planted.requests("two choices")] == [5] * (
        2 if planted.engine == "vllm" else 1
    )
    (request,) = planted.requests("hangs up")
    assert request["state"] == "aborted" and 0 < request["output_tokens"] < 3000


def test_a_request_that_met_its_stop_string_is_not_called_aborted(planted):
    (request,) = planted.requests("stop string")
    assert planted.answers["stop string"]["usage"]["completion_tokens"] == 1
    # vLLM's scheduler gets the same message for it as for a client that hung up.
    assert request["state"] == ("ended" if planted.engine == "vllm" else "finished")


def test_no_request_is_listed_twice_and_together_they_have_the_ranks_bytes(planted):
    requests = report(planted.run, "--by", "request")["requests"]
    assert len({request["engine_id"] for request in requests}) == len(requests) >= len(planted.answers)
    assert sum(request["bytes_share"] or 0 for request in requests) == pytest.approx(1, abs=0.03)
    assert {request["device_share"] for request in requests} == {None}


def test_the_long_prompt_is_named_for_the_request_that_it_delayed(planted):
    delayed, (long,) = planted.causes("beside the long prompt")["other_prompts"], planted.requests("long prompt")
    assert [(prompt["id"], prompt["tokens"]) for prompt in delayed["prompts"]] == [(long["id"], 3000)]
    assert "3,000 tokens of its prompt" in planted.causes("long prompt")["prefill"]["detail"]
    assert "other_prompts" not in planted.causes("alone")


def test_the_preemptions_are_those_that_the_engine_counts(planted):
    crowd = [f"crowd {number}" for number in range(4)]
    preempted = [part for part in crowd if "preemption" in planted.causes(part)]
    assert preempted == [part for part in crowd if planted.requests(part)[0]["preemptions"]] != []
    metrics = (planted.run.parent / "metrics.txt").read_text()
    counted = re.findall(r"^\w+:num_(?:preemptions|retracted_requests)_total\S* (\S+)$", metrics, re.MULTILINE)
    assert total(report(planted.run, "--by", "request")["requests"], "preemptions") == max(map(float, counted))


def test_the_compile_is_named_for_the_requests_that_met_it(planted):
    name = "_topk_log_softmax_kernel" if planted.engine == "vllm" else "apply_scaling_penalties"
    assert name in planted.causes("beside the compile")["compile"]["detail"]
    assert name in planted.causes("unusual")["compile"]["detail"]
    assert name not in planted.causes("beside the long prompt").get("compile", {"detail": ""})["detail"]
    if planted.engine == "vllm":
        assert f"JIT compilation during inference: {name}" in planted.log


def test_the_run_holds_no_token_of_a_request(planted):
    (path,) = planted.run.glob("requests-*")
    assert path.stat().st_size < 250 * len(planted.answers) + 30 * 200  # 200 pieces of prompts, which have 7,000 tokens
