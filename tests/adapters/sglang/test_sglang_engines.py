"""Stock `sglang.Engine` on the emulated GPU, with the probe and without it."""

import json
import re

import pytest

from tests.support.helpers import report, total
from tests.support.ledger_checks import assert_a_long_run_is_within_its_error
from tests.support.sglang.cases import CASES, fresh_start
from tests.support.sglang.starts import ENVIRONMENT, PYTHON, start
from tests.support.vllm.device_log import served_lines
from tests.support.vllm.starts import offline

for_fresh_starts = pytest.mark.parametrize("case", [fresh_start(name) for name in CASES])
BUSY_REQUESTS = 900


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


@pytest.mark.engine
@pytest.mark.matrix
def test_a_busy_server_that_evicts_has_the_devices_counts(tmp_path):
    document = report(start(CASES["dense"], tmp_path, busy_requests=BUSY_REQUESTS, options=["--kernel-timing"]) / "run")
    assert_a_long_run_is_within_its_error(document, json.loads((tmp_path / "counts.json").read_text()))
    assert total(document["phases"], "steps") > BUSY_REQUESTS


@pytest.mark.engine
@pytest.mark.matrix
def test_doctor_starts_it(tmp_path):
    output = offline(
        tmp_path, "ledgerprobe", "doctor", "--python", PYTHON, env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert re.search(r"^ok +sglang +0\.5\.23; \d+ steps on an emulated H100", output, re.MULTILINE)
