"""The probe: `Probe.step` for a plain PyTorch model, and the finer calls that adapters make."""

import os
import socket
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter_ns
from typing import Any

import torch

from ledgerprobe.ledger.model import CacheLayer, ExpertLayer, Model, Worker
from ledgerprobe.ledger.overhead import Overhead
from ledgerprobe.ledger.program import Segment
from ledgerprobe.ledger.startup import LateCompile
from ledgerprobe.ledger.step import NO_WINDOW, Phase, StepTemplate, contexts_of, phase_of
from ledgerprobe.probe import arguments, settings
from ledgerprobe.probe.compiles import CompileWatch
from ledgerprobe.probe.cuda import nvtx_ranges as ranges
from ledgerprobe.probe.cuda.kernel_timing import KernelTiming
from ledgerprobe.probe.cuda.step_timer import StepTimer
from ledgerprobe.probe.messages import cause_of, say
from ledgerprobe.probe.observe.call_log import CallLog, Meter
from ledgerprobe.probe.observe.tensors import TensorMap
from ledgerprobe.probe.steps.glances import Glances
from ledgerprobe.probe.steps.observation_limit import ObservationLimit
from ledgerprobe.probe.steps.repeats import Repeats
from ledgerprobe.probe.steps.schedule import RecheckTimer
from ledgerprobe.probe.steps.segment_runs import Passes
from ledgerprobe.store.writer import StreamWriter


class Probe:
    """Records what `model` launches into the run directory `run`.

    Once it is built it never raises: an error turns it off, with one warning.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        run: str | os.PathLike[str],
        *,
        caches: Iterable[CacheLayer] = (),
        observe: str = "when-new",
        recheck_seconds: float = settings.DEFAULT_RECHECK_SECONDS,
        kernel_timing: bool = False,
        name: str | None = None,
        engine: str = "pytorch",
        engine_version: str | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if observe not in settings.OBSERVE_MODES:
            raise ValueError(f"observe must be one of {', '.join(settings.OBSERVE_MODES)}, not {observe!r}")
        arguments.check_model(model)
        rank, world_size = arguments.integer("rank", rank), arguments.integer("world_size", world_size)
        recheck_seconds = arguments.seconds("recheck_seconds", recheck_seconds)
        self.active = True
        self.starting_up = False  # while set, passes are not steps, and only the forward is observed
        self.capture_ns: int | None = None
        self._origin_ns = perf_counter_ns()
        self._recheck = RecheckTimer(recheck_seconds, self._origin_ns)
        self._device = device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        self.budget = ObservationLimit(runs_ahead=device.type != "cpu")
        self._in_step = self._has_served = False
        self._phase: Phase = "unknown"
        self._model: Model | None = None
        self._caches = arguments.cache_layers(caches)
        self.windows = sorted({cache.window for cache in self._caches if cache.window})
        self._timer = StepTimer(device) if device.type == "cuda" else None
        self._ranges: ranges.Ranges | None = None
        # The same code runs there, but the times that it reads mean nothing.
        self._is_emulated = device.type == "cuda" and settings.EMULATED_DEVICE in os.environ

        worker = Worker(
            engine=arguments.text("engine", engine),
            engine_version=arguments.version(engine_version or (torch.__version__ if engine == "pytorch" else None)),
            model=arguments.text("name", name or type(model).__name__),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            rank=rank,
            world_size=world_size,
            host=socket.gethostname(),
            started_ns=time.time_ns(),
            observe=observe,
            emulated=self._is_emulated,
        )
        self._writer = StreamWriter(arguments.path("run", run), rank, self.turn_off, self._gauges)
        self._writer.add("worker", worker)
        times_kernels = kernel_timing and not self._is_emulated
        self.timing = KernelTiming(self._writer.path, device.type != "cpu", self.warn) if times_kernels else None
        self._passes = Passes(self, self._writer, self.budget, device.index or 0, observe == "every-step")
        self.repeats = Repeats(self._passes, self._writer.steps.append, self._origin_ns)
        self._writer.complete_rows, self._writer.after_flush = self.repeats.complete, self._settle
        self.library_calls = self._passes.observer.direct_calls.library_calls
        self.table_operators = self._passes.observer.table_operators
        self._compiles = CompileWatch(self._passes.disturb, self._on_compile_end)
        self.map_model(model)
        if ranges.is_listened_to():
            try:
                self._ranges = ranges.Ranges()
                if engine == "pytorch":
                    self.mark_layers(lambda: ranges.numbered_layers(model))
            except ImportError:
                self.warn("there are no NVTX ranges, as the engine's environment lacks the package nvtx")

    @classmethod
    def from_environment(cls, model: torch.nn.Module, **options: Any) -> "Probe":
        """With the run and the settings that the launcher, or the user, put in the environment."""
        return cls(
            model,
            os.environ[settings.RUN],
            observe=os.environ.get(settings.OBSERVE) or settings.OBSERVE_MODES[0],
            recheck_seconds=float(os.environ.get(settings.RECHECK_SECONDS) or settings.DEFAULT_RECHECK_SECONDS),
            kernel_timing=os.environ.get(settings.KERNEL_TIMING, "") not in ("", "0"),
            **options,
        )

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @contextmanager
    def step(
        self, tokens: Sequence[int], cached: Sequence[int] | None = None, variant: Hashable = ""
    ) -> Iterator[None]:
        """One step, in which request i adds `tokens[i]` tokens to `cached[i]` earlier ones."""
        started_ns = perf_counter_ns()
        try:
            tokens, cached = arguments.request_sizes(tokens, cached)
            decodes = sum(added == 1 and before > 0 for added, before in zip(tokens, cached, strict=True))
            phase = phase_of(len(tokens) - decodes, decodes)
            self.begin_step(phase, tokens, cached)
            # With no paged cache, operands grow with the context.
            self.segment("forward", (phase, arguments.variant(variant)), (sum(tokens), len(tokens), sum(cached)))
        except Exception as error:
            self.turn_off(error)
        self.budget.hooks_ns += perf_counter_ns() - started_ns
        try:
            yield
        except BaseException:
            self.drop_step()
            raise
        started_ns = perf_counter_ns()
        self.end_step()
        self.budget.hooks_ns += perf_counter_ns() - started_ns

    def segment(self, name: Segment, variant: Hashable = "", size: tuple[int, ...] | None = None) -> None:
        """What follows is this segment. Equal variants must launch alike; None is observed every time.

        Operand sizes must be affine in `size`, by default the step's padded tokens and requests.
        """
        if self._in_step and self.active:
            try:
                self._passes.begin_segment(name, variant, size)
            except Exception as error:
                self.turn_off(error)

    def close(self) -> None:
        self.drop_step()
        if self._timer and self.active and not self._passes.graphs.is_capturing:
            with suppress(Exception):  # CUDA may have been shut down
                self._timer.read_finished()
        self._safely(self._writer.close)  # while the probe is on, so that a last write's failure is told
        self.active = False
        self.repeats.forbid()
        for part in (self._compiles, self._passes.graphs, self._ranges):
            if part:
                self._safely(part.close)

    # The rest is for adapters.

    def map_model(self, model: torch.nn.Module, experts: Iterable[ExpertLayer] = ()) -> None:
        """Note where the model's tensors are. Needed again whenever they move."""
        try:
            self._tensors = TensorMap(model)
            names = {name for name, _ in model.named_modules()} | {cache.module for cache in self._caches}
            self._passes.observer.module_names = names
            if (described := Model(self._tensors.tensors, self._caches, tuple(experts))) != self._model:
                self._model = described
                self.repeats.forbid()
                self._passes.keys.forget()
                self._writer.add("model", described)
        except Exception as error:
            self.turn_off(error)

    def hold_to_limit(self) -> None:
        """For an adapter that glances at steps whenever `repeats` asks it to."""
        limit = settings.percentage(os.environ.get(settings.MAX_OVERHEAD) or settings.DEFAULT_MAX_OVERHEAD) / 100
        if not (self._ranges or self._passes.audits):  # each needs every step
            self.repeats.glances, self.budget.limit = Glances(self._passes), limit

    def mark_layers(self, layers: Callable[[], Iterable[tuple[int, Any]]]) -> None:
        """For NVTX: numbered objects whose `forward` is called from Python, and never traced by torch.compile."""
        if marks := self._ranges:
            self._safely(lambda: marks.mark_layers(layers()))

    @contextmanager
    def watch_captures(self) -> Iterator[None]:
        """Around the engine's capture of its graphs. They are seen without it, but more slowly and untimed."""
        started_ns, passes = perf_counter_ns(), self._passes
        captures = passes.graphs.captures
        try:
            with passes.observer.direct_calls.held():
                yield
        finally:
            if passes.observer.thread is None:
                self._safely(passes.observer.stop)
            if passes.graphs.captures > captures:
                self.capture_ns = (self.capture_ns or 0) + perf_counter_ns() - started_ns
                passes.keys.forget_graphs()

    def begin_step(self, phase: Phase, tokens: Sequence[int] | None, cached: Sequence[int]) -> None:
        """`tokens` is None when every request adds one token, which spares the common step a loop."""
        if self._in_step:
            self.end_step()
        self.repeats.start_ns = None
        self.repeats.forbid()
        if self.active and (len(cached) if tokens is None else any(tokens)):
            self._safely(self._begin_step, phase, tokens, cached)

    def pad_to(self, tokens: int) -> None:
        """The engine runs this step on `tokens` rows."""
        if self._in_step and self.active and tokens > self._passes.padded_tokens:
            self._safely(self._passes.pad_to, tokens)

    def pause(self) -> None:
        """End the current segment, from outside the engine's step code."""
        if self.active:
            self._safely(self._passes.end_segment)
        if self._passes.observer.thread is not None:
            self._safely(self._passes.observer.stop)

    def resume(self) -> None:
        """The segment goes on after a call into the engine has returned."""
        if self._passes.observer.thread is not None:
            self._safely(self._passes.observer.start)

    def end_step(self, may_repeat: bool = False) -> None:
        """`may_repeat` says that the next decode step of these requests will take this one's paths."""
        self.pause()
        was_open, self._in_step = self._in_step, False
        self._safely(self._end_step, was_open and self.active and not self.starting_up, may_repeat)

    def drop_step(self) -> None:
        """Forget a step that the engine did not finish."""
        self.repeats.start_ns = None
        self.repeats.forbid()
        self._passes.disturb()
        self.pause()
        self._in_step = False
        self._safely(self._end_step, False, False)

    def new_recording(self, meter: Meter | None) -> CallLog:
        self._compiles.listen()
        return CallLog(self._tensors, self._device.type == "cpu", meter)

    def on_capture(self, replaces_graph: bool) -> None:
        self._passes.disturb()
        self.repeats.forbid()
        if replaces_graph:
            self._passes.keys.forget_graphs()

    def record(self, kind: str, record: object) -> None:
        self._writer.add(kind, record)

    def warn(self, message: str) -> None:
        say(message)
        self.record("warning", message)

    def turn_off(self, error: Exception) -> None:
        """An open observation stays until the engine's next call to us: a mode is left on its own thread."""
        if self.active:
            self.active = False
            self.repeats.forbid()
            cause = cause_of(error)
            self.warn(f"the probe turned itself off, so later steps are missing; the engine is unaffected ({cause})")

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self.turn_off(error)

    def _begin_step(self, phase: Phase, tokens: Sequence[int] | None, cached: Sequence[int]) -> None:
        now_ns, serving, timing = perf_counter_ns(), not self.starting_up, self.timing
        if serving and not self._has_served:
            self.budget.restart()  # what start-up cost is part of start-up's time
        self._contexts = contexts_of(self.windows, tokens, cached)
        if rechecks := serving and now_ns >= self._recheck.due_ns and self.budget.credit_ns > 0:
            self._recheck.restart(now_ns)
        # A path's first pass is slower than its later ones.
        if timing and serving and now_ns >= timing.due_ns and self._has_served and self._phase == phase:
            timing.open()
            self.budget.charge_kernel_timing(perf_counter_ns() - now_ns)
            now_ns = perf_counter_ns()
        self._phase, self._cached, self._start_ns, self._in_step = phase, cached, now_ns, True
        total = len(cached) if tokens is None else sum(tokens)
        self._passes.begin_step(total, len(cached), rechecks, timing if timing and timing.is_open else None)
        if self._timer and serving:
            self._timer.begin_step()
        if self._ranges and serving:
            self._ranges.begin_step(phase, total, len(cached), *self._contexts[:2])

    def _end_step(self, counts: bool, may_repeat: bool) -> None:
        passes = self._passes
        if counts:
            wall_ns = perf_counter_ns() - self._start_ns
            sizes, windows = (passes.tokens, passes.padded_tokens, passes.requests), (NO_WINDOW, *self.windows)
            outline = StepTemplate(self._phase, *sizes, windows, tuple(passes.noted))
            numbers = (self._start_ns - self._origin_ns, wall_ns, *self._contexts)
            self._writer.add_row((outline, numbers))
            self._has_served = True
            if self._timer and not passes.graphs.is_capturing:
                self._timer.end_step(self._phase, wall_ns, passes.any_observed)
        if self._ranges:
            self._ranges.end_step()
        if self.timing and self.timing.is_open:
            started_ns = perf_counter_ns()
            if timed := self.timing.close(outline.step(numbers) if counts else None):
                self._writer.add_timed_step(timed)
            self.budget.charge_kernel_timing(perf_counter_ns() - started_ns)
        if counts and may_repeat and self._phase == "decode" and passes.all_known and not self._ranges:
            due = (self._recheck, self._timer, self.timing)
            self.repeats.allow(outline, self._cached, min(part.due_ns for part in due if part))
        if counts and (glances := self.repeats.glances):
            glances.followed[self._phase, passes.tokens == 1, passes.requests == 1, passes.graph_size] = outline
            if self.budget.hooks_ns > self.budget.most_hooks_ns:
                self._begin_glancing(glances)

    def _begin_glancing(self, glances: Glances) -> None:
        now_ns = perf_counter_ns()
        # A glance holds the engine's lists until it is written, so not while the disk hangs.
        if self.budget.was_settled_lately(now_ns) and not (self._timer and self._timer.is_mid_sample):
            self.repeats.allow_glances(glances.begin_spell(now_ns))

    # These three are called on the writer's thread.

    def _overhead(self) -> Overhead:
        repeats, writer = self.repeats, self._writer
        return self.budget.overhead(repeats.spent_ns, writer.spent_ns, writer.dropped_steps, repeats.glanced)

    def _settle(self) -> None:
        self.budget.settle(self._writer.engine_ns, self._overhead())

    def _gauges(self) -> dict[str, object]:
        timer = None if self._is_emulated else self._timer
        times = {"step_times": list(timer.sums.copy().values())} if timer else {}
        return {"overhead": self._overhead(), **times}

    def _on_compile_end(self, late: LateCompile) -> None:
        if self.active and not self.starting_up:
            self.record("compile", late)
