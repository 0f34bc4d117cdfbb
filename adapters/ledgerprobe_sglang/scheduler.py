"""Follows a scheduler, which is SGLang's process for one GPU, through its life: start-up, new weights and shutdown."""

from time import perf_counter_ns
from typing import Any

import sglang

from ledgerprobe.adapter import CacheEvidence, Gaps, Hooks, Probe, Startup, give_up, scrub, with_drafters
from ledgerprobe_sglang import facts
from ledgerprobe_sglang.hook_table import LIFE_HOOKS, REQUEST_HOOKS, STEP_HOOKS
from ledgerprobe_sglang.kernel_cache import KernelCacheWatch
from ledgerprobe_sglang.profile import PROFILE
from ledgerprobe_sglang.requests import Requests
from ledgerprobe_sglang.shutdown import CLOSE_METHOD
from ledgerprobe_sglang.steps import Steps

_CACHE_STATE = "the state of the kernel cache"


class SchedulerLife:
    """Made before the scheduler's `__init__` runs. Hooks go on the object, so they serve any subclass."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._created_ns = perf_counter_ns()
        self._probe: Probe | None = None
        self._gaps = gaps = Gaps(PROFILE.title)
        self._hooks = hooks = Hooks(self._fail)
        setattr(scheduler, CLOSE_METHOD, lambda: None)  # so that SGLang 0.5 logs no error when it is asked
        self._kernel_cache = gaps.read(_CACHE_STATE, lambda: KernelCacheWatch(hooks))
        gaps.add_hooks(hooks, LIFE_HOOKS, self, scheduler=scheduler)
        for point in LIFE_HOOKS[:2]:
            if point.function in hooks.missing:
                self._fail(AttributeError(f"this SGLang's scheduler has no {point.function}"))

    @property
    def _runner(self) -> Any:
        return self._scheduler.tp_worker.model_runner

    @property
    def _drafters(self) -> list[Any]:
        return self._gaps.read("a drafter's weights", lambda: facts.draft_runners(self._scheduler)) or []

    def _model_with_drafters(self) -> Any:
        return with_drafters(self._runner.model, *(drafter.model for drafter in self._drafters))

    def _caches(self) -> list[facts.PooledCache] | None:
        return self._gaps.read("KV bytes", lambda: facts.all_caches(self._runner, self._drafters))

    def start_probe(self, *_args: Any, **_kwargs: Any) -> None:
        runner, read = self._runner, self._gaps.read
        if unsupported := facts.why_not_recorded(self._scheduler, self._gaps):
            give_up(f"the probe cannot count the steps of SGLang with {unsupported}, which `ledgerprobe attach` can")
            self.close()
            return
        rank, world_size = read("each scheduler's rank", facts.rank_and_world_size) or (0, 1)
        caches = self._caches()
        self._probe = probe = Probe.from_environment(
            self._model_with_drafters(),
            caches=None if caches is None else [cache.layer for cache in caches],
            name=read("the model's name", lambda: scrub(str(runner.model_config.model_path))),
            engine=PROFILE,
            engine_version=read("the engine's version", lambda: sglang.__version__),
            rank=rank,
            world_size=world_size,
        )
        self._gaps.report_to(probe.warn)
        self.map_model()
        probe.begin_startup()
        probe.begin_capture()

    def after_capture(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe:
            self._probe.end_capture()

    def end_startup(self, *_args: Any, **_kwargs: Any) -> None:
        probe, scheduler, read = self._probe, self._scheduler, self._gaps.read
        if not (probe and probe.active):
            return
        self.map_model()  # the pool may have been resized
        self._hook_steps(probe)
        probe.mark_layers(self._runner.model)
        probe.time_steps_on(read("the device's time for a step", lambda: facts.forward_stream(scheduler)))
        startup = Startup(
            wall_ns=perf_counter_ns() - self._created_ns,
            weights_ns=read("the time of loading", lambda: round(scheduler.tp_worker.weight_load_time * 1e9)),
            cache=self._cache_evidence(),
            kv_cache_tokens=self._gaps.attribute("the KV capacity", scheduler, "max_total_num_tokens"),
            settings=facts.engine_settings(scheduler, self._gaps),
        )
        probe.end_startup(startup)
        probe.between_steps()

    def yield_to_profiler(self, *_args: Any, **_kwargs: Any) -> None:
        """Any SGLang can be asked for a profile, so kernel timing goes on until one is."""
        if self._probe:
            self._probe.yield_to_profiler("SGLang's own profiler (/start_profile)")

    def map_model(self, *_args: Any, **_kwargs: Any) -> None:
        if self._probe:
            model, read = self._model_with_drafters(), self._gaps.read
            self._probe.map_model(
                model,
                read("the experts' sizes", lambda: list(facts.expert_layers(model))) or (),
                {cache.layer.module: cache.tensors for cache in self._caches() or ()},
                read("MXFP4 experts' weights", lambda: dict(facts.swizzled_weights(model))),
            )

    def close_if_asked(self, request: Any) -> None:
        if request.method == CLOSE_METHOD:
            self.close()

    def close(self, *_args: Any, **_kwargs: Any) -> None:
        self._hooks.remove()
        if self._probe:
            self._probe.close()

    def _hook_steps(self, probe: Probe) -> None:
        """Only now, when `--enable-torch-compile` has traced all that it will."""
        scheduler, runner, gaps = self._scheduler, self._runner, self._gaps
        speculation = gaps.attribute("the drafts that a step verifies", scheduler, "draft_worker")
        profiler = gaps.attribute("word of the engine's own profiler", scheduler, "profiler_manager")
        gaps.add_hooks(self._hooks, LIFE_HOOKS, self, runner=runner, profiler=profiler)
        steps = Steps(probe, gaps, speculation, gaps.read("the other replicas' tokens", facts.attention_replicas) or 1)
        steps.request_notes = gaps.read("requests", lambda: self._hook_requests(probe))
        gaps.add_hooks(
            probe.hooks,
            STEP_HOOKS,
            steps,
            drafter=gaps.read("a drafter's bookkeeping", lambda: facts.draft_worker(scheduler)),
            draft_models=[drafter.model for drafter in self._drafters],
            scheduler=scheduler,
            runner=runner,
            model=runner.model,
            prefill_graphs=gaps.read("a prefill graph's padding", lambda: facts.prefill_graphs(runner)),
            heads=gaps.read("the head apart from the forward pass", lambda: facts.heads(runner.model)),
        )
        if STEP_HOOKS[0].function in probe.hooks.missing:
            raise AttributeError(f"this SGLang's scheduler has no {STEP_HOOKS[0].function}")
        if speculation:
            probe.warn("under speculative decoding, contexts lag by a step, and a drafter's KV bytes are estimated")

    def _hook_requests(self, probe: Probe) -> Requests | None:
        """It is all or none, as a missing event would put a request's time down to the wrong cause."""
        if not facts.leads_replica():
            return None
        requests = Requests(probe, self._gaps, self._scheduler.is_generation)
        owners = facts.request_classes() | {"scheduler": self._scheduler}
        requests.has_every_hook = self._gaps.add_hooks(probe.hooks, REQUEST_HOOKS, requests, **owners)
        return requests if requests.has_every_hook else None

    def _cache_evidence(self) -> CacheEvidence | None:
        return self._kernel_cache.evidence() if self._kernel_cache else None

    def _fail(self, error: Exception) -> None:
        if self._probe:
            self._probe.turn_off(error)
        else:
            self._hooks.remove()  # This comes first, so that the failure is told only once.
            give_up(f"the probe could not start ({error})")
            self.close()
