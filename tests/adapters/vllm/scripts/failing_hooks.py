"""Makes the probe's hooks raise, inside a real engine."""

import inspect
from functools import wraps

import torch

import __main__ as engines
from ledgerprobe import Probe
from ledgerprobe.probe.observe.call_log import CallLog
from ledgerprobe.probe.observe.direct.watchers import DirectCalls
from ledgerprobe.probe.observe.operators import Operator
from ledgerprobe.probe.steps.archive import Archive
from ledgerprobe.probe.steps.paths import Paths
from ledgerprobe.probe.steps.samples import Samples
from ledgerprobe.probe.steps.segment_runs import SegmentRuns
from ledgerprobe_vllm.compile_cache.watch import CacheWatch
from ledgerprobe_vllm.steps import Steps
from ledgerprobe_vllm.worker import WorkerLife

# These are the guard itself, or run on the writer's thread.
_SPARED = {"_safely", "_fail", "turn_off", "warn", "record", "_gauges"}
failing, called, probes = set(), set(), []


def _arm(*classes):
    def armed(name, method):
        @wraps(method)
        def call(self, *args, **kwargs):
            called.add(name)
            if isinstance(self, Probe):
                probes[:] = [self]
            if name in failing:
                raise RuntimeError(f"injected into {name}")
            return method(self, *args, **kwargs)

        return call

    names = set()
    for owner in classes:
        for name, method in list(vars(owner).items()):
            qualified = f"{owner.__name__}.{name}"
            if inspect.isfunction(method) and not ({name, qualified} & _SPARED or name.startswith("__")):
                setattr(owner, name, armed(qualified, method))
                names.add(qualified)
    return names


def while_serving():
    _arm(Steps, *Probe.__mro__[:-1], Samples, SegmentRuns, Paths, Archive, CallLog, Operator, DirectCalls)


def from_the_start():
    failing.update(_arm(WorkerLife))


def while_compiling():
    def fail(_watch):
        raise RuntimeError("injected into CacheWatch")

    CacheWatch._snapshot = fail


def one_at_a_time(llm):
    """For each function that serving calls: the tokens, whether the probe went off, and the modes left behind."""

    def serve(*names):
        probes[0].drop_step()
        probes[0].active, probes[0]._runs.observer.error = True, None
        probes[0]._runs.forget()
        probes[0]._instruments.due_ns = 0  # they come round by the clock, and would be met in only some turns
        called.clear()
        failing.update(names)
        return briefly(llm)

    results = {"none": [serve(), not probes[0].active, 0]}
    for name in sorted(called):
        tokens = serve(name)
        failing.clear()
        engines.generate(llm, [3], 2)
        results[name] = [tokens, not probes[0].active, torch._C._len_torch_dispatch_stack()]
    return results


def briefly(llm):
    engines.enliven(llm)
    return engines.generate(llm, [5, 9], 8)
