"""Multiplies the programs that were observed by how often, and at what sizes, each path ran."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import NamedTuple

from ledgerprobe.ledger.cost import OperandCost
from ledgerprobe.ledger.entries import positions_in_layers
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures, summed
from ledgerprobe.ledger.model import ModelIndex
from ledgerprobe.sources.live.balance.steps import more_than_held
from ledgerprobe.sources.live.depth import Depth
from ledgerprobe.sources.live.details import RunDetails
from ledgerprobe.sources.live.device_counts import DeviceCounts
from ledgerprobe.sources.live.launch_counts import counts_of, launch_name
from ledgerprobe.sources.live.launch_figures import LaunchTraits, add_costs, counted
from ledgerprobe.sources.live.launch_times import PassTimes
from ledgerprobe.sources.live.pass_sizes import rows_of, sizes_of
from ledgerprobe.sources.live.placed_program import PlacedProgram
from ledgerprobe.sources.live.prediction import CostFit, samples_for, siblings_for
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.model import Model
from ledgerprobe.store.records.program import MODEL_PASSES, Observation, Segment, SegmentPath
from ledgerprobe.store.records.step import NO_WINDOW, Phase, Step
from ledgerprobe.store.records.timed_sums import TimedRuns, TimedTotals
from ledgerprobe.store.records.totals import Tally

_PLANS_KEPT = 4096
_SIZES_KEPT = 8
_Label = tuple[int | None, tuple[str, ...], str, int]  # layer, terms, name and position


class Alike(NamedTuple):
    """Launches of one program that cost the same, as those of identical layers do."""

    terms: tuple[str, ...]
    layers: tuple[int | None, ...]
    indices: tuple[int, ...]


class _Traits(NamedTuple):
    costs: tuple[OperandCost, ...]  # in each sample
    sibling_costs: tuple[OperandCost, ...]  # in each sibling, for a launch between graphs
    launch: LaunchTraits


class _Samples(NamedTuple):
    model: Model
    samples: list[Observation]
    siblings: Sequence[Observation]
    labels: tuple[_Label, ...]
    launches: tuple[int, ...]  # for each label, the index of its launch in the samples
    groups: list[tuple[_Traits, Alike]]
    observed: dict[Hashable, list[tuple[Figures, Alike]]]  # the figures of runs that were observed, by their sizes


class _Programs:
    """What is worked out from a model's programs. Ranks and restarts that ran the same ones share it.

    The reader gives equal records as one object, so they are told apart by `id`. What is kept here holds them alive.
    """

    def __init__(self, model: Model, stand_ins: tuple[int, ...]) -> None:
        self.model = ModelIndex(model)
        self.depth = Depth(stand_ins, self.model)
        self.placed: dict[tuple[int, Segment], PlacedProgram] = {}
        self.plans: dict[Hashable, _Samples] = {}
        self.sequences: dict[Hashable, int] = {}
        self.sequence_by_program: dict[tuple[PlacedProgram, bool], int] = {}


@lru_cache(maxsize=16)
def programs_of_model(model: Model, stand_ins: tuple[int, ...], device: str) -> _Programs:
    """The device is in the key since it decides what an operator launches."""
    return _Programs(model, stand_ins)


class LaunchCounter:
    def __init__(self, log: RankLog) -> None:
        self.log = log
        self._programs = programs_of_model(log.model, log.worker.stand_ins, log.worker.device)
        self._model = log.model
        self.device_counts = DeviceCounts(log)
        self._seen_plans: tuple[int, dict[Hashable, _Samples]] = (0, {})  # They hold this rank's own counts.
        self._times: tuple[object, PassTimes | None] = (None, None)
        self._timed_figures: dict[Hashable, tuple[TimedRuns, list[Figures]]] = {}

    @property
    def model(self) -> ModelIndex:
        return self._shared.model

    @property
    def depth(self) -> Depth:
        return self._shared.depth

    @property
    def _shared(self) -> _Programs:
        log = self.log
        if self._model is not log.model:  # Its weights have moved.
            self._model = log.model
            self._programs = programs_of_model(log.model, log.worker.stand_ins, log.worker.device)
        return self._programs

    def programs_of(self, segment: Segment | None = None, at_startup: bool = False) -> tuple[PlacedProgram, ...]:
        """Those of the model's passes, or of one segment's."""
        examples = {}
        for observation in self.log.fitted_observations:
            is_wanted = segment in (None, self.log.paths[observation.key].segment)
            if is_wanted and (observation.during_startup or not at_startup):
                examples[observation.program] = observation
        return tuple(map(self.placed, examples.values()))

    def entries(self) -> list[Entry]:
        """Segment runs of one phase that ran the same program share their entries."""
        merged: dict[tuple[Phase, Segment, tuple[_Label, ...]], list[list[Figures]]] = defaultdict(list)
        for (phase, path_id, observation), tally in self.log.runs.items():
            path = self.log.paths[path_id]
            plan, groups = self._work_out(phase, path, tally, observation)
            merged[phase, path.segment, plan.labels].append(_for_each_launch(groups))
        entries = []
        for (phase, segment, labels), runs in merged.items():
            sums: dict[tuple[int, ...], Figures] = {}
            for label, parts in zip(labels, zip(*runs, strict=True), strict=True):
                if (identity := tuple(map(id, parts))) not in sums:
                    sums[identity] = summed(parts)
                entries.append(Entry(phase, segment, *label, sums[identity]))
        return entries

    def step_entries(self, step: Step) -> list[Entry]:
        own, entries = self.log.timed.single_steps().get(step.start_ns), list[Entry]()
        times = self._pass_times(TimedTotals([own])) if own else None
        for path, size, observation in self.log.runs_of(step):
            entries += self.entries_of(step.phase, self.log.paths[path], Tally.of([step], [size]), observation, times)
        if not own:  # A step that shares its observation with a timed one is given that one's times.
            for entry in entries:
                if "device_ns" in entry.figures.basis:
                    entry.figures.basis["device_ns"] = "estimated"
        return entries

    def entries_of(
        self,
        phase: Phase,
        path: SegmentPath,
        tally: Tally,
        observation: int | None = None,
        times: PassTimes | None = None,
    ) -> Iterator[Entry]:
        """What the runs in `tally` launched: as observed, or else as the path's observations predict."""
        plan, groups = self._work_out(phase, path, tally, observation, times)
        details = self.details_of(plan.samples, path, tally, is_observed=observation is not None)
        can_describe = tally.count == 1 and bool(plan.samples)
        for label, index, figures in zip(plan.labels, plan.launches, _for_each_launch(groups), strict=True):
            describe = partial(details.of, index) if can_describe else None
            yield Entry(phase, path.segment, *label, figures.times(1), describe)

    def details_of(self, samples: list[Observation], path: SegmentPath, tally: Tally, is_observed: bool) -> RunDetails:
        return RunDetails(self.log, self.device_counts, self.placed, samples, (path, tally), is_observed)

    def alike_of(
        self, phase: Phase, path: SegmentPath, tally: Tally, observation: int | None = None
    ) -> list[tuple[Figures, Alike]]:
        """The same, in time that does not grow with the layers: the figures of one launch of each set."""
        return self._work_out(phase, path, tally, observation)[1]

    def fit_covers(self, path: SegmentPath, tally: Tally) -> bool:
        """Whether the path's own observations fix the size of every operand of these runs."""
        samples, sure_of_program = samples_for(self.log, path, tally, self._sequence_of)
        if not (samples and sure_of_program):
            return False
        plan = self._plan(samples, self._siblings_of(path, tally, samples))
        return all(exact[1] for _, exact in _fitted_costs(plan, path, tally, True))

    def observation_at(self, path: SegmentPath, tally: Tally) -> int | None:
        """One of a run of just this size, which is exact where sizes follow no line, as padded experts' do."""
        same = (o for o in self.log.fitted_observations if (o.key, o.size) == (path.id, tally.size))
        return next((o.id for o in same if not o.during_startup), None)

    def placed(self, observation: Observation) -> PlacedProgram:
        program, segment = self.log.programs[observation.program], self.log.paths[observation.key].segment
        placed = self._shared.placed
        if (id(program), segment) not in placed:
            placed[id(program), segment] = PlacedProgram(program, segment, observation, self.model)
        return placed[id(program), segment]

    def _siblings_of(self, path: SegmentPath, tally: Tally, samples: list[Observation]) -> list[Observation]:
        return siblings_for(self.log, path, tally, samples, lambda each: self._sequence_of(each, with_graphs=False))

    def _sequence_of(self, observation: Observation, with_graphs: bool = True) -> int:
        """Equal for programs that launch the same, though their operands differ, as attention's do when it splits."""
        program, shared = self.placed(observation), self._shared
        if (program, with_graphs) not in shared.sequence_by_program:
            sequence = tuple(
                (launch.name, counts, frozenset(o.tensor for o in launch.operands if o.tensor))
                for launch, counts in zip(program.launches, counts_of(observation, self.log, None), strict=True)
                if with_graphs or not counts.in_graph
            )
            number = shared.sequences.setdefault(sequence, len(shared.sequences))
            shared.sequence_by_program[program, with_graphs] = number
        return shared.sequence_by_program[program, with_graphs]

    def _work_out(
        self, phase: Phase, path: SegmentPath, tally: Tally, observation: int | None, times: PassTimes | None = None
    ) -> tuple[_Samples, list[tuple[Figures, Alike]]]:
        if observation is None:
            samples, sure_of_program = samples_for(self.log, path, tally, self._sequence_of)
        else:
            samples, sure_of_program = [self.log.observations[observation]], True
        if not samples:
            unknown = Figures(partial={"kernels", "host_launches", *BYTE_COLUMNS, "flops"})
            label = (None, ("other",), f"unobserved {path.segment}", 0)
            return _Samples(self.log.model, [], [], (label,), (0,), [], {}), [(unknown, Alike(label[1], (None,), (0,)))]
        may_borrow = observation is None and sure_of_program
        plan = self._plan(samples, self._siblings_of(path, tally, samples) if may_borrow else [])
        if observation is None:
            groups = _predict(plan, sure_of_program, path, tally, is_observed=False)
        else:
            groups = _as_observed(plan, path, tally)
        times = times or self._all_times()
        if not times.has(phase, path.segment):
            return plan, groups
        timed = times.added_to(_for_each_launch(groups), (phase, path.id, observation), tally, self.placed(samples[0]))
        labelled = enumerate(zip(plan.labels, timed, strict=True))
        return plan, [(figures, Alike(label[1], (label[0],), (index,))) for index, (label, figures) in labelled]

    def _plan(self, samples: list[Observation], siblings: Sequence[Observation] = ()) -> _Samples:
        plans = self._shared.plans
        if version := self.device_counts.version:
            if self._seen_plans[0] != version:
                self._seen_plans = (version, {})
            plans = self._seen_plans[1]
        identity = (len(samples), *((id(each), self.placed(each)) for each in (*samples, *siblings)))
        if identity not in plans:
            if len(plans) >= _PLANS_KEPT:
                plans.clear()
            plans[identity] = _Samples(self.log.model, samples, siblings, *self._group_alike(samples, siblings), {})
        return plans[identity]

    def _group_alike(
        self, samples: list[Observation], siblings: Sequence[Observation]
    ) -> tuple[tuple[_Label, ...], tuple[int, ...], list[tuple[_Traits, Alike]]]:
        first, program = samples[0], self.placed(samples[0])
        counts = counts_of(first, self.log, self.device_counts)
        names, alike, members = [], [], dict[_Traits, list[int]]()
        between_graphs = zip(*map(self._costs_between_graphs, siblings), strict=True)
        for index, costs in enumerate(zip(*(self.placed(o).costs(o) for o in samples), strict=True)):
            launch = program.launches[index]
            names.append(launch_name(launch, first.nodes_of(index), counts[index].timed_kernels))
            of_siblings = next(between_graphs, ()) if launch.graph is None else ()
            traits = _Traits(costs, of_siblings, LaunchTraits.of(program, index, counts[index]))
            alike.append(members.setdefault(traits, []))

        labels: list[_Label] = []
        whole = self.depth.spread([place.layer for place in program.places])
        for (index, layer), position in zip(whole, positions_in_layers(layer for _, layer in whole), strict=True):
            alike[index].append(len(labels))
            labels.append((layer, program.places[index].terms, names[index], position))
        groups = [
            (traits, Alike(traits.launch.terms, tuple(labels[index][0] for index in indices), tuple(indices)))
            for traits, indices in members.items()
        ]
        return tuple(labels), tuple(index for index, _ in whole), groups

    def _costs_between_graphs(self, observation: Observation) -> list[OperandCost]:
        program = self.placed(observation)
        costs = zip(program.launches, program.costs(observation), strict=True)
        return [cost for launch, cost in costs if launch.graph is None]

    def _all_times(self) -> PassTimes:
        timed, (state, times) = self.log.timed, self._times
        if times is None or state != (id(timed), timed.version):
            self._times = ((id(timed), timed.version), times := self._pass_times(timed.totals))
        return times

    def _pass_times(self, timed: TimedTotals) -> PassTimes:
        return PassTimes(self.log, timed, self.placed, self._figures_of)

    def _figures_of(self, runs: TimedRuns) -> list[Figures]:
        """Those of each launch, summed over the timed runs."""
        known = self._timed_figures.get(runs.identity)
        if known is None or known[0] is not runs:
            like, tally = self.log.observations[runs.observation], runs.tally.tally()
            path, samples = self.log.paths[like.key], [like]
            if runs.tally.observation is None:
                fitted, _ = samples_for(self.log, path, tally, self._sequence_of)
                samples = fitted if fitted and self._sequence_of(fitted[0]) == self._sequence_of(like) else samples
            figures = _for_each_launch(_predict(self._plan(samples), True, path, tally, is_observed=True))
            known = self._timed_figures[runs.identity] = (runs, figures)
        return known[1]


def _for_each_launch(groups: Sequence[tuple[Figures, Alike]]) -> list[Figures]:
    by_index = {index: figures for figures, alike in groups for index in alike.indices}
    return [by_index[index] for index in range(len(by_index))]


def _fitted_costs(
    plan: _Samples, path: SegmentPath, tally: Tally, graphs_fix_sizes: bool
) -> Iterator[tuple[OperandCost, list[bool]]]:
    """For each group, its summed cost and which byte columns are exact. Siblings are used only if they make all so."""
    fit = CostFit(plan.samples, tally)
    padded_tokens = (path.padded_tokens or 0) * tally.count
    wider = plan.siblings and CostFit(plan.siblings, replace(tally, size=(*tally.size, padded_tokens)))
    for traits, _ in plan.groups:
        own = fit.predict(traits.costs, traits.launch.counts.in_graph and graphs_fix_sizes)
        borrowed = wider.predict(traits.sibling_costs, False) if wider and traits.sibling_costs else own
        yield borrowed if all(borrowed[1]) else own


def _as_observed(plan: _Samples, path: SegmentPath, tally: Tally) -> list[tuple[Figures, Alike]]:
    identity = (path, tally.sizes())
    if identity not in plan.observed:
        if len(plan.observed) >= _SIZES_KEPT:
            plan.observed.clear()
        plan.observed[identity] = _predict(plan, True, path, tally, is_observed=True)
    return plan.observed[identity]


def _predict(
    plan: _Samples, sure_of_program: bool, path: SegmentPath, tally: Tally, is_observed: bool
) -> list[tuple[Figures, Alike]]:
    # Seen at one token count alone, a pass is best taken to grow in proportion.
    sizes, seen_tokens = sizes_of(path, tally), {rows_of(sample, path.segment) for sample in plan.samples}
    growth = Fraction(sizes.padded_tokens, tally.count * max(*seen_tokens, 1))
    grows = path.segment in MODEL_PASSES and len(seen_tokens) == 1 and growth != 1
    groups = []
    for (traits, alike), (cost, exact) in zip(plan.groups, _fitted_costs(plan, path, tally, not grows), strict=True):
        if grows:
            flops = cost.flops and round(cost.flops * growth)
            cost = cost._replace(activation_bytes=round(cost.activation_bytes * growth), flops=flops)
            if "embedding" in traits.launch.terms:  # it reads a row for each token
                cost = cost._replace(weight_bytes=round(cost.weight_bytes * growth))
        counts = traits.launch.counts
        figures = counted(counts, sure_of_program and (is_observed or not counts.follows_size), tally)
        add_costs(figures, cost, [is_exact and sure_of_program for is_exact in exact], traits.launch, sizes)
        held = (tally.context_tokens[NO_WINDOW], tally.requests, tally.tokens)
        if cost.kv_bytes and figures.get("kv_bytes") and (doubt := more_than_held(cost.kv_bytes, plan.model, *held)):
            figures.doubt(doubt)
        groups.append((figures, alike))
    return groups
