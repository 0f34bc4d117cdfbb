"""Makes the probe's hooks raise, inside a real engine."""

import inspect
from functools import wraps

import torch

import __main__ as engines
from ledgerprobe import Probe
from ledgerprobe.probe.archive import Archive
from ledgerprobe.probe.direct_calls import DirectCalls
from ledgerprobe.probe.keys import Keys
from ledgerprobe.probe.operators import Operator
from ledgerprobe.probe.passes import Passes
from ledgerprobe.probe.recording import Recording
from ledgerprobe.probe.repeats import Repeats
from ledgerprobe_vllm.compile_cache import CacheWatch
from ledgerprobe_vllm.steps import StepHooks
from ledgerprobe_vllm.worker import WorkerHooks

# These put hooks in place, or are the guard itself.
_SPARED = {
    "_around",
    "_safely",
    "turn_off",
    "warn",
    "record",
    "_gauges",
    "complete",
    "watch_captures",
}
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
            if inspect.isfunction(method) and name not in _SPARED and not name.startswith("__"):
                setattr(owner, name, armed(qualified := f"{owner.__name__}.{name}", method))
                names.add(qualified)
    return names


def while_serving():
    _arm(StepHooks, Probe, Passes, Keys, Archive, Recording, Operator, DirectCalls, Repeats)


def from_the_start():
    failing.update(_arm(WorkerHooks))


def while_compiling():
    def fail(_watch):
        raise RuntimeError("injected into CacheWatch")

    CacheWatch._snapshot = fail


def one_at_a_time(llm):
    """For each function that serving calls: the tokens, whether the probe went off, and the modes left behind."""

    def turn_on_again():
        probes[0].drop_step()
        probes[0].active, probes[0]._passes.observer.error = True, None
        probes[0]._passes.keys.forget()

    turn_on_again()
    called.clear()
    results = {"none": [briefly(llm), not probes[0].active, 0]}
    for name in sorted(called):
        turn_on_again()
        failing.add(name)
        tokens = briefly(llm)
        failing.clear()
        engines.generate(llm, [3], 2)
        results[name] = [tokens, not probes[0].active, torch._C._len_torch_dispatch_stack()]
    return results


def briefly(llm):
    engines.enliven(llm)
    return engines.generate(llm, [5, 9], 8)
