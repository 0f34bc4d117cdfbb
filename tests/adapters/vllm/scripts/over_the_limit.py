"""Workloads served twice: as usual, and then with the probe's allowance spent, which would take many minutes."""

import gc

import __main__ as engines
from ledgerprobe import Probe


def the_probe():
    gc.unfreeze()  # vLLM hides its objects from the collector
    (probe,) = (each for each in gc.get_objects() if type(each) is Probe and each.active)
    return probe


def spend_all(probe):
    with probe._writer._lock:
        probe.budget.credit_ns = probe.budget.most_hooks_ns = -1e9


def _twice(llm, workload):
    first = workload(llm)
    assert llm.reset_prefix_cache()
    spend_all(the_probe())
    return [first, workload(llm)]


def varied_twice(llm):
    return _twice(llm, engines.varied_then_check_compiled_code)


def batch_twice(llm):
    return _twice(llm, engines.batch)
