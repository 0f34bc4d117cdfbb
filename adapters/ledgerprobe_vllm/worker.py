"""Follows a worker through its life: start-up, weight changes and shutdown."""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import vllm

from ledgerprobe import Probe
from ledgerprobe.ledger.startup import Startup
from ledgerprobe.probe.cuda.nvtx_ranges import numbered_layers
from ledgerprobe.probe.messages import say
from ledgerprobe.probe.patches import Patches
from ledgerprobe.probe.secrets import scrub
from ledgerprobe_vllm import facts, libraries
from ledgerprobe_vllm.steps.hooks import RunnerHooks

if TYPE_CHECKING:
    from ledgerprobe_vllm.compile_cache.watch import CacheWatch

_MOVES_WEIGHTS = ("reload_weights", "update_weights", "finish_weight_update", "wake_up")


class WorkerHooks:
    """Hooks go on the worker object, so they serve any subclass and pass through no traced code."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._created_ns = time.perf_counter_ns()
        self._startup: Startup | None = None
        self._weights_ns: int | None = None
        self._probe: Probe | None = None
        self._steps: RunnerHooks | None = None
        self._failure: Exception | None = None
        self._patches = Patches()
        self._cache_watch: CacheWatch | None = None
        self._safely(self._watch_cache)
        self._around("load_model", after=self._note_load_time)
        self._around("compile_or_warm_up_model", before=self._start_probe, after=self._record_startup)
        self._around("shutdown", before=self._close)
        if hasattr(worker, "extend_kv_cache"):
            self._around("extend_kv_cache", after=self._record_capacity)
        for method in _MOVES_WEIGHTS:
            if hasattr(worker, method):  # versions and platforms have different ones
                self._around(method, after=self._map_model)
        if "compile_or_warm_up_model" in self._patches.missing:
            say("this vLLM has no compile_or_warm_up_model, so the probe cannot start; the engine is unaffected")

    def _around(
        self, method: str, before: Callable[[], None] | None = None, after: Callable[[int], None] | None = None
    ) -> None:
        def wrapper_for(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def hooked(*args: Any, **kwargs: Any) -> Any:
                if before:
                    self._safely(before)
                start_ns = time.perf_counter_ns()
                result = original(*args, **kwargs)
                if after:
                    self._safely(lambda: after(time.perf_counter_ns() - start_ns))
                return result

            return hooked

        self._patches.wrap(self._worker, method, wrapper_for)

    def _safely(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if self._probe:
                self._probe.turn_off(error)
            elif action == self._start_probe:
                say(f"the probe could not start; the engine is unaffected ({error})")
                self._safely(self._close)
            else:
                self._failure = self._failure or error

    def _watch_cache(self) -> None:
        # It imports vLLM's compiler, which an eager engine would not.
        if self._worker.vllm_config.compilation_config.mode.name != "NONE":
            from ledgerprobe_vllm.compile_cache.watch import CacheWatch

            self._cache_watch = CacheWatch(self._worker.vllm_config)

    def _note_load_time(self, elapsed_ns: int) -> None:
        self._weights_ns = elapsed_ns

    def _start_probe(self) -> None:
        if self._probe:
            self._probe.starting_up = True
            self._probe.repeats.forbid()
            return
        worker = self._worker
        rank, world_size = facts.rank_and_world_size(worker)
        self._probe = Probe.from_environment(
            facts.model_with_drafter(worker),
            caches=facts.cache_layers(worker.vllm_config),
            name=scrub(str(worker.model_config.model)),
            engine="vllm",
            engine_version=vllm.__version__,
            rank=rank,
            world_size=world_size,
        )
        if self._failure:
            raise self._failure
        self._map_model()
        self._probe.starting_up = True
        self._steps = RunnerHooks(worker, self._probe, self._patches)
        self._probe.library_calls += libraries.CALLS
        self._probe.table_operators |= libraries.TABLE_OPERATORS
        if worker.vllm_config.compilation_config.cudagraph_mode.name != "NONE":
            self._patches.wrap(worker.model_runner, "capture_model", self._probe.watch_captures())
        of_cache = self._cache_watch.missing if self._cache_watch else []
        if missing := [*self._patches.missing, *self._steps.inner.missing, *of_cache]:
            self._probe.warn(
                f"this vLLM has no {', '.join(missing)} for the probe to hook, so some of its work may be missing or "
                "have the wrong term; the engine is unaffected"
            )
        if self._probe.timing and getattr(worker.vllm_config.profiler_config, "profiler", None):
            self._probe.timing.held_by = "vLLM's own profiler (--profiler-config)"
        for message in facts.caveats(worker.vllm_config):
            self._probe.warn(message)

    def _record_startup(self, _elapsed_ns: int) -> None:
        watch, self._cache_watch = self._cache_watch, None
        evidence = watch.finish() if watch else None
        if self._probe is None:
            return
        self._probe.end_step()
        self._probe.starting_up = False
        self._probe.mark_layers(self._layers_in_python)
        if not self._startup:  # a second warm-up is not a start
            self._startup = Startup(
                wall_ns=time.perf_counter_ns() - self._created_ns,
                weights_ns=self._weights_ns,
                cache=evidence,
                kv_cache_tokens=facts.kv_cache_tokens(self._worker),
                settings=facts.engine_settings(self._worker.vllm_config),
                capture_ns=self._probe.capture_ns,
            )
            self._probe.record("startup", self._startup)

    def _layers_in_python(self) -> Iterable[tuple[int, Any]]:
        """Of a compiled model, only attention is called from Python."""
        compilation = self._worker.vllm_config.compilation_config
        if compilation.mode.name == "NONE":
            return numbered_layers(self._worker.get_model())
        layers = ((re.search(r"\.(\d+)\.", name), layer) for name, layer in compilation.static_forward_context.items())
        return [(int(number[1]), layer.impl) for number, layer in layers if number and hasattr(layer, "impl")]

    def _map_model(self, _elapsed_ns: int = 0) -> None:
        if self._probe:
            model = facts.model_with_drafter(self._worker)
            self._probe.map_model(model, facts.expert_layers(model))

    def _record_capacity(self, _elapsed_ns: int) -> None:
        """vLLM settles the size of an extensible cache after its warm-up."""
        if self._probe and self._startup:
            self._probe.record("startup", replace(self._startup, kv_cache_tokens=facts.kv_cache_tokens(self._worker)))

    def _close(self) -> None:
        self._patches.undo()
        if self._steps:
            self._steps.inner.undo()
        if self._cache_watch:
            self._cache_watch.stop()
        if self._probe:
            self._probe.close()
