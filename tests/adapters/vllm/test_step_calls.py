"""The wrappers around a vLLM worker's step take whatever its methods take."""

from unittest.mock import Mock

import pytest
import torch

from ledgerprobe import Probe
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.patches import Patches
from ledgerprobe_vllm.steps.step_calls import StepCalls


@pytest.mark.parametrize(
    ("method", "args", "kwargs"),
    [
        (lambda grammar_output: grammar_output, (), {"grammar_output": 7}),
        (lambda renamed: renamed, (), {"renamed": 7}),
        (lambda grammar_output=7: grammar_output, (), {}),
        (lambda grammar_output, added: added, (None, 7), {}),
        (lambda *args, **kwargs: args[0], (7,), {}),
    ],
)
def test_other_versions_arguments_reach_the_worker(tmp_path, method, args, kwargs):
    with Probe(torch.nn.Identity(), tmp_path) as probe:
        calls = StepCalls(probe, steps := Mock(), Mock(), Hooks(probe, Patches()).run)
        assert calls.wrap_sample(method)(*args, **kwargs) == 7
    assert [name for name, *_ in steps.method_calls] == ["before_sampling", "end"]


@pytest.mark.parametrize("work", [None, "finished_req_ids", "new_block_ids_to_zero", "kv_cache_block_copies"])
def test_a_step_with_work_of_its_own_is_not_taken_for_a_repeat(tmp_path, work):
    scheduled = Mock(total_num_scheduled_tokens=1, scheduled_cached_reqs=Mock(req_ids=["a"]))
    scheduled.configure_mock(finished_req_ids=set(), new_block_ids_to_zero=None, kv_cache_block_copies=None)
    scheduled.configure_mock(**{work: [7]} if work else {})
    with Probe(torch.nn.Identity(), tmp_path) as probe:
        probe.repeats.until_ns, probe.repeats.requests = 2**63, 1
        calls = StepCalls(probe, steps := Mock(), Mock(), Hooks(probe, Patches()).run)
        calls.wrap_execute(lambda scheduler_output: None)(scheduled)
    assert steps.begin.called == bool(work)
