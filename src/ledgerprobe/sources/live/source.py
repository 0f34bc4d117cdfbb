"""The ledger of a rank that ran under the probe."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from ledgerprobe.ledger.checks import Check, checks_of, with_doubt
from ledgerprobe.ledger.figures import Doubt, Entry, Figures, group
from ledgerprobe.ledger.ledger import Ledger, Memory, RankFacts
from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.ledger.steps import PhaseDetails, PhaseSums, Shape
from ledgerprobe.sources.live.balance.steps import checked_in, faster_than_the_gpu, missing_work
from ledgerprobe.sources.live.counting import LaunchCounter
from ledgerprobe.sources.live.eager_steps import eager_steps
from ledgerprobe.sources.live.kernels import kernel_set, symbols_of_launches
from ledgerprobe.sources.live.model_traits import model_traits
from ledgerprobe.sources.live.requests import requests_of
from ledgerprobe.sources.live.sampled.work import SampledWork
from ledgerprobe.sources.live.step_times import spread_of, unobserved_times
from ledgerprobe.sources.live.steps_by_size import LiveSteps
from ledgerprobe.sources.live.steps_in_time import LiveTimeline, in_order_of_a_step, phase_sums
from ledgerprobe.sources.live.warnings import (
    probe_warnings,
    size_warnings,
    term_warnings,
    timing_warnings,
    weight_warnings,
)
from ledgerprobe.sources.live.weights_seen import weights_seen
from ledgerprobe.sources.source import RepeatedLaunch, Source, facts_of, log_warnings
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import Phase


class _Work(NamedTuple):
    entries: list[Entry]
    warnings: list[str]
    by_phase: dict[Phase, Figures]


class LiveSource(Source):
    """Follows its log, so it can be kept while a run grows."""

    def __init__(self, log: RankLog) -> None:
        self._log = log
        self._counter = LaunchCounter(log)
        self._sampled = SampledWork(self._counter)

    def facts(self) -> RankFacts:
        log, counter = self._log, self._counter
        forwards = counter.programs_of("forward", at_startup=True) or counter.programs_of("forward")
        name, stand_ins = log.worker.model, log.worker.stand_ins
        if stand_ins and not counter.depth.started:  # A few layers that could not be scaled are not the model.
            name = f"{name} (only {len(set(stand_ins))} of its {len(stand_ins)} layers)"
        return replace(
            facts_of(log, kernel_set(forwards, counter.depth)),
            model_name=name,
            timeline=LiveTimeline(counter, self._sampled),
            layers_started=counter.depth.started or None,
            late_compiles=log.late_compiles,
        )

    def phases(self) -> dict[Phase, PhaseSums]:
        return phase_sums(self._log)

    def ledger(self, shared: dict[Hashable, Any]) -> Ledger:
        log, counter, facts, phases = self._log, self._counter, self.facts(), self.phases()
        observed = _identity_of_observations(log)
        if observed not in shared:
            shared[observed] = symbols_of_launches(log)
        ran = (observed, _identity_of_steps(log))
        if ran not in shared:
            shared[ran] = self._work()
        work, weights = shared[ran], weights_seen(counter.programs_of(), counter.model, counter.depth)
        entries, checks = self._balanced(work, phases)
        return Ledger(
            **vars(facts),
            entries=entries,
            checks=checks,
            launch_unit="operators",
            phases=phases,
            details={phase: self._details(phase) for phase in phases},
            warnings=[
                *log_warnings(log, bool(phases)),
                *probe_warnings(log),
                *timing_warnings(log),
                *weight_warnings(weights),
                *counter.depth.warnings(),
                *size_warnings(log.worker.device, self._memory(1) if facts.layers_started else None),
                *work.warnings,
            ],
            traits=model_traits(counter.programs_of("forward"), counter.model),
            at=self._at,
            memory=self._memory,
            steps_by_size={phase: LiveSteps(counter, self._sampled, phase) for phase in phases},
            ranks=log.worker.world_size,
            weights_seen=weights,
            symbols=shared[observed],
            requests_admitted=_requests_admitted(log),
            requests=requests_of(log),
            graphs=log.graphs,
            timed_steps=log.timed.totals.steps.step_count,
            timed_starts=log.timed.single_steps().keys(),
            overhead=log.overhead,
        )

    def parts(self) -> dict[Hashable, tuple[int, object]]:
        """A later observation can revise the segment runs that were not observed themselves."""
        timed = self._log.timed.version
        parts: dict[Hashable, tuple[int, object]] = {
            part: (tally.count, (timed, part[2] is None and len(self._log.fitted_observations)))
            for part, tally in self._log.runs.items()
        }
        evidence = (timed, len(self._log.samples), self._log.refused)  # A phase's work outside passes is one part.
        return parts | {phase: (tally.count, evidence) for phase, tally in self._log.phases.items()}

    def checked_in(self, sums: PhaseSums) -> list[str]:
        return checked_in(self._log, sums)

    def doubt_of(self, sums: PhaseSums, whole: Figures) -> Doubt | None:
        return faster_than_the_gpu(self._log, sums, whole)

    def launches_in(self, part: Phase | tuple[Phase, int, int | None]) -> Iterable[RepeatedLaunch]:
        if isinstance(part, str):
            return (RepeatedLaunch(part, entry.terms, (None,), entry.figures) for entry in self._outside_passes(part))
        phase, path, observation = part
        groups = self._counter.alike_of(phase, self._log.paths[path], self._log.runs[part], observation)
        return (RepeatedLaunch(phase, alike.terms, alike.layers, each) for each, alike in groups)

    def _work(self) -> _Work:
        sampled = [entry for phase in self._log.phases for entry in self._outside_passes(phase)]
        entries = in_order_of_a_step(self._counter.entries(), sampled)
        return _Work(entries, list(term_warnings(entries)), group(entries, lambda entry: entry.phase))

    def _outside_passes(self, phase: Phase) -> list[Entry]:
        return [*self._sampled.entries(phase), *missing_work(self._log, phase)]

    def _balanced(self, work: _Work, phases: dict[Phase, PhaseSums]) -> tuple[list[Entry], list[Check]]:
        """Ranks that did the same work may have taken different times for it."""
        entries, checks = work.entries, list[Check]()
        for phase, sums in phases.items():
            whole = work.by_phase.get(phase, Figures())
            if doubt := self.doubt_of(sums, whole):
                entries = with_doubt(entries, phase, doubt)
            checks += checks_of(entries if doubt or whole.doubts else (), [phase], self.checked_in(sums))
        return entries, checks

    def _details(self, phase: Phase) -> PhaseDetails:
        log = self._log
        times, slowest_ns = spread_of(log, phase)
        return PhaseDetails(
            step_times=times,
            slowest_ns=slowest_ns,
            device_times=unobserved_times(log, phase),
            eager_steps=eager_steps(log, phase),
        )

    def _at(self, shape: Shape) -> list[Entry]:
        return LiveSteps(self._counter, self._sampled, shape.phase).whole_step(shape)

    def _memory(self, context: int) -> Memory | None:
        model, repeats, index = self._log.model, self._counter.depth.repeats, self._counter.model
        weights = sum(
            tensor.bytes * repeats(index.only_layer_of(tensor))
            for tensor in model.tensors
            if tensor.kind == "parameter" or (tensor.kind == "buffer" and rules.tensor_terms(tensor) - {"rope"})
        )
        caches = (
            (cache.bytes_per_request + cache.bytes_per_token * min(context, cache.window or context))
            * repeats(index.layer_of_cache(cache))
            for cache in model.caches
            if not cache.is_borrowed
        )
        return Memory(weights, sum(caches) if model.caches else None) if weights else None


def _identity_of_observations(log: RankLog) -> Hashable:
    """The reader gives equal records of a run as one object."""
    records = (log.model, *log.paths.values(), *log.programs.values(), *log.observations.values())
    return log.worker.device, log.worker.stand_ins, log.refused, log.timed.version and id(log), *map(id, records)


def _identity_of_steps(log: RankLog) -> Hashable:
    """It is equal for ranks that ran the same steps, whenever they did so."""
    if log.timed.version:
        return id(log)
    runs = [(part, tally.sizes()) for part, tally in log.runs.items()]
    phases = [(phase, tally.count) for phase, tally in log.phases.items()]
    samples = [(each[1:], (log.first_ns or 0) <= each.start_ns, each.start_ns < log.latest_ns) for each in log.samples]
    continued = [one.start_ns == other.start_ns for one, other in pairwise(log.samples)]
    return *runs, *phases, *samples, *continued


def _requests_admitted(log: RankLog) -> int:
    """In run format 1 each admission is a segment run. Without either count, each piece of a prompt is taken as one."""
    runs = [tally.count for (_, path, _), tally in log.runs.items() if log.paths[path].variant.split(" ")[0] == "admit"]
    prefills, mixed = log.phases.get("prefill"), log.phases.get("mixed")
    pieces = (prefills.requests if prefills else 0) + (mixed.count if mixed else 0)
    return log.admitted or sum(runs) or pieces
