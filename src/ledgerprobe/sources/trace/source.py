"""The ledger of steps that a profiler recorded on a device."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from ledgerprobe.hardware.gpus import impossible_bandwidths, peak_bytes_per_second
from ledgerprobe.ledger.checks import Check, checks_of, too_fast, with_doubt
from ledgerprobe.ledger.entries import segment_of
from ledgerprobe.ledger.figures import Entry, total
from ledgerprobe.ledger.ledger import KernelUse, Ledger, Memory, RankFacts, Summary
from ledgerprobe.ledger.steps import NEGLIGIBLE_LOSS, HeldStep, PhaseDetails, PhaseSums
from ledgerprobe.sources.config.reference_ledger import memory_of
from ledgerprobe.sources.source import Source, configured_traits, facts_of, imported_ranks, log_warnings
from ledgerprobe.sources.trace.layout_notes import check_layers
from ledgerprobe.sources.trace.recording import PlacedRecording
from ledgerprobe.sources.trace.steps_by_size import RecordedSteps, resized_step
from ledgerprobe.sources.trace.steps_in_time import RecordedTimeline, phase_sums
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import Phase

_STEPS_IN_FLIGHT = 2  # When a recording ends, the host may have launched so many that the device has not run.


class TraceSource(Source):
    def __init__(self, log: RankLog) -> None:
        self._log = log
        self._recording = PlacedRecording(log)
        self._timeline = RecordedTimeline(self._recording)

    def facts(self) -> RankFacts:
        facts = replace(facts_of(self._log, self._kernels()), timeline=self._timeline)
        plan = self._recording.plan
        return replace(facts, settings=plan.settings) if plan else facts

    def phases(self) -> dict[Phase, PhaseSums]:
        return phase_sums(self._recording, self._log.traced_steps)

    def ledger(self, shared: dict[Hashable, Any]) -> Ledger:
        log, recording, phases = self._log, self._recording, self.phases()
        entries, held = recording.entries(log.traced_steps), self._timeline.held_steps()
        summary = self._summary(entries)
        balanced, checks = self._balanced(entries, phases)
        return Ledger(
            **vars(self.facts()),
            entries=balanced,
            checks=checks,
            launch_unit="device kernels",
            phases=phases,
            details={phase: self._details(phase, held) for phase in phases},
            warnings=[
                *log_warnings(log, bool(phases)),
                *recording.warnings(),
                *impossible_bandwidths(entries, log.worker.device),
            ],
            traits=configured_traits(log, recording.model),
            at=partial(resized_step, recording),
            memory=self._memory,
            steps_by_size={phase: RecordedSteps(recording, phase) for phase in phases},
            model=recording.model,
            ranks=imported_ranks(log, recording.model),
            layers_found=recording.layers_found,
            kernel_rules=log.assumptions.kernel_rules,
            summary=summary,
            unplaced=self._unplaced_in_summary() if summary else self._unplaced(),
        )

    def _balanced(self, entries: list[Entry], phases: dict[Phase, PhaseSums]) -> tuple[list[Entry], list[Check]]:
        """A recording shows no addresses, so its weights and caches are the config's, and cannot be held against it."""
        checks, peak = [], peak_bytes_per_second(self._log.worker.device)
        for phase, sums in phases.items():
            steps = self._recording.steps_in(phase)
            layouts = self._recording.whole_layouts(steps)
            if any(place.layer is not None for layout in layouts[:1] for place in layout.places):
                checks.append(check_layers(layouts, phase))
            whole = total(entry for entry in entries if entry.phase == phase)
            is_timed = sums.steps and sums.busy_ns and not self._recording.missing_share(steps)
            if peak and is_timed and whole.get("weight_bytes"):
                if doubt := too_fast(whole, sums, sums.busy_ns or 0, peak, shares_prefixes=True):
                    entries = with_doubt(entries, phase, doubt)
                checks += checks_of(entries if doubt else (), [phase], ["speed"])
        return entries, checks

    def _kernels(self) -> Counter[KernelUse]:
        """They come from its decode steps if it has any. A block's size stands for the code."""
        recording, kernels = self._recording, Counter[KernelUse]()
        steps = recording.steps_in("decode") or self._log.traced_steps
        for step in {step.activities: step for step in steps}.values():
            kernels |= Counter(
                KernelUse(activity.name, str(activity.block) if activity.block else None, (), place.terms)
                for activity, place in zip(recording.activities(step), recording.places(step), strict=True)
                if activity.kind == "kernel" and segment_of(place.terms) == "forward"
            )
        return kernels

    def _details(self, phase: Phase, held: list[HeldStep]) -> PhaseDetails:
        recording = self._recording
        steps = recording.steps_in(phase)
        times = Counter(step.wall_ns for step in held if step.batch.phase == phase and step.wall_ns)
        eager = [step for step in steps if not any(each.is_replay for each in recording.activities(step))]
        return PhaseDetails(
            step_times=times,
            slowest_ns=max(times, default=None),
            eager_steps=Counter({"a recording does not say why": len(eager)}),
            missing_share=recording.missing_share(steps),
            queued_idle_ns=sum(step.queued_ns or 0 for step in steps),
        )

    def _memory(self, context: int) -> Memory | None:
        recording = self._recording
        if recording.plan:
            return recording.plan.memory(context)
        return memory_of(recording.model, context) if recording.model and recording.model_fits else None

    def _summary(self, entries: Sequence[Entry]) -> Summary | None:
        steps = self._log.traced_steps
        if not steps or any(step.form != "summary" for step in steps):
            return None
        return Summary([entry for entry in entries if entry.figures.get("kernels")], steps[0].marked_steps)

    def _unplaced_in_summary(self) -> str | None:
        is_short = any(self._recording.missing_share([step]) for step in self._log.traced_steps)
        return "the summary lacks the kernels of its graphs" if is_short else None

    def _unplaced(self) -> str | None:
        steps = [step for step in self._log.traced_steps if step.form == "step"] or self._log.traced_steps
        lacking = [self._recording.missing_share([step]) > NEGLIGIBLE_LOSS for step in steps]
        cut_off = len(list(takewhile(bool, reversed(lacking))))
        if sum(lacking) == cut_off <= min(_STEPS_IN_FLIGHT, len(steps) - 1) or not any(lacking):
            return None
        return f"{sum(lacking)} of {len(steps)} steps lack kernels that they launched"
