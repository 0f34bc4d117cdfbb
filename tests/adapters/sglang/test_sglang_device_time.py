"""Stock SGLang on an emulated GPU whose work was given durations, which only these tests may show."""

from dataclasses import replace

import pytest

from tests.support import scripted_times
from tests.support.sglang.cases import CASES, fresh_start
from tests.support.sglang.starts import start

TIMED = ("dense", "eager", "experts", "tensor-parallel")


def started_with(case, directory, variables, **options):
    return start(replace(CASES[case], env=CASES[case].env | variables), directory, **options)


@pytest.mark.parametrize("case", [fresh_start(name) for name in TIMED])
def test_every_rows_time_and_count_equal_the_devices(tmp_path, case):
    scripted_times.assert_a_timed_run_equals_the_device(started_with(case, tmp_path, scripted_times.EVERY_STEP))


@pytest.mark.engine
@pytest.mark.matrix
def test_a_busy_servers_steps_and_kernels_have_the_devices_time(tmp_path):
    variables = scripted_times.while_serving(unit_ns=scripted_times.DEVICE_BOUND_UNIT_NS)
    started_with("dense", tmp_path, variables, busy_requests=400, options=["--kernel-timing"])
    scripted_times.assert_a_busy_run_has_the_devices_time(tmp_path)
