"""The probe: `Probe.step` for a plain PyTorch model, and the finer calls that adapters make."""

import atexit
import os
import socket
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter_ns
from typing import Any

import torch

from ledgerprobe.engines import EngineProfile
from ledgerprobe.probe import arguments, settings
from ledgerprobe.probe.cuda import nvtx_ranges
from ledgerprobe.probe.cuda.device_uuid import device_uuid
from ledgerprobe.probe.cuda.kernel_timing import KernelTiming, WindowLimit
from ledgerprobe.probe.cuda.step_timer import StepTimer
from ledgerprobe.probe.emulation import as_emulate_started_it, refused_calls
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.messages import cause_of, leave_cause, say
from ledgerprobe.probe.observe.self_test import tested_observer
from ledgerprobe.probe.observe.tensors import TensorMap
from ledgerprobe.probe.steps.instruments import Instruments
from ledgerprobe.probe.steps.observation_limit import ObservationLimit
from ledgerprobe.probe.steps.replayed_passes import ReplayedPasses
from ledgerprobe.probe.steps.schedule import RecheckTimer
from ledgerprobe.probe.steps.segment_runs import SegmentRuns
from ledgerprobe.store.records.model import CacheLayer, ExpertLayer, Model, Worker
from ledgerprobe.store.records.overhead import Overhead
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.startup import Startup
from ledgerprobe.store.records.step import NO_WINDOW, Context, Phase, Step, measure_context, phase_of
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
        caches: Iterable[CacheLayer] | None = (),
        observe: str = "when-new",
        recheck_seconds: float = settings.DEFAULT_RECHECK_SECONDS,
        kernel_timing: bool = False,
        name: str | None = None,
        engine: str | EngineProfile = "pytorch",
        engine_version: str | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if observe not in settings.OBSERVE_MODES:
            raise ValueError(f"observe must be one of {', '.join(settings.OBSERVE_MODES)}, not {observe!r}")
        arguments.check_model(model)
        recheck_seconds = arguments.seconds("recheck_seconds", recheck_seconds)
        share = settings.percentage(os.environ.get(settings.MAX_OVERHEAD) or settings.DEFAULT_MAX_OVERHEAD) / 100
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        self.active = True
        self.hooks = Hooks(self.turn_off)
        self._profile = engine if isinstance(engine, EngineProfile) else EngineProfile(arguments.text("engine", engine))
        self._caches = () if caches is None else arguments.layers("caches", caches, CacheLayer)
        self._caches_known = caches is not None
        self._windows = (NO_WINDOW, *sorted({cache.window for cache in self._caches if cache.window}))
        self._model: Model | None = None
        self._origin_ns = perf_counter_ns()
        self._phase: Phase | None = None  # of the latest step
        self._in_step = self._is_instrumented = self._has_served = False
        self._admitted = self._idle = 0
        self._shared: tuple[int, int] | None = None
        self._refused: set[str] = set()
        self._capture_began: tuple[int, int] | None = None  # when, and after how many graphs
        self._capture_ns: int | None = None

        worker = Worker(
            engine=self._profile.name,
            engine_version=arguments.version(engine_version or (torch.__version__ if engine == "pytorch" else None)),
            model=arguments.text("name", name or type(model).__name__),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            rank=arguments.integer("rank", rank),
            world_size=arguments.integer("world_size", world_size),
            host=socket.gethostname(),
            started_ns=time.time_ns(),
            observe=observe,
            emulated=device.type == "cuda" and settings.is_emulated(),
            device_uuid=device_uuid(device),
        )
        worker, self._is_emulated = as_emulate_started_it(worker), worker.emulated
        self._writer = writer = StreamWriter(arguments.path("run", run), worker.rank, self.turn_off, self._gauges)
        writer.add("worker", worker)
        self._limit = ObservationLimit(share, lambda: writer.serving_ns)
        timing = None
        if kernel_timing and os.environ.get(settings.KERNEL_TIMING) == settings.EVERY_STEP:
            timing, writer.windows_kept = KernelTiming(writer.path, device, None, self.warn), None
        elif kernel_timing:
            windows = WindowLimit(worker.world_size, lambda: writer.serving_ns)
            timing = KernelTiming(writer.path, device, windows, self.warn)
        recheck = RecheckTimer(recheck_seconds, self._origin_ns)
        self._instruments = Instruments(recheck, timing, self._limit, writer.add_window)
        observer, why_blind = tested_observer()
        if why_blind:
            self.warn(
                f"the probe cannot observe operators on torch {torch.__version__}, so it records only steps and "
                f"the kernels in CUDA graphs, and bytes are unknown; the engine is unaffected ({why_blind})"
            )
        self._runs = SegmentRuns(self, observer, writer, self._limit, device, observe == "every-step", self._origin_ns)
        self._timer = None
        if device.type == "cuda":
            graphs = self._runs.graphs
            self._timer = StepTimer(device, self._origin_ns, lambda: graphs.is_capturing)
            writer.finish = self._timed_steps
        self._runs.observer.direct_calls.library_calls.update(self._profile.library_calls)
        self._runs.graphs.replay_outside_pass = ReplayedPasses(self, self._runs).replay
        self._runs.observer.table_operators.update(self._profile.table_operators)
        self._runs.observer.address_copies.update(self._profile.address_copies)
        self.map_model(model)
        atexit.register(self.pause)  # before the writer closes, as the engine may exit between two steps
        if nvtx_ranges.is_listened_to():
            try:
                self._instruments.ranges = nvtx_ranges.Ranges()
                if engine == "pytorch":
                    self.mark_layers(model)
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
            kernel_timing=settings.times_kernels(),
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
            variant = arguments.variant(variant)
            self.begin_step(phase, tokens, cached)
            # With no paged cache, operands grow with the context.
            self.segment("forward", (phase, variant), (sum(tokens), len(tokens), sum(cached)))
        except Exception as error:
            self._fail(error)
        self.hooks.spent_ns += perf_counter_ns() - started_ns
        try:
            yield
        except BaseException:
            self.drop_step()
            raise
        started_ns = perf_counter_ns()
        self.end_step()
        self.hooks.spent_ns += perf_counter_ns() - started_ns

    def segment(self, name: Segment, variant: Hashable = "", size: tuple[int, ...] | None = None) -> None:
        """What follows is this segment. Input preparation and the sampler are sampled, and need only their name.

        For a pass of the model, equal variants must launch alike, and operand sizes must be affine in `size`, which by
        default is the step's padded tokens and requests.
        """
        if self._in_step and self.active:
            try:
                self._runs.begin_segment(name, variant, size)
            except Exception as error:
                self._fail(error)

    def close(self) -> None:
        atexit.unregister(self.pause)
        self.drop_step()
        self._safely(self.end_capture)
        self._safely(self.hooks.remove)
        self._safely(self._instruments.close)
        self._safely(self._writer.close)  # while the probe is on, so that a last write's failure is told
        self.active = False
        self._safely(self._runs.close)

    # The rest is for adapters, and docs/adapters.md describes it.

    def begin_step(self, phase: Phase, tokens: Sequence[int], cached: Sequence[int], admitted: int = 0) -> None:
        """Request i adds `tokens[i]` tokens to `cached[i]` earlier ones. Any beyond the end of `tokens` adds one."""
        if self._in_step:
            self.end_step()
        elif self._runs.other_work:
            self.pause()
        try:
            tokens, cached = arguments.step_sizes(phase, tokens, cached)
            self._admitted = admitted if type(admitted) is int else arguments.count("admitted", admitted)
            requests = len(cached)
            total = sum(tokens) + requests - len(tokens)
            if not (self.active and total):
                return
            self._contexts = tuple([measure_context(window, tokens, cached) for window in self._windows])
            now_ns, rechecks, timing = perf_counter_ns(), False, None
            if now_ns >= self._instruments.due_ns and not self._runs.starting_up:
                self._is_instrumented = True
                sizes = (total, requests, *self._contexts[0][1:])
                rechecks, timing = self._instruments.begin_step(phase, sizes, phase == self._phase)
                now_ns = perf_counter_ns()
            self._phase, self._in_step, self._start_ns = phase, True, now_ns - self._origin_ns
            self._idle, self._shared = 0, None
            self._runs.begin_step(self._start_ns, phase, total, requests, rechecks, timing)
            if self._timer and not self._runs.starting_up:
                self._timer.begin_step()
        except Exception as error:
            self._fail(error)

    def begin_idle_step(self) -> None:
        """For a replica with no request, which runs a made-up token to keep in step with the others."""
        self.begin_step("unknown", (), [0])
        self._idle, self._contexts = 1, tuple([Context(window, 0, 0) for window in self._windows])

    def share_experts(self, tokens: int, requests: int) -> None:
        """In this step, the replicas whose tokens this rank's experts serve have so many between them."""
        try:
            self._shared = (arguments.count("shared tokens", tokens), arguments.count("shared requests", requests))
        except Exception as error:
            self._fail(error)

    def draft_from(self, tokens: int | None) -> None:
        """Each of the drafter's next passes in this step runs so many tokens. With None it runs the step's again."""
        try:
            self._runs.draft_tokens = tokens and arguments.count("draft_from's tokens", tokens)
        except Exception as error:
            self._fail(error)

    def pad_to(self, tokens: int) -> None:
        """The engine runs this step on `tokens` rows."""
        try:
            if self._in_step and self.active:
                self._runs.pad_to(tokens if type(tokens) is int else arguments.count("pad_to's tokens", tokens))
        except Exception as error:
            self._fail(error)

    def pause(self) -> None:
        """End the current segment, where the engine leaves the step's code."""
        runs = self._runs
        try:
            if self.active:
                runs.end_segment()
                if runs.samples.is_open and not self._in_step:
                    runs.samples.write()
        except Exception as error:
            self.turn_off(error)
        if runs.observer.thread is not None:
            self._safely(runs.stop_observing)

    def between_steps(self) -> None:
        """Until `pause` or the next step, what the engine launches is input preparation, counted with the last step."""
        try:
            if self.active and not (self._in_step or self._runs.starting_up):
                timing = self._instruments.timing
                if timing and not (timing.limit or self._phase):  # What comes before the first step counts with it.
                    self._instruments.open_window()
                    self._runs.samples.timing = timing
                self._runs.begin_other_work("input_prep", is_in_step=False)
        except Exception as error:
            self.turn_off(error)

    def keep_out_of_passes(self, owner: Any, name: str, segment: Segment = "input_prep") -> bool:
        """For a function whose work belongs to that sampled segment, even when the engine calls it inside a pass."""
        runs = self._runs

        def rejoin(*_args: Any, **_kwargs: Any) -> None:
            runs.rejoin_segment()

        return self.hooks.add(owner, name, lambda *_, **__: runs.leave_segment(segment), rejoin, rejoin)

    def note_transfer(self, name: str, moved_bytes: int | None) -> None:
        """For cache that is moved by address or over a network, whose size no operand shows. None is unknown."""
        runs = self._runs
        try:
            if self.active and runs.samples.is_open and not runs.starting_up:
                moved = moved_bytes and arguments.count("note_transfer's bytes", moved_bytes)
                runs.samples.recording_of("kv_transfer").add_transfer(arguments.text("name", name), moved)
        except Exception as error:
            self._fail(error)

    def end_step(self) -> None:
        self.pause()
        was_open, self._in_step, runs, step = self._in_step, False, self._runs, None
        try:
            if was_open and self._phase and self.active and not runs.starting_up:
                if self._timer:
                    self._timer.end_step(self._start_ns)
                times = (self._start_ns, perf_counter_ns() - self._origin_ns - self._start_ns)
                marks = (self._admitted, int(runs.was_watched))
                work = (self._contexts, tuple(runs.noted), *marks, None, self._idle, self._shared)
                step = Step._make((*times, self._phase, *runs.sizes, *work))
                if runs.samples.is_open:
                    runs.samples.write()
                self._writer.add_step(step)
                self._has_served = True
            if self._is_instrumented:
                self._is_instrumented = False
                self._instruments.end_step(step)
        except Exception as error:
            self.turn_off(error)

    def drop_step(self) -> None:
        """Forget a step that the engine did not finish."""
        if self._in_step and not self._runs.starting_up:
            self._safely(self._runs.samples.drop)
        self._in_step = False
        self._safely(self._runs.disturb)
        self.end_step()

    def begin_startup(self) -> None:
        """Until `end_startup`, steps are warm-up: their forward is observed, and they are not counted."""
        self.end_step()
        self._safely(self._instruments.close_window)
        self._runs.starting_up = True

    def end_startup(self, startup: Startup | None = None) -> None:
        """It may be called again, and a later `startup` replaces an earlier one."""
        self.end_step()
        if self._runs.starting_up and not self._writer.serving_ns:  # what start-up cost is part of start-up's time
            self._phase, self.hooks.spent_ns = None, 0
            self._limit.restart()
        self._runs.starting_up = False
        if startup:
            self._safely(
                lambda: self.record("startup", replace(arguments.startup(startup), capture_ns=self._capture_ns))
            )

    def begin_capture(self) -> None:
        """Before start-up captures graphs. They are seen without this, but more slowly, and capture is not timed."""
        if self._runs.starting_up:
            self._capture_began = (perf_counter_ns(), self._runs.graphs.captures)
            self._runs.observer.direct_calls.is_held = self._runs.announces_captures = True

    def end_capture(self) -> None:
        began, self._capture_began, runs = self._capture_began, None, self._runs
        runs.observer.direct_calls.is_held = runs.announces_captures = False
        if runs.observer.thread is None:
            self._safely(runs.observer.stop)
        if began and runs.graphs.captures > began[1]:
            self._capture_ns = (self._capture_ns or 0) + perf_counter_ns() - began[0]
            runs.forget(only_graphs=True)

    def map_model(
        self,
        model: torch.nn.Module,
        experts: Iterable[ExpertLayer] = (),
        pooled_caches: Mapping[str, Any] | None = None,
        other_weights: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Note where the model's tensors are. Needed again whenever they move.

        Where modules do not hold their own KV caches, `pooled_caches` gives each one's tensors by the module's name.
        `other_weights` does the same for weights, each with a name of its own.
        """
        try:
            self._runs.tensors = tensors = TensorMap(
                model, self._profile.kv_cache_attribute, pooled_caches, other_weights
            )
            names = {name for name, _ in model.named_modules()} | {cache.module for cache in self._caches}
            self._runs.observer.module_names = names
            expert_layers = arguments.layers("experts", experts, ExpertLayer)
            described = Model(tensors.tensors, self._caches, expert_layers, self._caches_known)
            if described != self._model:
                self._model = described
                self._runs.forget()
                self.record("model", described)
        except Exception as error:
            self._fail(error)

    def mark_layers(self, layers: torch.nn.Module | Iterable[tuple[int, Any]]) -> None:
        """For NVTX: a model, or numbered objects whose `forward` is called from Python and never compiled."""
        if ranges := self._instruments.ranges:
            self._safely(ranges.mark_layers, layers)

    def time_steps_on(self, stream: Any) -> None:
        """For an engine that runs its model on another CUDA stream than the one on which a step begins."""
        if self._timer:
            self._timer.stream = stream

    def yield_to_profiler(self, name: str) -> None:
        """The engine may start this profiler at any step, so kernel timing must leave CUPTI to it."""
        if timing := self._instruments.timing:
            timing.held_by = name
            self._safely(self._instruments.close_window)

    def warn(self, message: str) -> None:
        say(message)
        self.record("warning", str(message))

    def turn_off(self, error: Exception) -> None:
        """An open observation stays until the engine's next call to us: a mode is left on its own thread."""
        if self.active:
            self.active = False
            cause = cause_of(error)
            self.warn(f"the probe turned itself off, so later steps are missing; the engine is unaffected ({cause})")
            if not self._has_served and self._writer.path.exists():
                leave_cause(self._writer.path.parent, f"the probe turned itself off ({cause})")

    # The rest is for the probe's own parts.

    def record(self, kind: str, record: object) -> None:
        self._writer.add(kind, record)

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """A bad argument costs only the call that it was given to."""
        if not isinstance(error, arguments.BadArgument):
            self.turn_off(error)
        elif error.name not in self._refused:
            self._refused.add(error.name)
            self.warn(f"{error}; such calls are left out of the run, and the rest is recorded")

    def _gauges(self) -> dict[str, object]:
        """On the writer's thread."""
        limit, writer, timing_ns = self._limit, self._writer, self._instruments.windows_ns
        counting_ns = max(self.hooks.spent_ns - limit.spent_in_hooks_ns - timing_ns, 0)
        overhead = Overhead(
            counting_ns,
            limit.spent_ns,
            writer.spent_ns,
            timing_ns + limit.waived_ns,
            limit.skipped,
            writer.dropped_steps,
        )
        return {"overhead": overhead, "refused": refused_calls()} if self._is_emulated else {"overhead": overhead}

    def _timed_steps(self, steps: list[Step], is_last: bool) -> list[Step]:
        """On the writer's thread. The same code runs on the emulated GPU, where what it reads means nothing."""
        assert self._timer
        steps = self._timer.finished(steps, is_last)
        return steps if settings.times_are_kept() else [step._replace(device=None) for step in steps]
