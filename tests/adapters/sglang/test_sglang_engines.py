"""Stock `sglang.Engine` on the emulated GPU, with the probe and without it."""

import json
import re

import pytest

from tests.support.helpers import report, total
from tests.support.ledger_checks import assert_a_long_run_is_within_its_error
from tests.support.sglang.cases import CASES, PRODUCTION, fresh_start
from tests.support.sglang.starts import ENVIRONMENT, PYTHON, start
from tests.support.vllm.device_log import served_lines
from tests.support.vllm.starts import offline

for_fresh_starts = pytest.mark.parametrize("case", [fresh_start(name) for name in CASES])
BUSY_REQUESTS = 900


def assert_requests_equal_the_answers(directory):
    answers = json.loads((directory / "results.json").read_text())
    requests = report(directory / "run", "--by", "request")["requests"]
    listed = sorted((each["prompt_tokens"], each["cached_tokens"], each["output_tokens"]) for each in requests)
    assert listed == sorted((each["prompt_tokens"], each["cached_tokens"], each["given"]) for each in answers)


@for_fresh_starts
def test_the_engine_launches_the_same_with_the_probe_as_without(started, case):
    probed, bare = served_lines(started(case)), served_lines(started(case, probed=False))
    assert not list(started(case, probed=False).glob("run/rank-*"))
    assert probed == bare


@for_fresh_starts
def test_every_request_gets_its_tokens_and_kv_capacity_is_what_the_engine_says(started, case):
    answers = json.loads((started(case) / "results.json").read_text())
    assert [answer["given"] for answer in answers] == [answer["asked"] for answer in answers] != []
    (said,) = re.findall(r"max_total_num_tokens=(\d+)", (started(case) / "output.log").read_text())
    assert report(started(case) / "run")["ranks"][0]["kv_cache_tokens"] == int(said)


@for_fresh_starts
def test_each_request_is_listed_once_with_the_engines_own_counts(started, case):
    assert_requests_equal_the_answers(started(case))


@pytest.mark.engine
@pytest.mark.matrix
def test_a_busy_server_that_evicts_has_the_devices_counts(tmp_path):
    document = report(start(CASES["dense"], tmp_path, busy_requests=BUSY_REQUESTS, options=["--kernel-timing"]) / "run")
    assert_a_long_run_is_within_its_error(document, json.loads((tmp_path / "counts.json").read_text()))
    assert total(document["phases"], "steps") > BUSY_REQUESTS
    assert_requests_equal_the_answers(tmp_path)


@pytest.mark.engine
@pytest.mark.matrix
def test_drafts_that_were_accepted_beyond_the_end_are_not_counted(tmp_path):
    assert_requests_equal_the_answers(start(PRODUCTION["eagle3"], tmp_path))


@pytest.mark.engine
@pytest.mark.matrix
def test_doctor_starts_it(tmp_path):
    output = offline(
        tmp_path, "ledgerprobe", "doctor", "--python", PYTHON, env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert re.search(r"^ok +sglang +0\.5\.23; \d+ steps on an emulated H100", output, re.MULTILINE)
