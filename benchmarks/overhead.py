"""What the probe costs a busy vLLM on the emulated GPU, beside no probe and torch.profiler.

    ledgerprobe run --emulate H100 -- python benchmarks/overhead.py examples/llama-3-8b-shaped

One engine does everything, with the probe and without it in turns, since the machine's speed drifts. The emulated
device takes no time, so a step's time is the host's alone, and the probe's share of it is the largest that it can be.

The probe's own time comes from timers of CPU time above and below each of its wrappers. What the same timers read with
no probe between them is subtracted, and the CPU time of the threads that write the run is added.

With `--beside COMMIT`, a second engine runs under that commit's probe, and the two take turns at 32 changing requests.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter_ns, thread_time_ns
from types import MethodType
from typing import NamedTuple

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_LOGGING_LEVEL="ERROR")

import torch
from vllm import LLM, SamplingParams
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ledgerprobe import Probe, adapter
from ledgerprobe.probe.patches import Patches

ROOT = Path(__file__).parents[1]
STEPS_A_TURN = 250
PROFILED_STEPS = 40
PROMPT_TOKENS, ANSWER_TOKENS = (20, 80), (20, 60)
MIXED_SAMPLING = (
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1, "top_k": 40},
    {"temperature": 0.7, "frequency_penalty": 0.5},
)


class Wrappers:
    """Learns of the probe's wrappers as they are put in place, and can then take them off or put timers around them."""

    def __init__(self):
        self.probe, self.notes, self._placed = None, None, []
        self.own_ns = Counter()  # in the hooks of "steps" and of "requests"
        wrap, build = Patches.wrap, Probe.__init__
        self._wrap = wrap

        def noted_wrap(patches, owner, name, wrapper_for):
            if self.notes and patches is self.notes.hooks._patches:
                self._placed.append(("requests", owner, name, getattr(owner, name), wrapper_for))
            elif self.probe and (patches is self.probe.hooks._patches or owner is torch.cuda.CUDAGraph):
                self._placed.append(("steps", owner, name, getattr(owner, name), wrapper_for))
            return wrap(patches, owner, name, wrapper_for)

        def noted_build(probe, *args, **kwargs):
            self.probe = probe
            build(probe, *args, **kwargs)

        Patches.wrap, Probe.__init__ = noted_wrap, noted_build
        if hasattr(adapter, "RequestNotes"):  # The commit beside this one may note no requests.
            self._learn_of_notes(adapter.RequestNotes)

    def _learn_of_notes(self, kind):
        build = kind.__init__

        def noted_build(notes, *args):
            self.notes = notes
            build(notes, *args)

        kind.__init__ = noted_build

    def written_ns(self):
        """The time that has gone into writing, once all is written."""
        self.probe._writer.flush()
        if self.notes:
            self.notes.flush()
        return Counter(steps=self.probe._writer.spent_ns, requests=self.notes.writing_ns if self.notes else 0)

    def arrange(self, probed, timed=False):
        for part, owner, name, call, wrapper_for in self._placed:
            setattr(owner, name, self._timed(call, -1, part) if timed else call)
            if probed:
                self._wrap(Patches(), owner, name, wrapper_for)
            if timed:
                setattr(owner, name, self._timed(getattr(owner, name), +1, part))

    def _timed(self, call, sign, part):
        """A method stays one, and a context manager's entry and exit are timed too."""
        if isinstance(call, MethodType):
            return MethodType(self._timed(call.__func__, sign, part), call.__self__)
        timed = self._timer(call, sign, part)
        if call.__name__ != "override_forward_context":
            return timed
        enter, leave = (self._timer(method, sign, part) for method in (ExitStack.enter_context, ExitStack.close))

        @contextmanager
        def override_forward_context(context):
            enter(stack := ExitStack(), timed(context))
            try:
                yield
            finally:
                leave(stack)

        return override_forward_context

    def _timer(self, call, sign, part):
        def timed(*args, **kwargs):
            start_ns = thread_time_ns()
            result = call(*args, **kwargs)
            self.own_ns[part] += sign * (thread_time_ns() - start_ns)
            return result

        return timed


class Turns:
    """Lets only one of two processes run at a time. With no other, it never waits."""

    def __init__(self, link=None):
        self._link = link

    def wait(self):
        return self._link and self._link.recv(100)

    def give_way(self, message=b"."):
        if self._link:
            self._link.send(message)
        return self.wait()


def start_beside(commit, scratch):
    """This script again, with the probe of that commit."""
    tree = subprocess.run(["git", "archive", commit, "src", "adapters"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", scratch], input=tree.stdout, check=True)
    boot = json.loads(os.environ["LEDGERPROBE_BOOT"])
    boot["packages"] = {
        name: f"{scratch}/{'src' if name == 'ledgerprobe' else 'adapters'}" for name in boot["packages"]
    }
    boot["adapters"] = {}  # They may name functions that it lacks. vLLM's own plugin loads the probe too.
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    environment = os.environ | {"LEDGERPROBE_BOOT": json.dumps(boot), "LEDGERPROBE_RUN": f"{scratch}/run"}
    command = [sys.executable, *sys.argv, "--link", str(theirs.fileno())]
    with theirs:
        return subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]), Turns(ours)


def capture_in_turns(wrappers, rounds, seconds):
    """Has vLLM capture all its graphs several times, the last time with the probe."""
    capture_model, earlier_graphs = GPUModelRunner.capture_model, []

    def capture_again(runner, **options):
        if wrappers.probe is None:  # vLLM is only measuring memory
            return capture_model(runner, **options)
        for probed in (False, *(False, True) * rounds):
            # The earlier graphs stay alive, and with them their pool.
            for table in (
                runner.cudagraph_manager.graphs,
                *(each.concrete_cudagraph_entries for each in CUDAGraphWrapper._all_instances),
            ):
                earlier_graphs.extend(table.values())
                table.clear()
            wrappers.arrange(probed)
            start_ns = thread_time_ns()
            with wrappers.probe._writer._lock:
                memory = capture_model(runner, **options)
                wrappers.probe._writer.flush()
            seconds[probed].append((thread_time_ns() - start_ns) / 1e9)
            wrappers.probe.end_capture()
            wrappers.probe.begin_capture()
        del seconds[False][0]  # the first capture also loads kernels
        return memory

    GPUModelRunner.capture_model = capture_again


class Sample(NamedTuple):
    wall_ns: int
    own_ns: int
    observing_ns: int
    requests_ns: int  # the part of `own_ns` that notes requests


class Traffic:
    """Keeps `requests` running. In a steady batch none finishes, and otherwise a new one replaces each that does."""

    def __init__(self, engine, wrappers, requests, is_steady=False, sampling=MIXED_SAMPLING[:1]):
        self._engine, self._wrappers, self._requests, self._is_steady = engine, wrappers, requests, is_steady
        self._sampling, self._random = sampling, random.Random(requests)

    def turn(self, steps, around=None):
        """Each step's times, and the time spent beside them: by the writer, or in stopping `around`."""
        engine, probe, own_ns, samples = self._engine, self._wrappers.probe, self._wrappers.own_ns, []
        # Requests of every age, so that they come and go from the first step on.
        self._top_up((1, ANSWER_TOKENS[1]), steps)
        for _ in range(2 + self._requests // 32):
            engine.step()
        writing_ns = self._wrappers.written_ns()
        with around or nullcontext():
            for _ in range(steps):
                own_ns.clear()
                self._top_up(ANSWER_TOKENS, steps)
                observing_ns, start_ns = probe._limit.spent_ns, perf_counter_ns()
                engine.step()
                wall_ns = perf_counter_ns() - start_ns
                samples.append(
                    Sample(wall_ns, own_ns.total(), probe._limit.spent_ns - observing_ns, own_ns["requests"])
                )
            start_ns = perf_counter_ns()
        stopping_ns = perf_counter_ns() - start_ns
        engine.abort_request(list(engine.output_processor.request_states), internal=True)
        for _ in range(3):  # in which the worker lets them go
            engine.step()
        writing_ns = self._wrappers.written_ns() - writing_ns
        return samples, stopping_ns if around else writing_ns

    def _top_up(self, answer_tokens, steps):
        choose = self._random
        for _ in range(self._requests - self._engine.get_num_unfinished_requests()):
            prompt = {"prompt_token_ids": choose.choices(range(3, 900), k=choose.randrange(*PROMPT_TOKENS))}
            tokens = steps + 50 if self._is_steady else choose.randrange(*answer_tokens)
            options = SamplingParams(**choose.choice(self._sampling), max_tokens=tokens, ignore_eos=True)
            self._engine.add_request(f"{choose.getrandbits(64):x}", prompt, options)


def percentile_99(values):
    return statistics.quantiles(values, n=100)[-1]


def interval(values):
    """The median, with a 95% bootstrap interval."""
    choose = random.Random(0)
    again = sorted(statistics.median(choose.choices(values, k=len(values))) for _ in range(400))
    return f"{statistics.median(values):.3f} [{again[10]:.3f}, {again[-11]:.3f}]"


def measure(title, traffic, wrappers, steps, turns):
    """The probe sees `steps` steps, half of them under timers. Returns its own time in each, in µs."""
    modes = [(probed, timed) for probed in (False, True) for timed in (False, True)]
    samples, means, writing_ns, choose = defaultdict(list), defaultdict(list), Counter(), random.Random(0)
    limit, in_order = wrappers.probe._limit, []
    observing_ns, skipped = limit.spent_ns, limit.skipped
    wrappers.arrange(False)
    traffic.turn(STEPS_A_TURN)  # vLLM builds some kernels when this traffic first needs them
    for _ in range(steps // (2 * STEPS_A_TURN)):
        for mode in choose.sample(modes, len(modes)):
            wrappers.arrange(*mode)
            turn, beside_ns = traffic.turn(STEPS_A_TURN)
            samples[mode] += turn
            means[mode].append(statistics.mean(each.wall_ns for each in turn))
            writing_ns += beside_ns if mode[0] else Counter()
            in_order += turn if mode[0] else ()
            turns.give_way()
    bare, plain = ([each.wall_ns for each in samples[probed, False]] for probed in (False, True))
    probed = samples[True, False] + samples[True, True]

    wrappers.arrange(False)
    profiled, profiler_ratios = [], []
    for _ in range(3):
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
        (without, _), (turn, stopping_ns) = traffic.turn(PROFILED_STEPS), traffic.turn(PROFILED_STEPS, profiler)
        profiled += (each.wall_ns for each in turn)
        profiler_ratios.append((sum(profiled[-len(turn) :]) + stopping_ns) / sum(each.wall_ns for each in without))

    timers_ns = statistics.mean(each.own_ns for each in samples[False, True])
    own = [each.own_ns - timers_ns for each in samples[True, True] if not each.observing_ns]
    hooks_us, writer_us, step_us = (
        statistics.mean(own) / 1e3,
        writing_ns.total() / len(probed) / 1e3,
        statistics.mean(bare) / 1e3,
    )
    requests_ns = statistics.mean(each.requests_ns for each in samples[True, True] if not each.observing_ns)
    requests_ns -= statistics.mean(each.requests_ns for each in samples[False, True])
    requests_us = (requests_ns + writing_ns["requests"] / len(probed)) / 1e3
    ratios = [ours / theirs for ours, theirs in zip(means[True, False], means[False, False], strict=True)]
    observed = [each for each in probed if each.observing_ns]
    print(f"\n{title}, {len(probed):,} steps of {step_us:,.0f} µs")
    print(
        f"  own time: {hooks_us + writer_us:.1f} µs a step ({writer_us:.1f} of them writing), "
        f"{(hooks_us + writer_us) / step_us:.2%}; in hooks, median {statistics.median(own) / 1e3:.1f} µs and "
        f"99th percentile {percentile_99(own) / 1e3:.0f} µs; the timers alone read {timers_ns / 1e3:.1f} µs"
    )
    print(
        f"  noting requests: {requests_us:.1f} µs of that ({writing_ns['requests'] / len(probed) / 1e3:.1f} writing), "
        f"which adds {requests_us / (hooks_us + writer_us - requests_us):.1%} to the rest"
    )
    print(f"  end to end: {interval(ratios)} times; torch.profiler {statistics.median(profiler_ratios):.2f} times")
    tails = (f"{percentile_99(times) / 1e6:.1f}" for times in (bare, plain, profiled))
    print("  99th percentile step: {} ms without, {} ms with, {} ms under torch.profiler".format(*tails))
    latest = in_order[-len(in_order) // 4 :]
    print(
        f"  in the last quarter, {sum(each.observing_ns > 0 for each in latest) / len(latest):.2%} of the steps were "
        f"observed, which is {statistics.mean(each.observing_ns for each in latest) / 1e3:.0f} µs for each of them all"
    )
    print(
        f"  observing: {(limit.spent_ns - observing_ns) / 1e9:.2f} s in {len(observed)} steps, "
        f"at most {max(each.observing_ns for each in probed) / 1e6:.0f} ms in one; "
        f"{limit.skipped - skipped} segment runs left unobserved; the longest step took "
        f"{max(each.wall_ns for each in probed) / 1e6:.0f} ms, and without the probe {max(bare) / 1e6:.0f} ms",
        flush=True,
    )
    return hooks_us + writer_us


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=20_000, help="at 32 changing requests; a quarter of it elsewhere")
    parser.add_argument("--captures", type=int, default=3)
    parser.add_argument("--beside", metavar="COMMIT", help="measure that commit's probe too, in turns with this one")
    parser.add_argument("--only-busy", action="store_true", help="only 32 changing requests")
    parser.add_argument("--link", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()

    if given.link is not None:
        follow(given, Turns(socket.socket(fileno=given.link)))
    else:
        with TemporaryDirectory() as scratch:
            lead(given, scratch)


def start_engine(given, wrappers, title):
    seconds = defaultdict(list)
    if given.captures:
        capture_in_turns(wrappers, given.captures, seconds)
    sizes = {"max_model_len": 2048, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
    engine = LLM(given.model, load_format="dummy", skip_tokenizer_init=True, **sizes).llm_engine
    if given.captures:
        without, with_probe = (statistics.median(seconds[probed]) for probed in (False, True))
        graphs = wrappers.probe._runs.graphs.captures // given.captures
        print(f"capture of {graphs:,} graphs: {without:.2f} s, and {with_probe:.2f} s with {title}", end="")
        print(f", {with_probe / without - 1:.0%} longer", flush=True)
    return engine


def follow(given, turns):
    wrappers = Wrappers()
    engine = start_engine(given, wrappers, f"the probe of {given.beside}")
    turns.give_way()
    title = f"32 changing requests under {given.beside}"
    own_us = measure(title, Traffic(engine, wrappers, 32), wrappers, given.steps, turns)
    assert wrappers.probe.active
    turns.give_way(str(own_us).encode())


def lead(given, scratch):
    wrappers = Wrappers()
    engine = start_engine(given, wrappers, "the probe")
    other, turns = start_beside(given.beside, scratch) if given.beside else (None, Turns())
    turns.wait()
    own_us = measure("32 changing requests", Traffic(engine, wrappers, 32), wrappers, given.steps, turns)
    if other:
        print(f"\nown time beside {given.beside}: {own_us / float(turns.give_way()):.2f} times", flush=True)
        other.terminate()
        other.wait()
    if given.only_busy:
        return
    for title, traffic in {
        "256 changing requests": Traffic(engine, wrappers, 256),
        "32 changing requests with mixed sampling": Traffic(engine, wrappers, 32, sampling=MIXED_SAMPLING),
        "steady decode of 1 request": Traffic(engine, wrappers, 1, is_steady=True),
        "steady decode of 32 requests": Traffic(engine, wrappers, 32, is_steady=True),
    }.items():
        measure(title, traffic, wrappers, given.steps // 4, Turns())
    assert wrappers.probe.active


if __name__ == "__main__":
    main()
