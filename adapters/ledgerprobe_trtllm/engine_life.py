"""Starts the probe on one model of the PyTorch backend, and tells it of each executor that is built around that."""

import sys
from dataclasses import replace
from time import perf_counter_ns
from typing import Any

from ledgerprobe.adapter import CacheEvidence, Gaps, Probe, Startup
from ledgerprobe_trtllm import facts
from ledgerprobe_trtllm.hook_table import REQUEST_HOOKS, STEP_HOOKS, imported_owners
from ledgerprobe_trtllm.profile import PROFILE
from ledgerprobe_trtllm.requests import Requests
from ledgerprobe_trtllm.steps import Steps


class EngineLife:
    """`arguments` are those of an executor's constructor. They hold its cache, so they are never kept."""

    def __init__(self, executor_class: type, arguments: dict[str, Any], began_ns: int) -> None:
        self._engine = engine = arguments.get("model_engine") or arguments["runner"]
        self._mapping = mapping = arguments.get("mapping") or engine.mapping
        self._llm_args = arguments.get("llm_args") or getattr(engine, "llm_args", None)
        self._began_ns, self._graphs_before = began_ns, _graphs_compiled()
        self._gaps = gaps = Gaps(PROFILE.title)
        self._warned: set[str] = set()
        self._capacity: int | None = None
        model = engine.model if hasattr(engine, "model") else engine._model
        drafter = arguments.get("drafter")
        draft_model = getattr(getattr(drafter, "draft_model_engine", None), "model", None)
        self._model = facts.OwnModules(model, draft_model)

        manager, attention = facts.cache_manager(arguments), facts.attention_modules(self._model)
        calls = facts.attention_calls(attention, keeps_cache=manager is not None)
        self.probe = probe = Probe.from_environment(
            self._model,
            caches=gaps.read("KV bytes", lambda: facts.cache_layers(self._model, attention, manager)),
            name=gaps.read("the model's name", lambda: facts.model_name(model, self._llm_args)),
            engine=replace(PROFILE, library_calls={**PROFILE.library_calls, **calls}),
            engine_version=facts.engine_version(),
            rank=mapping.rank,
            world_size=mapping.world_size,
        )
        gaps.report_to(probe.warn)

        requests = Requests(probe, gaps, engine) if facts.speaks_for_its_replica(mapping) else None
        samples = hasattr(executor_class, "_sample_async") and facts.is_last_stage(mapping)
        self._steps = Steps(probe, engine, requests, samples)
        owners: dict[str, Any] = {"model": model}
        if "resource_manager" in arguments:  # A hook on the executor itself would keep it and its cache alive.
            graphs = imported_owners(STEP_HOOKS)["graphs"]
            owners |= {"executor": executor_class, "model_engine": engine, "graphs": graphs}
            if requests:
                gaps.add_hooks(probe.hooks, REQUEST_HOOKS, requests, executor=executor_class)
        if draft_model is not None:
            owners |= {"drafter": drafter, "draft_model": draft_model}
        gaps.add_hooks(probe.hooks, STEP_HOOKS, self._steps, **owners)

    def begin_startup(self, arguments: dict[str, Any]) -> None:
        """Each executor has a cache of its own."""
        manager, read = facts.cache_manager(arguments), self._gaps.read
        self.probe.map_model(
            self._model,
            read("the experts' sizes", lambda: list(facts.expert_layers(self._model))) or (),
            read("recurrent state", lambda: facts.recurrent_states(self._model, manager)),
        )
        self._capacity = read("the KV capacity", lambda: facts.kv_cache_tokens(manager))
        self.probe.begin_startup()

    def end_startup(self, executor: Any) -> None:
        """The second executor's start-up replaces the first's."""
        read = self._gaps.read
        settings = read("its settings", lambda: facts.engine_settings(executor, self._llm_args, self._mapping)) or {}
        compiled = CacheEvidence(enabled=False, graphs_compiled=_graphs_compiled() - self._graphs_before)
        startup = Startup(
            wall_ns=perf_counter_ns() - self._began_ns,
            cache=compiled if settings.get("torch_compile") == "True" else None,
            kv_cache_tokens=self._capacity,
            settings=settings,
        )
        self.probe.end_startup(startup)
        for message in facts.unattributed_features(settings, self._model):
            if message not in self._warned:
                self._warned.add(message)
                self.probe.warn(message)

    def hook_encoder(self, executor: Any) -> None:
        self._gaps.add_hooks(self.probe.hooks, STEP_HOOKS, self._steps, encoder=executor)


def _graphs_compiled() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0
