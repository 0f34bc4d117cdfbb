"""The launches of a plan's engine, in a step of any size."""

from contextlib import suppress
from dataclasses import replace

from ledgerprobe.ledger.entries import positions_in_layers, segment_of
from ledgerprobe.ledger.figures import Entry, total
from ledgerprobe.ledger.ledger import Memory
from ledgerprobe.ledger.rules.kernels import KernelRules
from ledgerprobe.model.architecture import Architecture
from ledgerprobe.sources.config.batches import equal_requests
from ledgerprobe.sources.config.reference_ledger import cache_bytes_per_request
from ledgerprobe.sources.config.work import Work
from ledgerprobe.sources.plan.build import Build
from ledgerprobe.sources.plan.engine_config import EngineConfig
from ledgerprobe.sources.plan.layer_names import element_bytes
from ledgerprobe.sources.plan.listed_layers import listed_launches
from ledgerprobe.sources.plan.planned_launches import planned_launches
from ledgerprobe.sources.plan.pytorch_backend.arguments import backend_build
from ledgerprobe.store.records.plan import Plan
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.trace import Assumptions, Batch

_CONTEXT_BY_DEFAULT = 1024  # TensorRT-LLM's own for `max_input_len`


def read_build(plan: Plan, given: Assumptions) -> Build | None:
    """Raises ValueError, with the cause, for a config or arguments that cannot be planned from."""
    try:
        if plan.config is not None:
            return EngineConfig(plan.config).build(given)
        return None if plan.arguments is None else backend_build(plan.arguments, given)
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"its settings do not make sense ({error})") from None


class PlannedEngine:
    def __init__(self, plan: Plan, given: Assumptions, own_rank: int) -> None:
        self.plan = plan
        self._given, self._own_rank = given, own_rank
        self._rules = KernelRules(given.kernel_rules)
        self.build: Build | None = None
        try:
            self.build = read_build(plan, given)
            self.warnings = list(self.build.warnings) if self.build else []
        except ValueError as error:
            self.warnings = [f"nothing is predicted from the config: {error}"]
        dtypes = {t.dtype for layer in plan.layers for t in (*layer.inputs, *layer.outputs) if all(t.dimensions)}
        if unknown := [dtype for dtype in dtypes if element_bytes(dtype) is None and "N/A" not in dtype]:
            self.warnings.append(f"tensors of the type {min(unknown)[:60]!r} are of unknown size")

    @property
    def settings(self) -> dict[str, str]:
        if self.plan.config is not None:
            with suppress(ValueError):  # which is among the warnings
                return EngineConfig(self.plan.config).settings
        return {name: str(value) for name, value in (self.plan.arguments or {}).items()}

    @property
    def model(self) -> Architecture | None:
        return self.build.model if self.build and self.build.knows_mlp_width else None

    @property
    def stage(self) -> range | None:
        return self.build.stage_of(self._own_rank) if self.build else None

    @property
    def precision(self) -> str | None:
        """The bytes of an activation, a weight and a cached element."""
        model = self.build.model if self.build else None
        return f"{model.activation_bytes} {model.mlp_weight_bytes} {model.kv_bytes}" if model else None

    @property
    def steps(self) -> int:
        return self.plan.profiled_steps or 1

    @property
    def batch(self) -> Batch:
        """The step that the import asked for."""
        if self.build is None:
            return Batch(self._given.phase or "unknown", self._given.batch, None, self._given.batch)
        context = self._given.context or self.build.longest_prompt or _CONTEXT_BY_DEFAULT
        return self.batch_at(self._given.phase or "decode", self._given.batch or 1, context)

    def batch_at(self, phase: Phase, requests: int, context: int) -> Batch:
        batch = equal_requests(phase, requests, context)
        if phase == "decode" and self.build and self.build.pads_to_graph:
            return batch._replace(padded_tokens=next((n for n in self.build.graph_sizes if n >= requests), requests))
        return batch

    def entries(self) -> list[Entry]:
        """Summed over the steps of the profile, if there is one, with its times."""
        entries = [entry._replace(figures=entry.figures.times(self.steps)) for entry in self.entries_at(self.batch)]
        for entry, layer in zip(entries, self.plan.layers, strict=False):
            if layer.time_ns is not None:
                entry.figures.values["device_ns"], entry.figures.basis["device_ns"] = layer.time_ns, "measured"
        return [entry for entry in entries if entry.figures.get("kernels") or "device_ns" in entry.figures.values]

    def entries_at(self, batch: Batch) -> list[Entry]:
        if self.plan.layers:
            launches = listed_launches(self.plan.layers, self.build, self._own_rank, batch, self._rules)
        else:
            launches = planned_launches(self.build, self._own_rank, batch) if self.build else []
        in_graph = bool(self.build and batch.phase == "decode" and batch.padded_tokens in self.build.graph_sizes)
        entries: list[Entry] = []
        positions = positions_in_layers(launch.layer for launch in launches)
        for (name, layer, terms, figures, *_), position in zip(launches, positions, strict=True):
            count = figures.values.setdefault("kernels", 1)
            from_host = int(not entries) if in_graph else count
            figures.values |= {"graph_kernels": count * in_graph, "host_launches": from_host, "copies": 0}
            figures.basis["kernels"] = "operators" if self.plan.layers else "config"
            entries.append(Entry(batch.phase, segment_of(terms), layer, terms, name, position, figures))
        return entries

    def launches_in(self, batch: Batch) -> list[Work]:
        """Those that a recorded step should have had, if its size is known."""
        if not (self.build and self.model and batch.tokens and batch.requests) or self.plan.layers:
            return []
        if batch.phase == "decode" and batch.tokens == batch.requests and not batch.padded_tokens:
            batch = batch._replace(padded_tokens=self.batch_at("decode", batch.requests, 1).padded_tokens)
        return planned_launches(self.build, self._own_rank, batch)

    def memory(self, context: int) -> Memory | None:
        """From its own launches, since a plan may hold only some of the layers and of the experts."""
        if not (self.build and (model := self.model) and self.stage):
            return None
        batch = self.batch_at("prefill", 1, max(part.experts for _, part in model.layers) + 1)
        read = total(self.entries_at(batch))
        table = model.vocabulary * (1 if self.build.sharded_embedding else self.build.tensor_parallel)
        rows = table - (batch.tokens or 0) if self.stage.start == 0 else 0  # those that the step did not read
        weights = (read.get("weight_bytes") or 0) + read.weight_spread[1] + rows * model.hidden * model.activation_bytes
        own = replace(model, layers=model.layers[self.stage.start : self.stage.stop])
        return Memory(round(weights), cache_bytes_per_request(own, context))
