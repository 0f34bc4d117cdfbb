"""Follows a worker through its life: start-up, weight changes and shutdown."""

import re
from dataclasses import replace
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import vllm

from ledgerprobe.adapter import Hooks, Probe, Startup, say, scrub
from ledgerprobe_vllm import facts
from ledgerprobe_vllm.profile import PROFILE
from ledgerprobe_vllm.steps.hooks import RunnerHooks

if TYPE_CHECKING:
    from ledgerprobe_vllm.compile_cache.watch import CacheWatch

_MOVES_WEIGHTS = ("reload_weights", "update_weights", "finish_weight_update", "wake_up")


class WorkerHooks:
    """Hooks go on the worker object, so they serve any subclass and pass through no traced code."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._created_ns = self._loading_since_ns = perf_counter_ns()
        self._startup: Startup | None = None
        self._weights_ns: int | None = None
        self._probe: Probe | None = None
        self._has_given_up = False
        self._cache_watch: CacheWatch | None = None
        self._cache_failure: Exception | None = None  # for the run to keep, once there is one
        try:
            self._watch_cache()
        except Exception as error:
            self._cache_failure = error

        self._hooks = hooks = Hooks(self._fail)
        hooks.add(worker, "load_model", self._before_loading, self._after_loading)
        hooks.add(worker, "shutdown", self._close)
        if hasattr(worker, "extend_kv_cache"):
            hooks.add(worker, "extend_kv_cache", after=self._record_capacity)
        for method in _MOVES_WEIGHTS:
            if hasattr(worker, method):  # versions and platforms have different ones
                hooks.add(worker, method, after=self._map_model)
        if not hooks.add(worker, "compile_or_warm_up_model", self._begin_startup, self._end_startup):
            say("this vLLM has no compile_or_warm_up_model, so the probe cannot start; the engine is unaffected")

    def _fail(self, error: Exception) -> None:
        if self._probe:
            self._probe.turn_off(error)
        elif not self._has_given_up:
            self._has_given_up = True
            say(f"the probe could not start; the engine is unaffected ({error})")
            self._close()

    def _watch_cache(self) -> None:
        # It imports vLLM's compiler, which an eager engine would not.
        if self._worker.vllm_config.compilation_config.mode.name != "NONE":
            from ledgerprobe_vllm.compile_cache.watch import CacheWatch

            self._cache_watch = CacheWatch(self._worker.vllm_config)

    def _before_loading(self, *_args: Any, **_kwargs: Any) -> None:
        self._loading_since_ns = perf_counter_ns()

    def _after_loading(self, *_args: Any, **_kwargs: Any) -> None:
        self._weights_ns = perf_counter_ns() - self._loading_since_ns

    def _begin_startup(self, *_args: Any, **_kwargs: Any) -> None:
        (self._probe or self._start_probe()).begin_startup()

    def _start_probe(self) -> Probe:
        worker, config = self._worker, self._worker.vllm_config
        rank, world_size = facts.rank_and_world_size(worker)
        self._probe = probe = Probe.from_environment(
            facts.model_with_drafter(worker),
            caches=facts.cache_layers(config),
            name=scrub(str(worker.model_config.model)),
            engine=PROFILE,
            engine_version=vllm.__version__,
            rank=rank,
            world_size=world_size,
        )
        if self._cache_failure:
            raise self._cache_failure
        self._map_model()
        RunnerHooks(worker, probe)
        if config.compilation_config.cudagraph_mode.name != "NONE":
            runner, after = worker.model_runner, self._after_capture
            self._hooks.add(runner, "capture_model", self._before_capture, after, on_error=after)
        of_cache = self._cache_watch.missing if self._cache_watch else []
        if missing := [*self._hooks.missing, *probe.hooks.missing, *of_cache]:
            probe.warn(
                f"this vLLM has no {', '.join(missing)} for the probe to hook, so some of its work may be missing or "
                "have the wrong term; the engine is unaffected"
            )
        if getattr(config.profiler_config, "profiler", None):
            probe.yield_to_profiler("vLLM's own profiler (--profiler-config)")
        for message in facts.caveats(config):
            probe.warn(message)
        return probe

    def _before_capture(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe:
            self._probe.begin_capture()

    def _after_capture(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe:
            self._probe.end_capture()

    def _end_startup(self, *_args: Any, **_kwargs: Any) -> None:
        watch, self._cache_watch = self._cache_watch, None
        evidence = watch.finish() if watch else None
        if self._probe is None:
            return
        self._probe.mark_layers(self._layers_in_python())
        if self._startup:  # a second warm-up is not a start
            self._probe.end_startup()
            return
        self._startup = Startup(
            wall_ns=perf_counter_ns() - self._created_ns,
            weights_ns=self._weights_ns,
            cache=evidence,
            kv_cache_tokens=facts.kv_cache_tokens(self._worker),
            settings=facts.engine_settings(self._worker.vllm_config),
        )
        self._probe.end_startup(self._startup)

    def _layers_in_python(self) -> Any:
        """Of a compiled model, only attention is called from Python."""
        compilation = self._worker.vllm_config.compilation_config
        if compilation.mode.name == "NONE":
            return self._worker.get_model()
        layers = ((re.search(r"\.(\d+)\.", name), layer) for name, layer in compilation.static_forward_context.items())
        return [(int(number[1]), layer.impl) for number, layer in layers if number and hasattr(layer, "impl")]

    def _map_model(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe:
            model = facts.model_with_drafter(self._worker)
            self._probe.map_model(model, facts.expert_layers(model))

    def _record_capacity(self, *_args: Any, **_kwargs: Any) -> None:
        """vLLM settles the size of an extensible cache after its warm-up."""
        if self._probe and self._startup:
            self._probe.end_startup(replace(self._startup, kv_cache_tokens=facts.kv_cache_tokens(self._worker)))

    def _close(self, *_args: Any, **_kwargs: Any) -> None:
        self._hooks.remove()
        if self._cache_watch:
            self._cache_watch.stop()
        if self._probe:
            self._probe.close()
