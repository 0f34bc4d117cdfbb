"""Things that befall a real engine while it serves."""

import gc
import os
import shutil
import signal
import time
from pathlib import Path

import torch
from failing_hooks import briefly

import __main__ as engines
from ledgerprobe import Probe
from ledgerprobe.probe.observe.call_log import CallLog
from ledgerprobe.store.flushing import FLUSH_SECONDS


def the_probe():
    gc.unfreeze()  # vLLM hides its objects from the collector
    (probe,) = (each for each in gc.get_objects() if type(each) is Probe and each.active)
    return probe


def _served_around(llm, mishap):
    first = briefly(llm)
    time.sleep(2 * FLUSH_SECONDS)
    mishap(Path(os.environ["LEDGERPROBE_RUN"]).resolve())
    during = briefly(llm)
    time.sleep(2 * FLUSH_SECONDS)
    return [first, during, briefly(llm)]


def full_disk(llm):
    def fill(run):
        with open("/dev/full", "wb") as full:
            for descriptor in Path("/proc/self/fd").iterdir():
                if descriptor.resolve().parent == run:
                    os.dup2(full.fileno(), int(descriptor.name))

    return _served_around(llm, fill)


def deleted_run(llm):
    return _served_around(llm, shutil.rmtree)


def broken_probe(llm):
    """A batch of a new size has to be observed, which is when the probe fails."""
    first = briefly(llm)
    CallLog.add = lambda *_: 1 / 0
    engines.generate(llm, [4, 6, 8], 3)
    return [first, briefly(llm)]


def forked_child(llm):
    """The child inherits steps that are not written yet, serves some more, and closes its probe."""
    first = briefly(llm)
    if (child := os.fork()) == 0:
        is_changed = briefly(llm) != first
        the_probe().close()
        os._exit(is_changed)  # vLLM's finalizers crash in a forked child, with or without the probe
    return [first, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), briefly(llm)]


def _interrupted(llm, steps):
    """Whether Ctrl-C inside the step after these reached the caller, and the modes left behind."""
    forwards = []

    def count(*_):
        forwards.append(None)
        if len(forwards) > steps:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    llm.apply_model(lambda model: model.register_forward_hook(count))
    try:
        engines.generate(llm, [5], 20)
    except KeyboardInterrupt:
        return [True, torch._C._len_torch_dispatch_stack()]
    return [False, None]


def ctrl_c_in_an_observed_step(llm):
    return _interrupted(llm, 1)


def ctrl_c_in_an_ordinary_step(llm):
    return _interrupted(llm, 8)
