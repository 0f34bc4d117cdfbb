"""The ledger of what was imported: steps that were recorded on a device, or failing those a plan."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from ledgerprobe.attribution.costs.shapes import cache_bytes_per_token, call_cost
from ledgerprobe.attribution.live.placement import Place
from ledgerprobe.attribution.models.architecture import Architecture, read_architecture
from ledgerprobe.attribution.predicted.reference import Pieces, Reference, windowed
from ledgerprobe.attribution.rules.kernels import KernelRules
from ledgerprobe.attribution.tensorrt.layer_names import NVTX_PREFIX
from ledgerprobe.attribution.tensorrt.ledger import PlanLedger
from ledgerprobe.attribution.tensorrt.nvtx_layers import place_by_layer_names
from ledgerprobe.attribution.traced.dram import DramJoin
from ledgerprobe.attribution.traced.layout_notes import describe_layouts, hold_against_config
from ledgerprobe.attribution.traced.marked_layers import place_by_marks
from ledgerprobe.attribution.traced.placement import StepLayout, place_by_name, place_in_order, segment_of
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures
from ledgerprobe.ledger.step import Phase
from ledgerprobe.ledger.trace import Activity, Assumptions, Batch, TracedStep
from ledgerprobe.store.reader import RankLog

_COSTS = (*BYTE_COLUMNS, "flops")
# Their FLOPs are not the model's, so they have none.
_OVERHEADS = {"input_prep", "embedding", "kv_write", "quant", "collective", "sampler", "copy"}


class TraceLedger:
    def __init__(self, log: RankLog) -> None:
        self.log = log
        self._dram = DramJoin(log.dram_samples)
        self._layouts: dict[object, StepLayout] = {}
        try:
            self._rules = KernelRules(log.assumptions.kernel_rules)
            self.model: Architecture | None = None
            self._config_warnings: tuple[str, ...] = ()
            self.plan = PlanLedger(log.plan, log.assumptions, log.rank, log.worker.rank) if log.plan else None
            if self.plan:
                self.model = self.plan.model
            elif (given := log.assumptions).config:
                self._read_config(given.config, given)
        except ValueError as error:
            raise InputError(f"rank {log.rank}: the run's stored assumptions cannot be used: {error}") from error

    def _read_config(self, config: dict[str, object], given: Assumptions) -> None:
        """A run still opens if it was stored with a config that is now refused."""
        try:
            self.model = read_architecture(config, given.tensor_parallel, given.weight_dtype, given.kv_dtype)
            self._config_warnings = self.model.warnings
        except ValueError as error:
            self._config_warnings = (f"the config was not used: {error}",)

    def entries(self, steps: Iterable[TracedStep] | None = None) -> list[Entry]:
        """Steps that launch alike at one size are worked out once."""
        if self.plan and not self.log.traced_steps:
            return self._planned_entries
        alike: dict[object, list[TracedStep]] = defaultdict(list)
        for step in self.log.traced_steps if steps is None else steps:
            alike[step.form, step.batch, step.activities, step.counts].append(step)
        examples = (group[0] for group in alike.values())
        short = {step.batch.phase for step in examples if any(call.is_replay for call in self._lost(step))}
        return [entry for group in alike.values() for entry in self._entries_of(group, group[0].batch.phase in short)]

    @cached_property
    def _planned_entries(self) -> list[Entry]:
        try:
            return self.plan.entries() if self.plan else []
        except ValueError as error:
            raise InputError(f"rank {self.log.rank}: the run's stored plan cannot be used: {error}") from error

    def warnings(self) -> Iterator[str]:
        yield from self.plan.warnings if self.plan else self._config_warnings
        if self.model and not self._model_fits:
            layers, found = len(self._stage), self.layers_found or "none"
            yield f"the config has {layers} layers and the steps have {found}, so it was not used"
        # A step that lost kernels has a warning of its own.
        whole = (step for step in self.log.traced_steps if step.form == "step" and not self._lost(step))
        yield from describe_layouts(list(map(self._layout, whole)))

    def missing_share(self, phase: Phase) -> float:
        return self.missing_share_of([step for step in self.log.traced_steps if step.batch.phase == phase])

    def missing_share_of(self, steps: Sequence[TracedStep]) -> float:
        """Of the steps' launches, those whose kernels the recording lacks. A replay may have held any number: 1."""
        lost = [activity for step in steps for activity in self._lost(step)]
        if any(activity.is_replay for activity in lost):
            return 1
        return len(lost) / sum(len(step.activities) for step in steps) if lost else 0

    def _lost(self, step: TracedStep) -> list[Activity]:
        """A summary lists every launch call, and so shows a loss only by having replays where no kernel is of one."""
        if step.form != "summary":
            return [self.log.activities[index] for index in filter(self._calls.__contains__, step.activities)]
        seen = {activity.in_graph for activity in self.log.activities.values() if activity.kind == "kernel"}
        return [call for call in self.activities(step) if call.is_replay and seen == {False}]

    @cached_property
    def _calls(self) -> set[int]:
        return {index for index, activity in self.log.activities.items() if activity.lacks_kernels}

    @property
    def _stage(self) -> range:
        """The layers that the config gives this rank."""
        return (self.plan and self.plan.stage) or range(len(self.model.layers) if self.model else 0)

    @property
    def _model_fits(self) -> bool:
        """A config whose layers are not these is another model's, or the whole of a pipeline stage's."""
        return self.layers_found == len(self._stage)

    def activities(self, step: TracedStep) -> list[Activity]:
        return [self.log.activities[index] for index in step.activities]

    def places(self, step: TracedStep) -> list[Place]:
        return self._layout(step).places

    def _layout(self, step: TracedStep) -> StepLayout:
        identity = (step.form, step.activities)
        if identity not in self._layouts:
            self._layouts[identity] = self._lay_out(step)
        return self._layouts[identity]

    def _lay_out(self, step: TracedStep) -> StepLayout:
        activities = self.activities(step)
        if step.form == "summary":
            return place_by_name(activities, self._rules)
        whole = step.form == "step" and not any(call.is_replay for call in self._lost(step))
        layout = place_in_order(activities, self._rules, whole)
        if whole:
            places = place_by_layer_names(activities, layout.places, self._rules, self._stage.start)
            layout.places = place_by_marks(activities, places)
            if any(name.startswith(NVTX_PREFIX) for activity in activities for name in activity.operators):
                layout.misfits.clear()  # TensorRT names each launch's role
            elif self.model:
                hold_against_config(layout, self.model, self._stage)
        return layout

    @cached_property
    def layers_found(self) -> int | None:
        """As in the steps that hold most of the layers' kernels."""
        if not self.log.traced_steps:
            return len({entry.layer for entry in self._planned_entries} - {None}) or None
        counts: Counter[int] = Counter()
        for step in self.log.traced_steps:
            layers = [place.layer for place in self.places(step) if place.layer is not None]
            counts[max(layers, default=-1) + 1 - self._stage.start] += len(layers)
        return next((layers for layers, _ in counts.most_common() if layers), None)

    def batch_of(self, step: TracedStep) -> Batch:
        """As recorded, with the user's batch size and context length where it has none."""
        batch, context, requests = step.batch, self.log.assumptions.context, self.log.assumptions.batch
        if batch.requests is None and requests and batch.phase == "decode":
            batch = batch._replace(tokens=requests, requests=requests)
        if batch.context_tokens is None and context and batch.requests and batch.phase == "decode":
            return batch._replace(context_tokens=context * batch.requests, context_pairs=context * batch.requests)
        return batch

    def _entries_of(self, steps: list[TracedStep], phase_lacks_replays: bool) -> Iterator[Entry]:
        example = steps[0]
        activities, layout = self.activities(example), self._layout(example)
        places = layout.places
        times = _summed(step.times_ns for step in steps)
        measured_dram = _summed(step.dram_bytes or [None] * len(activities) for step in steps)
        costs = self._costs(example, activities, places, times)
        positions: Counter[int | None] = Counter()
        for index, (activity, (layer, terms)) in enumerate(zip(activities, places, strict=True)):
            count = len(steps) * (example.counts[index] if example.counts else 1)
            figures = costs[index].times(count)
            _add_counts(figures, activity, count, times[index])
            if activity.lacks_kernels and example.form != "summary":
                figures.partial |= {"kernels", "device_ns", *["graph_kernels"] * activity.is_replay}
            elif activity.in_graph and phase_lacks_replays:
                figures.partial |= figures.values.keys() - {"host_launches"}
            if self.log.worker.device == "cpu":
                figures.basis["kernels"] = "operators"
            if (dram := measured_dram[index]) is not None:
                figures.values["dram_bytes"], figures.basis["dram_bytes"] = dram, "measured"
            elif joined := self._dram.bytes_of(activity):
                figures.values["dram_bytes"], figures.basis["dram_bytes"] = joined[0] * count, joined[1]
            segment = "draft" if index in layout.draft else segment_of(terms)
            yield Entry(
                self.log.rank, example.batch.phase, segment, layer, terms, activity.name, positions[layer], figures
            )
            positions[layer] += 1

    def _costs(
        self, step: TracedStep, activities: list[Activity], places: list[Place], times: list[int | None]
    ) -> list[Figures]:
        """One launch's bytes and FLOPs for each activity: from shapes, else from the config, else unknown."""
        batch = self.batch_of(step)
        costs = _from_shapes(activities, places, times, batch)
        model = self.model if step.form == "step" and self._model_fits else None
        self._add_cache_reads(costs, activities, places, times, batch, model)
        if model:
            twice = {places[index].layer for index in self._layout(step).run_twice}
            pieces = {layer: _pieces(model, batch, layer, layer in twice) for layer in (None, *self._stage)}
            _fill_from_config(costs, activities, places, times, pieces)
        for cost, place, activity in zip(costs, places, activities, strict=True):
            if _OVERHEADS.issuperset(place.terms) or activity.kind != "kernel":
                cost.values["flops"] = 0
        return costs

    def _add_cache_reads(
        self,
        costs: list[Figures],
        activities: list[Activity],
        places: list[Place],
        times: list[int | None],
        batch: Batch,
        model: Architecture | None,
    ) -> None:
        """Attention's arguments lack the cache, but its layer's KV write shows what a token takes there."""
        for layer, members in _by_layer_and_term(activities, places).items():
            reads = [index for index in members.get("attention", ()) if costs[index].values]
            writes = members.get("kv_write", ())
            if not (reads and writes):
                continue
            per_token = next(filter(None, (cache_bytes_per_token(activities[index]) for index in writes)), None)
            window = (
                model.layers[layer][0].window if model and layer is not None and layer < len(model.layers) else None
            )
            context, _ = windowed(batch, window)
            main = costs[_longest(reads, times)]
            if per_token is None or context is None:
                del main.values["kv_bytes"], main.basis["kv_bytes"]
            else:
                main.values["kv_bytes"] = per_token * context
                # Without the config, the layer may have a window that we do not know of.
                main.basis["kv_bytes"] = "operands" if model and not window else "estimated"


def _summed(columns: Iterable[Sequence[int | None]]) -> list[int | None]:
    return [None if None in values else sum(values) for values in zip(*columns, strict=True)]


def _longest(indices: Sequence[int], times: list[int | None]) -> int:
    return max(indices, key=lambda index: times[index] or 0)


def _known(weight: int = 0, activation: int = 0, kv: int = 0, basis: str = "operands") -> Figures:
    return Figures(dict(zip(BYTE_COLUMNS, (weight, activation, kv), strict=True)), dict.fromkeys(BYTE_COLUMNS, basis))


def _from_shapes(
    activities: list[Activity], places: list[Place], times: list[int | None], batch: Batch
) -> list[Figures]:
    """An operator's arguments are charged once, to the longest of the kernels that it launched."""
    costs = [Figures() for _ in activities]
    calls: list[list[int]] = []
    for index, activity in enumerate(activities):
        if not (activity.same_operator and calls):
            calls.append([])
        if activity.kind == "kernel":
            calls[-1].append(index)
        elif activity.kind == "call" or activity.moved_bytes is not None:
            costs[index] = _known(activation=activity.moved_bytes or 0) if activity.kind != "call" else Figures()
    for call in filter(None, calls):
        main = _longest(call, times)
        if cost := call_cost(activities[main], places[main].terms):
            for index in call:
                costs[index] = _known(*cost[:3]) if index == main else _known()
                if cost.flops is not None:
                    real = cost.flops
                    if batch.tokens and batch.padded_tokens and places[main].layer is not None:
                        real = real * batch.tokens // batch.padded_tokens
                    costs[index].values["flops"] = real * (index == main)
    return costs


def _by_layer_and_term(activities: list[Activity], places: list[Place]) -> dict[int | None, dict[str, list[int]]]:
    members: dict[int | None, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (layer, terms) in enumerate(places):
        if activities[index].kind == "kernel":
            for term in terms:
                members[layer][term].append(index)
    return members


def _pieces(model: Architecture, batch: Batch, layer: int | None, runs_twice: bool) -> Pieces:
    if layer is None:
        return Reference(model, batch).outside_layers()
    if not runs_twice:
        return Reference(model, batch).layer(layer)
    halves = (Batch(batch.phase, *(size and (size + odd) // 2 for size in batch[1:])) for odd in (1, 0))
    first, second = (Reference(model, half).layer(layer) for half in halves)
    return {term: first[term] + second[term] for term in first}


def _fill_from_config(
    costs: list[Figures],
    activities: list[Activity],
    places: list[Place],
    times: list[int | None],
    by_layer: dict[int | None, Pieces],
) -> None:
    """Fill each column of a layer's term for which no kernel of that term has a figure."""
    additions = [Figures() for _ in costs]
    for layer, members in _by_layer_and_term(activities, places).items():
        pieces = by_layer.get(layer, {})
        for term in members.keys() & pieces.keys():
            indices, parts = members[term], pieces[term]
            if not parts:
                continue
            # A term's longest kernels are its products, and they run in the config's order.
            chosen = sorted(sorted(indices, key=lambda index: -(times[index] or 0))[: len(parts)])
            targets = chosen if len(chosen) == len(parts) else [_longest(indices, times)] * len(parts)
            if term == "residual":
                parts, targets = parts[: len(indices)], indices[: len(parts)]
            columns = [c for c in _COSTS if all(c in part.values for part in parts)]
            missing = [c for c in columns if not any(costs[index].get(c) for index in indices)]
            if any(costs[index].get("activation_bytes") for index in indices):
                missing = [c for c in missing if c == "flops" or any(c not in costs[index].values for index in indices)]
            for index, part in [*((index, Figures()) for index in indices), *zip(targets, parts, strict=True)]:
                values = {column: part.values.get(column, 0) for column in missing}
                basis = {column: part.basis.get(column, "config") for column in missing if column != "flops"}
                additions[index].add(Figures(values, basis, set(), part.weight_spread))
    for cost, addition in zip(costs, additions, strict=True):
        for column, value in addition.values.items():
            cost.values[column] = cost.values.get(column, 0) + value
        cost.basis |= addition.basis
        cost.weight_spread = addition.weight_spread


def _add_counts(figures: Figures, activity: Activity, count: int, time: int | None) -> None:
    is_kernel, is_copy = activity.kind == "kernel", activity.kind in ("memcpy", "memset")
    figures.basis["kernels"] = "kernels"
    figures.values |= {"kernels": count * is_kernel, "copies": count * is_copy}
    if activity.in_graph is not None:
        figures.values["graph_kernels"] = count * (is_kernel and activity.in_graph)
    if activity.host_launches is not None:
        figures.values["host_launches"] = count * activity.host_launches
    if time is not None:
        figures.values |= {"device_ns": time * is_kernel, "copy_ns": time * is_copy}
        figures.basis["device_ns"] = "measured"
