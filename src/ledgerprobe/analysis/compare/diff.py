"""What differs between two runs, rank by rank."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.analysis.compare.against_plan import (
    gaps_beside_a_plan,
    is_predicted,
    recording_beside_a_plan,
    without_split_sums,
)
from ledgerprobe.analysis.compare.by_term import TermTable, table_of_step, table_of_summaries
from ledgerprobe.analysis.compare.coverage import comparable_flops, figures_differ, terms_without_bytes
from ledgerprobe.analysis.compare.kernels import KernelComparison, KernelEvidence
from ledgerprobe.analysis.compare.like_for_like import SameStep, same_step
from ledgerprobe.analysis.compare.set_up import set_up_changes
from ledgerprobe.analysis.compare.step_time import FEWEST_STEPS, TimeChange, compare_step_time
from ledgerprobe.analysis.compare.unnamed import why_none_is_named
from ledgerprobe.analysis.report.cache_state import explain_miss, name_causes
from ledgerprobe.analysis.report.layout import run_warnings
from ledgerprobe.analysis.report.rows import model_order
from ledgerprobe.ledger.figures import (
    BYTE_COLUMNS,
    TERMS,
    Figures,
    group,
    in_term_order,
    total,
)
from ledgerprobe.ledger.ledger import KernelUse, Ledger, RunLedgers, Summary
from ledgerprobe.store.records.model import NOT_EMULATED
from ledgerprobe.store.records.program import COMBO, MODEL_PASSES
from ledgerprobe.store.records.startup import FactorChange, changed_factors, is_another_model
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.windows import TimeAxis

_COMPARED_PHASES: tuple[Phase, ...] = ("decode", "prefill")
_FLOPS_TOLERANCE = 0.01
_SIZES = ("operands", "grid", "bytes")


class Fusion(NamedTuple):
    launches: int
    fused_with: tuple[str, ...]


class FusionChange(NamedTuple):
    term: str
    before: Fusion
    after: Fusion

    @property
    def verdict(self) -> str:
        more_launches = self.after.launches - self.before.launches
        more_partners = len(self.after.fused_with) - len(self.before.fused_with)
        if not (self.before.launches and self.after.launches):
            return "added" if self.after.launches else "removed"
        if more_launches >= 0 >= more_partners and more_launches != more_partners:
            return "unfused"
        return "fused" if more_launches <= 0 <= more_partners and more_launches != more_partners else "regrouped"


class RowChange(NamedTuple):
    phase: Phase
    layer: int | None
    terms: tuple[str, ...]
    before: Figures
    after: Figures


class _ComparedSteps(NamedTuple):
    steps: list[SameStep]
    rows: list[RowChange]
    kernels: dict[Hashable, list[KernelComparison]]  # by the two fingerprints


@dataclass(frozen=True)
class RankDiff:
    before: Ledger
    after: Ledger
    every_kernel: list[KernelComparison]  # Empty if their names cannot be matched.
    fusions: list[FusionChange]
    steps: list[SameStep]
    rows: list[RowChange]
    time: TimeChange | None
    settings: list[FactorChange]
    key_changes: list[FactorChange]
    why_cold: str | None
    set_up: list[FactorChange]
    summaries: tuple[Summary | None, Summary | None]
    launches: tuple[Counter[KernelUse], Counter[KernelUse]]

    @cached_property
    def kernels(self) -> list[KernelComparison]:
        """Those that differ. The same kernel on larger operands is left to the rows."""
        changed = []
        for kernel in self.every_kernel:
            only_in_size = kernel.status == "changed" and all(each.aspect in _SIZES for each in kernel.differences)
            if kernel.status != "same" and not (only_in_size and self.same_fingerprint):
                changed.append(kernel)
        return changed

    @property
    def why_unnamed(self) -> str | None:
        """Where the fingerprints differ, if none of the kernels that they cover was seen to."""
        if self.same_fingerprint or any(kernel.segment in (*MODEL_PASSES, None) for kernel in self.kernels):
            return None
        return why_none_is_named(self.before, self.after)

    @cached_property
    def term_tables(self) -> list[TermTable]:
        old, new = self.summaries
        return [table_of_summaries(old, new)] if old and new else list(map(table_of_step, self.steps))

    @property
    def rank(self) -> int:
        return self.before.rank

    @property
    def same_kernels(self) -> bool:
        return self.same_fingerprint and not self.unplaced

    @property
    def same_fingerprint(self) -> bool:
        return self.before.fingerprint is not None and self.before.fingerprint == self.after.fingerprint

    @cached_property
    def unplaced(self) -> list[str]:
        causes = {"A": self.before.unplaced, "B": self.after.unplaced}
        return [f"in {side}, {cause}" for side, cause in causes.items() if cause]

    @property
    def launch_units(self) -> tuple[str, str]:
        return self.before.launch_unit, self.after.launch_unit

    def gaps_in_steps(self) -> Iterator[str]:
        if any(self.summaries):
            yield "bytes, layers, phases and fusions: a summary keeps only each kernel's launches and time"
            return
        for phase in _COMPARED_PHASES:
            if not any(step.shape.phase == phase for step in self.steps):
                in_both = all(phase in side.phases or not side.timeline for side in (self.before, self.after))
                yield f"{phase}: {'the runs share no step of a known size' if in_both else 'one run has no such step'}"
        for step in self.steps:
            yield from step.caveats
            if terms := terms_without_bytes([*step.before, *step.after]):
                yield f"bytes in {step.shape.phase} that a run does not know, in launches of {terms}"


@dataclass(frozen=True)
class Diff:
    ranks: list[RankDiff]
    same_kernels: bool
    not_compared: list[str]
    warnings: list[str]
    lone_ranks: list[int]  # that only one run has
    damaged_files: list[Path]
    axes: tuple[TimeAxis | None, ...] = ()  # of both sides, if windows are compared

    @property
    def against_plan(self) -> bool:
        """An engine beside its own prediction, where kernels' names are bound to differ."""
        return any(
            is_predicted(rank.before) != is_predicted(rank.after)
            and rank.before.worker.engine == rank.after.worker.engine
            and rank.steps
            for rank in self.ranks
        )


def diff_runs(before: RunLedgers, after: RunLedgers, batch: int | None = None, context: int | None = None) -> Diff:
    is_windowed = any(run.axis and run.axis.is_narrowed for run in (before, after))
    axes = (before.axis, after.axis) if is_windowed else ()
    old, new = ({ledger.rank: ledger for ledger in run.ranks} for run in (before, after))
    ranks = []
    compared: dict[Hashable, _ComparedSteps] = {}
    for rank in sorted(old.keys() & new.keys()):
        sides = old[rank], new[rank]
        # Ranks that ran the same steps share their entries, and so compare alike.
        alike = tuple((id(side.entries), frozenset(side.settings.items())) for side in sides)
        if alike not in compared:
            compared[alike] = _compare_steps(sides, batch, context)
        ranks.append(_diff_rank(*sides, compared[alike], batch))
    lone_ranks = sorted(old.keys() ^ new.keys())
    not_compared = [f"rank {rank}: only one run has it" for rank in lone_ranks]
    not_compared += dict.fromkeys(gap for rank in ranks for gap in _gaps(rank))
    warnings = list(dict.fromkeys(warning for rank in ranks for warning in _warnings(rank)))
    warnings += dict.fromkeys(warning for rank in ranks for warning in _unused_sizes(rank, batch, context))
    warnings += (f"{side}: {warning}" for side, run in (("A", before), ("B", after)) for warning in run_warnings(run))
    warnings += (f"{side}: {note}" for side, axis in zip("AB", axes, strict=False) if axis for note in axis.warnings)
    # An empty file is a worker's that was killed before it recorded anything.
    damaged = [path for run in (before, after) for path in run.unreadable_files if path.stat().st_size]
    same_kernels = not lone_ranks and all(rank.same_kernels for rank in ranks)
    return Diff(ranks, same_kernels, not_compared, warnings, lone_ranks, damaged, axes)


def _compare_steps(sides: Sequence[Ledger], batch: int | None, context: int | None) -> _ComparedSteps:
    found = (same_step(sides, phase, batch, context) for phase in _COMPARED_PHASES)
    steps = [step for step in found if step]
    columns = ("kernels",) if recording_beside_a_plan(sides) else ("kernels", *BYTE_COLUMNS)
    return _ComparedSteps(steps, [row for step in steps for row in _row_changes(step, columns)], {})


def _diff_rank(before: Ledger, after: Ledger, compared: _ComparedSteps, batch: int | None) -> RankDiff:
    ledgers, summaries = (before, after), (before.summary, after.summary)
    kernels = _launches(before, summaries[0]), _launches(after, summaries[1])
    both_ran = all(ledger.timeline for ledger in ledgers)
    on_device = next((step.time for step in compared.steps if step.shape.phase != "prefill"), None)
    time = on_device or compare_step_time(before, after, batch)
    if _emulated_sides(before, after):
        time = None
    comparable = all(kernels) and before.launch_unit == after.launch_unit and all(summaries) == any(summaries)
    fingerprints = before.fingerprint, after.fingerprint
    if comparable and fingerprints not in compared.kernels:
        compared.kernels[fingerprints] = KernelEvidence(ledgers, kernels, compared.steps).comparisons()
    shows_fusion = not any(summaries) and (comparable or (all(kernels) and not both_ran))
    startups = [report.startup for report in (before, after)]
    settings = [ledger.settings for ledger in ledgers if ledger.settings]
    # Two backends name different things, and a file of arguments leaves out the defaults.
    if len(settings) == 2 and (
        settings[0].get("backend") != settings[1].get("backend") or (any(startups) and not both_ran)
    ):
        settings = [{name: side[name] for name in settings[0].keys() & settings[1].keys()} for side in settings]
    caches = [startup.cache for startup in startups if startup and startup.cache]
    key_changes = changed_factors(caches[0].factors, caches[1].factors) if len(caches) == 2 else []

    why_cold = None
    if len(caches) == 2 and after.cache.state in ("cold", "partial"):
        if caches[0].key == caches[1].key:
            why_cold = "its key is the other run's, so the entry was absent: another cache directory, or a failed save"
        else:
            why_cold = (
                name_causes(key_changes)
                if key_changes and not is_another_model(key_changes)
                else explain_miss(caches[1])
            )
    return RankDiff(
        before,
        after,
        every_kernel=compared.kernels.get(fingerprints, []),
        fusions=list(_fusion_changes(*map(without_split_sums, kernels))) if shows_fusion else [],
        steps=compared.steps,
        rows=compared.rows,
        time=time,
        settings=changed_factors(*settings) if len(settings) == 2 else [],
        key_changes=key_changes,
        why_cold=why_cold,
        set_up=set_up_changes(*ledgers),
        summaries=summaries,
        launches=kernels,
    )


def _launches(report: Ledger, summary: Summary | None) -> Counter[KernelUse]:
    if summary is None:
        return report.kernels
    by_kernel = group(summary.entries, lambda entry: KernelUse(entry.name, None, (), entry.terms))
    return Counter({kernel: figures.values["kernels"] for kernel, figures in by_kernel.items()})


def _unused_sizes(diff: RankDiff, batch: int | None, context: int | None) -> Iterator[str]:
    shapes = [step.shape for step in diff.steps]
    if batch and not any(shape.phase == "decode" and shape.batch == batch for shape in shapes):
        yield f"--batch {batch} was not used: the runs cannot both give a decode step of that size"
    if context and not shapes:
        yield f"--context {context} was not used: the runs share no step"
    for shape in shapes:
        if context and shape.context != context:
            yield f"--context {context} was not used in {shape.phase}: a recording or layer list has only its own"


def _sides_without_device_time(before: Ledger, after: Ledger) -> list[str]:
    decodes = {"A": before.phases.get("decode"), "B": after.phases.get("decode")}
    return [side for side, sums in decodes.items() if sums and sums.wall_ns and sums.device_time_ns is None]


def _emulated_sides(before: Ledger, after: Ledger) -> list[str]:
    return [side for side, report in (("A", before), ("B", after)) if report.worker.emulated]


def _fusion_changes(before: Counter[KernelUse], after: Counter[KernelUse]) -> Iterator[FusionChange]:
    def fusion(kernels: Counter[KernelUse], term: str) -> Fusion:
        own = [kernel for kernel in kernels if term in kernel.terms]
        partners = in_term_order(
            t for kernel in own if not kernel.name.endswith(COMBO) for t in kernel.terms if t != term
        )
        return Fusion(sum(kernels[kernel] for kernel in own), partners)

    for term in TERMS:
        # Some engines run the head in their forward pass, and others after it.
        if term != "lm_head" and (old := fusion(before, term)) != (new := fusion(after, term)):
            yield FusionChange(term, old, new)


def _row_changes(step: SameStep, compared: Sequence[str]) -> Iterator[RowChange]:
    before, after = (group(side, lambda entry: (entry.layer, entry.terms)) for side in (step.before, step.after))
    columns = [column for column in compared if total(step.before).get(column) is not None]
    nothing = Figures(dict.fromkeys((*columns, "flops"), 0))
    for layer, terms in sorted(before.keys() | after.keys(), key=lambda row: model_order(*row)):
        old, new = before.get((layer, terms), nothing), after.get((layer, terms), nothing)
        if any(figures_differ(old, new, column) for column in columns):
            yield RowChange(step.shape.phase, layer, terms, old, new)


def _gaps(diff: RankDiff) -> Iterator[str]:
    if None in (diff.before.fingerprint, diff.after.fingerprint):
        yield "kernels: one run never observed a forward pass"
    yield from (f"some kernels: {cause}" for cause in diff.unplaced)
    yield from diff.gaps_in_steps()
    yield from gaps_beside_a_plan((diff.before, diff.after))
    units, both_ran = diff.launch_units, diff.before.timeline and diff.after.timeline
    if units[0] != units[1] and not both_ran:
        yield f"kernel names: A counts {units[0]} and B {units[1]}"
    elif units[0] != units[1]:
        yield "kernels and launch counts: one run counts operators and the other device kernels"
    if all(diff.summaries) and not diff.term_tables[0].steps:
        yield "launches a step: give each summary's directory, with an nvtx_sum report that holds the step marks"
    elif any(diff.summaries) and not all(diff.summaries):
        yield "kernels and launch counts: only one run is a summary"
    if _emulated_sides(diff.before, diff.after):
        yield "time: an emulated GPU takes none"
        return
    if not both_ran:
        yield "step time: a plan has none"
    elif diff.time is None and (sides := _sides_without_device_time(diff.before, diff.after)):
        yield f"step time: the device's is unknown in {' and '.join(sides)}, and the host's says nothing of it"
    elif diff.time is None:
        yield f"step time: the runs share no batch size and context with {FEWEST_STEPS} unobserved decode steps each"
    if not any(step.times for step in diff.steps):
        yield "time by layer and term: it needs two GPU recordings of one step size"


def _warnings(diff: RankDiff) -> Iterator[str]:
    if sides := _emulated_sides(diff.before, diff.after):
        yield f"{' and '.join(sides)} ran on an emulated GPU, where these are not real: {NOT_EMULATED}"
    for step in diff.steps[:1]:
        old, new = comparable_flops(step)
        if old and new and abs(new / old - 1) > _FLOPS_TOLERANCE:
            yield f"FLOPs differ by {new / old - 1:+.1%} in the same step, so these are different models or shards"
    for side, report in (("A", diff.before), ("B", diff.after)):
        yield from (f"{side}, rank {diff.rank}: {message}" for message in report.warnings)
        if failed := report.failed_check():
            yield f"{side}, rank {diff.rank}: the ledger does not balance, as {failed.in_words}"
