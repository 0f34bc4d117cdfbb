"""The calls by which an adapter describes its engine's start-up and model. docs/adapters.md describes them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from time import perf_counter_ns
from typing import Any

import torch

from ledgerprobe.engines import EngineProfile
from ledgerprobe.probe import arguments
from ledgerprobe.probe.observe.tensors import TensorMap
from ledgerprobe.probe.step_calls import StepCalls
from ledgerprobe.store.records.model import CacheLayer, ExpertLayer, Model
from ledgerprobe.store.records.startup import Startup


class StartupCalls(StepCalls):
    _profile: EngineProfile
    _model: Model | None
    _caches: tuple[CacheLayer, ...]
    _caches_known: bool
    _capture_began: tuple[int, int] | None  # when, and after how many graphs
    _capture_ns: int | None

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
