"""Follows a worker through its life: start-up, weight changes and shutdown."""

from dataclasses import replace
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import vllm
import vllm.forward_context

from ledgerprobe.adapter import CacheEvidence, Gaps, Hooks, Probe, Startup, give_up, scrub, with_drafters
from ledgerprobe_vllm import facts
from ledgerprobe_vllm.connector import hook_connector
from ledgerprobe_vllm.hook_table import LIFE_HOOKS, STEP_HOOKS
from ledgerprobe_vllm.profile import PROFILE
from ledgerprobe_vllm.requests import scheduler_name
from ledgerprobe_vllm.steps import Steps

if TYPE_CHECKING:
    from ledgerprobe_vllm.compile_cache.watch import CacheWatch

_CACHE_STATE = "the state of the compile cache"


class WorkerLife:
    """Hooks go on the worker object, so they serve any subclass and pass through no traced code."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._created_ns = self._loading_since_ns = perf_counter_ns()
        self._startup: Startup | None = None
        self._weights_ns: int | None = None
        self._probe: Probe | None = None
        self._gaps = gaps = Gaps(PROFILE.title)
        self._hooks = Hooks(self._fail)
        self._cache_watch = gaps.read(_CACHE_STATE, self._watch_cache)
        gaps.add_hooks(self._hooks, LIFE_HOOKS, self, worker=worker)
        if LIFE_HOOKS[0].function in self._hooks.missing:
            self._fail(AttributeError(f"this vLLM's worker has no {LIFE_HOOKS[0].function}"))

    def before_loading(self, *_args: Any, **_kwargs: Any) -> None:
        self._loading_since_ns = perf_counter_ns()

    def after_loading(self, *_args: Any, **_kwargs: Any) -> None:
        self._weights_ns = perf_counter_ns() - self._loading_since_ns

    def begin_startup(self, *_args: Any, **_kwargs: Any) -> None:
        (self._probe or self._start_probe()).begin_startup()

    def before_capture(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe:
            self._probe.begin_capture()

    def after_capture(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe:
            self._probe.end_capture()

    def end_startup(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe is None:
            return
        worker, read = self._worker, self._gaps.read
        self._probe.mark_layers(read("NVTX ranges for layers", lambda: facts.layers_in_python(worker)) or ())
        if self._startup:  # a second warm-up is not a start
            self._probe.end_startup()
            return
        self._startup = Startup(
            wall_ns=perf_counter_ns() - self._created_ns,
            weights_ns=self._weights_ns,
            cache=read(_CACHE_STATE, self._cache_evidence),
            settings=facts.engine_settings(worker, self._gaps),
        )
        self._record_capacity()

    def after_extension(self, *_args: Any, **_kwargs: Any) -> None:
        """vLLM settles the size of an extensible cache after its warm-up, and only then makes a KV connector."""
        self._record_capacity()
        if self._probe:
            hook_connector(self._probe, self._gaps)

    def _record_capacity(self) -> None:
        if self._probe and self._startup:
            tokens = self._gaps.read("the KV capacity", lambda: facts.kv_cache_tokens(self._worker))
            self._probe.end_startup(replace(self._startup, kv_cache_tokens=tokens))

    def map_model(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe:
            model = self._model_with_drafter()
            experts = self._gaps.read("the experts' sizes", lambda: list(facts.expert_layers(model)))
            self._probe.map_model(model, experts or ())

    def close(self, *_args: Any, **_kwargs: Any) -> None:
        self._hooks.remove()
        if self._cache_watch:
            self._cache_watch.stop()
        if self._probe:
            self._probe.close()

    def _start_probe(self) -> Probe:
        worker, read = self._worker, self._gaps.read
        rank, world_size = read("each worker's rank", lambda: facts.rank_and_world_size(worker)) or (0, 1)
        model = self._model_with_drafter()
        self._probe = probe = Probe.from_environment(
            model,
            caches=read("KV bytes", lambda: list(facts.cache_layers(worker.vllm_config, model))),
            name=read("the model's name", lambda: scrub(str(worker.model_config.model))),
            engine=PROFILE,
            engine_version=read("the engine's version", lambda: vllm.__version__),
            rank=rank,
            world_size=world_size,
        )
        self._gaps.report_to(probe.warn)
        self.map_model()
        self._hook_steps(probe)
        if scheduler := read("requests", lambda: scheduler_name(worker.vllm_config)):
            probe.take_requests_from(scheduler)
        if read("word of the engine's own profiler", lambda: worker.vllm_config.profiler_config.profiler):
            probe.yield_to_profiler("vLLM's own profiler (--profiler-config)")
        return probe

    def _hook_steps(self, probe: Probe) -> None:
        worker, gaps = self._worker, self._gaps
        runner = gaps.attribute("the time of graph capture", worker, "model_runner")
        if gaps.read("the time of graph capture", lambda: facts.captures_graphs(worker)):
            gaps.add_hooks(self._hooks, LIFE_HOOKS, self, runner=runner)
        # Neither a model that only pools nor every drafter has a head.
        models = [model for model in (worker.get_model(), self._draft_model()) if hasattr(model, "compute_logits")]
        drafter = gaps.read("the drafter's term", lambda: facts.drafter(worker))
        owners = {"worker": worker, "context": vllm.forward_context, "models": models, "drafter": drafter}
        owners["encoder"] = worker.get_model() if hasattr(worker.get_model(), "embed_multimodal") else None
        owners["replicas"] = replicas = gaps.read("the other replicas' tokens", lambda: facts.expert_replicas(worker))
        gaps.add_hooks(probe.hooks, STEP_HOOKS, Steps(probe, gaps, replicas.rank_in_group if replicas else 0), **owners)
        if STEP_HOOKS[0].function in probe.hooks.missing:
            raise AttributeError(f"this vLLM's worker has no {STEP_HOOKS[0].function}")
        if drafter:
            probe.warn("under speculative decoding, contexts are upper bounds, and a drafter's KV bytes are estimated")
        hook_connector(probe, gaps)

    def _draft_model(self) -> Any:
        return self._gaps.read("a drafter's weights", lambda: facts.draft_model(self._worker))

    def _model_with_drafter(self) -> Any:
        return with_drafters(self._worker.get_model(), self._draft_model())

    def _watch_cache(self) -> "CacheWatch | None":
        if not facts.is_compiled(self._worker):
            return None
        from ledgerprobe_vllm.compile_cache.watch import CacheWatch  # it imports vLLM's compiler

        return CacheWatch(self._worker.vllm_config)

    def _cache_evidence(self) -> CacheEvidence | None:
        watch, self._cache_watch = self._cache_watch, None
        if watch and watch.missing:
            watch.stop()
            raise AttributeError(f"vLLM's compiler has no {', '.join(watch.missing)}")
        return watch.finish() if watch else None

    def _fail(self, error: Exception) -> None:
        if self._probe:
            self._probe.turn_off(error)
        else:
            self._hooks.remove()  # This comes first, so that the failure is told only once.
            give_up(f"the probe could not start ({error})")
            self.close()
