"""A recording's steps, with each kernel given its layer, its terms and its figures."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

from ledgerprobe.ledger.entries import Place, positions_in_layers, segment_of
from ledgerprobe.ledger.figures import Entry, Figures
from ledgerprobe.ledger.rules.kernels import KernelRules
from ledgerprobe.model.architecture import read_architecture
from ledgerprobe.sources.plan.layer_names import NVTX_PREFIX
from ledgerprobe.sources.plan.nvtx_layers import place_by_layer_names
from ledgerprobe.sources.plan.planned_engine import PlannedEngine
from ledgerprobe.sources.trace.details import StepDetails
from ledgerprobe.sources.trace.dram import DramJoin
from ledgerprobe.sources.trace.layout_notes import describe_layouts, hold_against_config
from ledgerprobe.sources.trace.placing.marked_layers import place_by_marks
from ledgerprobe.sources.trace.placing.placement import StepLayout, place_by_name, place_in_order
from ledgerprobe.sources.trace.shards import Shards, find_shards
from ledgerprobe.sources.trace.step_costs import step_costs
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.trace import Activity, Assumptions, Batch, TracedStep


class PlacedRecording:
    def __init__(self, log: RankLog) -> None:
        """Raises ValueError for stored assumptions that cannot be used."""
        self.log = log
        self._dram = DramJoin(log.dram_samples)
        self._layouts: dict[object, StepLayout] = {}
        self._rules = KernelRules(log.assumptions.kernel_rules)
        self.plan = PlannedEngine(log.plan, log.assumptions, log.worker.rank) if log.plan else None
        self.model = self.plan.model if self.plan else None
        self._config_warnings: tuple[str, ...] = ()
        if not self.plan and (given := log.assumptions).config:
            self._read_config(given.config, given)

    def _read_config(self, config: dict[str, object], given: Assumptions) -> None:
        """A run still opens if it was stored with a config that is now refused."""
        try:
            self.model = read_architecture(config, given.tensor_parallel, given.weight_dtype, given.kv_dtype)
            shards = self._shards(bool(self.model.experts)) if given.tensor_parallel == 1 else Shards(1)
            if shards.ranks is None:
                raise ValueError("the layers are split among ranks, and the recording does not say how many; give --tp")
            if shards.ranks > 1:
                self.model = read_architecture(config, shards.ranks, given.weight_dtype, given.kv_dtype)
                taken = f"the model is taken as split among {shards.ranks} ranks, as {shards.evidence}"
                self._config_warnings = (f"{taken}; `import --tp` says otherwise",)
            self._config_warnings += self.model.warnings
        except ValueError as error:
            self.model, self._config_warnings = None, (f"the config was not used: {error}",)

    def _shards(self, has_experts: bool) -> Shards:
        whole = [step for step in self.log.traced_steps if step.form == "step" and not self._lost(step)]
        if not whole:
            return Shards(1)
        step = max(whole, key=lambda step: len(step.activities))
        return find_shards(self.activities(step), self.places(step), self.log.worker.world_size, has_experts)

    def entries(self, steps: Iterable[TracedStep]) -> list[Entry]:
        """Steps that launch alike at one size are worked out once."""
        alike: dict[object, list[TracedStep]] = defaultdict(list)
        for step in steps:
            alike[step.form, step.batch, step.activities, step.counts].append(step)
        examples = (group[0] for group in alike.values())
        short = {step.batch.phase for step in examples if any(call.is_replay for call in self._lost(step))}
        return [entry for group in alike.values() for entry in self._entries_of(group, group[0].batch.phase in short)]

    def warnings(self) -> Iterator[str]:
        yield from self.plan.warnings if self.plan else self._config_warnings
        if self.model and not self.model_fits:
            layers, found = len(self._stage), self.layers_found or "none"
            yield f"the config has {layers} layers and the steps have {found}, so it was not used"
        yield from describe_layouts(self.whole_layouts(self.log.traced_steps))

    def whole_layouts(self, steps: Iterable[TracedStep]) -> list[StepLayout]:
        """A step that lost kernels has a warning of its own."""
        return [self._layout(step) for step in steps if step.form == "step" and not self._lost(step)]

    def steps_in(self, phase: Phase) -> list[TracedStep]:
        return [step for step in self.log.traced_steps if step.batch.phase == phase]

    def missing_share(self, steps: Sequence[TracedStep]) -> float:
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
    def model_fits(self) -> bool:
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
            # A step that verifies drafts has several tokens of each request, and none sees those after it.
            each = batch.tokens and min(max(batch.tokens // batch.requests, 1), context)
            pairs = batch.tokens and each and batch.tokens * context - batch.requests * math.comb(each, 2)
            return batch._replace(context_tokens=context * batch.requests, context_pairs=pairs)
        return batch

    def _entries_of(self, steps: list[TracedStep], phase_lacks_replays: bool) -> Iterator[Entry]:
        example = steps[0]
        activities, layout = self.activities(example), self._layout(example)
        places = layout.places
        times = _summed(step.times_ns for step in steps)
        waits = _summed(_waits_of(step) for step in steps)
        measured_dram = _summed(step.dram_bytes or [None] * len(activities) for step in steps)
        model = self.model if example.form == "step" and self.model_fits else None
        batch = self.batch_of(example)
        planned = self.plan.launches_in(batch) if self.plan and model else []
        costs = step_costs(activities, layout, times, batch, model, self._stage, planned)
        positions = positions_in_layers(place.layer for place in places)
        details = StepDetails(activities, places, times)
        for index, (activity, (layer, terms)) in enumerate(zip(activities, places, strict=True)):
            count = len(steps) * (example.counts[index] if example.counts else 1)
            figures = costs[index].times(count)
            _add_counts(figures, activity, count, times[index], waits[index])
            if activity.lacks_kernels and example.form != "summary":
                figures.partial |= {"kernels", "device_ns"}
                if activity.is_replay:
                    figures.partial.add("graph_kernels")
                figures.partial |= figures.values.keys() & {"waiting_ns"}
            elif activity.in_graph and phase_lacks_replays:
                figures.partial |= figures.values.keys() - {"host_launches"}
            if self.log.worker.device == "cpu":
                figures.basis["kernels"] = "operators"
            if (dram := measured_dram[index]) is not None:
                figures.values["dram_bytes"], figures.basis["dram_bytes"] = dram, "measured"
            elif joined := self._dram.bytes_of(activity):
                figures.values["dram_bytes"], figures.basis["dram_bytes"] = joined[0] * count, joined[1]
            place = (example.batch.phase, segment_of(terms), layer, terms, activity.name, positions[index])
            yield Entry(*place, figures, partial(details.of, index) if len(steps) == 1 else None)


def _summed(columns: Iterable[Sequence[int | None]]) -> list[int | None]:
    return [None if None in values else sum(values) for values in zip(*columns, strict=True)]


def _waits_of(step: TracedStep) -> Sequence[int | None]:
    return step.waits_ns or [None if step.waits_ns is None else 0] * len(step.activities)


def _add_counts(figures: Figures, activity: Activity, count: int, time: int | None, wait: int | None) -> None:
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
    if wait is not None:
        figures.values["waiting_ns"] = wait
