"""A made-up engine on a scripted clock, so that each request's times are known by arithmetic."""

import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn

from ledgerprobe import Probe
from ledgerprobe.probe import api, request_notes, step_calls
from ledgerprobe.store.records.startup import LateCompile
from ledgerprobe.store.records.step import phase_of

MS = 10**6
DECODE_MS, PROMPT_TOKENS_A_MS, HOST_MS = 10, 10, 1


class ScriptedEngine:
    def __init__(self, probe, model, clock):
        self.probe, self._model, self._clock = probe, model, clock
        self._lengths, self._outputs = {}, {}

    def wait(self, milliseconds):
        self._clock[0] += round(milliseconds * MS)

    def step(self, decoding=(), prompts=(), compile_ms=0, stall_ms=0):
        """Each prompt is an id, its whole length, the tokens that run now and, if it is new, the wait in ms."""
        sizes = [(self._lengths.get(name, 0), tokens) for name, _, tokens, *_ in prompts]
        cached = [before for before, _ in sizes] + [self._lengths[name] for name in decoding]
        tokens = [added for _, added in sizes]
        self.probe.begin_step(phase_of(len(prompts), len(decoding)), tokens, cached)
        answering = list(decoding)
        for name, length, added, *waited in prompts:
            before = self._lengths.get(name, 0)
            self.probe.note_prompt(name, length, before, added, waited[0] * MS if waited else None)
            self._lengths[name] = before + added
            if before + added >= length + self._outputs.get(name, 0):
                answering.append(name)
        self.probe.segment("forward", bool(prompts))
        self._model(torch.ones(sum(tokens) + len(decoding), 8))
        if compile_ms:
            self.probe.record("compile", LateCompile("planted", compile_ms * MS, self._clock[0]))
        self.wait(DECODE_MS + sum(tokens) / PROMPT_TOKENS_A_MS + compile_ms + stall_ms)
        self.probe.end_step()
        self.wait(HOST_MS)
        for name in answering:
            self._lengths[name] += name in decoding
            self._outputs[name] = self._outputs.get(name, 0) + 1
            self.probe.note_first_token(name)

    def cache(self, name, tokens):
        """So many tokens of the request's prompt will be found in the prefix cache."""
        self._lengths[name] = tokens

    def decode(self, steps, *names):
        for _ in range(steps):
            self.step(names)

    def preempt(self, name):
        self.probe.note_preemption(name)
        self._lengths[name] = 0

    def finish(self, name, aborted=False):
        self.probe.note_finish(name, self._outputs.pop(name, 0), aborted)
        del self._lengths[name]

    def serve(self, name, decodes=3, waited_ms=0):
        self.step(prompts=[(name, 20, 20, waited_ms)])
        self.decode(decodes, name)
        self.finish(name)

    def flush(self):
        self.probe._writer.flush()
        self.probe._notes.flush()


@contextmanager
def scripted_engine(run, ago_seconds=3600, **options):
    clock, model, began_ns = [0], nn.Linear(8, 64), time.time_ns()
    with ExitStack() as stack:
        for module in (api, step_calls, request_notes):
            stack.enter_context(patch.object(module, "perf_counter_ns", lambda: clock[0]))
        stack.enter_context(patch.object(api, "time", SimpleNamespace(time_ns=lambda: began_ns - ago_seconds * 10**9)))
        stack.enter_context(torch.inference_mode())
        engine = ScriptedEngine(stack.enter_context(Probe(model, run, **options)), model, clock)
        engine.wait(1000)
        yield engine


def eventful_run(run):
    """A bystander decodes through a long prompt, a compile and a stall, while a third request is preempted."""
    with scripted_engine(run) as engine:
        engine.step(prompts=[("bystander", 20, 20, 5)])
        engine.decode(30, "bystander")
        engine.step(["bystander"], [("long", 2000, 1000, 7)])
        engine.step(["bystander"], [("long", 2000, 1000)])
        engine.finish("long")
        engine.step(["bystander"], compile_ms=500)
        engine.step(["bystander"], [("victim", 100, 100, 300)])
        engine.decode(9, "bystander", "victim")
        engine.preempt("victim")
        engine.decode(19, "bystander")
        engine.step(["bystander"], stall_ms=400)
        engine.finish("bystander")
        engine.step(prompts=[("victim", 100, 110)])
        engine.finish("victim")
    return run
