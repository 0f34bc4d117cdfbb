"""Builds and closes the probe, and has `Probe.step` for a plain PyTorch model. Its bases have the adapters' calls."""

import atexit
import os
import socket
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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
from ledgerprobe.probe.observe.self_test import tested_observer
from ledgerprobe.probe.request_calls import RequestCalls
from ledgerprobe.probe.startup_calls import StartupCalls
from ledgerprobe.probe.steps.instruments import Instruments
from ledgerprobe.probe.steps.observation_limit import ObservationLimit
from ledgerprobe.probe.steps.replayed_passes import ReplayedPasses
from ledgerprobe.probe.steps.schedule import RecheckTimer
from ledgerprobe.probe.steps.segment_runs import SegmentRuns
from ledgerprobe.store.records.model import CacheLayer, Worker
from ledgerprobe.store.records.overhead import Overhead
from ledgerprobe.store.records.step import NO_WINDOW, Step, phase_of
from ledgerprobe.store.writer import StreamWriter


class Probe(StartupCalls, RequestCalls):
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
        self._model = None
        self._started_ns, self._origin_ns = time.time_ns(), perf_counter_ns()
        self._phase = None
        self._in_step = self._is_instrumented = self._has_served = False
        self._refused = set()
        self._capture_began = self._capture_ns = None

        worker = Worker(
            engine=self._profile.name,
            engine_version=arguments.version(engine_version or (torch.__version__ if engine == "pytorch" else None)),
            model=arguments.text("name", name or type(model).__name__),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            rank=arguments.integer("rank", rank),
            world_size=arguments.integer("world_size", world_size),
            host=socket.gethostname(),
            started_ns=self._started_ns,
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
        self._instruments = Instruments(recheck, timing, self._limit, writer.add_window, self.turn_off)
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
        self._runs.observer.allocating_operators.update(self._profile.allocating_operators)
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

    def close(self) -> None:
        atexit.unregister(self.pause)
        self.drop_step()
        self._safely(self.end_capture)
        self._safely(self.hooks.remove)
        self._safely(self._instruments.close)
        if self._notes:
            self._safely(self._notes.close)
        self._safely(self._writer.close)  # while the probe is on, so that a last write's failure is told
        self.active = False
        self._safely(self._runs.close)

    def _gauges(self) -> dict[str, object]:
        """On the writer's thread."""
        limit, writer, timing_ns = self._limit, self._writer, self._instruments.windows_ns
        counting_ns = max(self.hooks.spent_ns - limit.spent_in_hooks_ns - timing_ns, 0)
        overhead = Overhead(
            counting_ns,
            limit.spent_ns,
            writer.spent_ns + (self._notes.writing_ns if self._notes else 0),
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
