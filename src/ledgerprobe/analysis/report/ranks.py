"""Gathers what `report` shows: the chosen entries of each rank, and what to beware of."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ledgerprobe.analysis.report.layout import run_warnings
from ledgerprobe.analysis.report.skew import Skew, find_skews
from ledgerprobe.analysis.results.gpu_use import GpuCounters
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.ledger import Ledger, RunLedgers
from ledgerprobe.ledger.steps import PhaseSums
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.windows import TimeAxis


@dataclass(frozen=True)
class Report:
    ranks: list[Ledger]
    phases: dict[tuple[int, Phase], PhaseSums]
    entries: dict[int, Sequence[Entry]]  # By rank. Ranks that did the same work have the same object.
    warnings: list[str]
    skews: list[Skew] = field(default_factory=list)
    axis: TimeAxis | None = None
    gpu_counters: GpuCounters = field(default_factory=GpuCounters)

    def phases_of(self, rank: Ledger) -> list[Phase]:
        return [phase for phase in rank.phases if (rank.rank, phase) in self.phases]


def build_report(
    run: RunLedgers, rank: int | None = None, phase: str | None = None, layer: int | None = None
) -> Report:
    """Filters that are None keep everything."""
    ranks = [ledger for ledger in run.ranks if rank in (None, ledger.rank)]
    warnings = [*run_warnings(run), *(run.axis.warnings if run.axis else ())]
    phases: dict[tuple[int, Phase], PhaseSums] = {}
    entries: dict[int, Sequence[Entry]] = {}
    chosen: dict[int, Sequence[Entry]] = {}
    for ledger in ranks:
        phases |= {(ledger.rank, name): sums for name, sums in ledger.phases.items() if phase in (None, name)}
        if id(ledger.entries) not in chosen:
            chosen[id(ledger.entries)] = _filtered(ledger.entries, phase, layer)
        entries[ledger.rank] = chosen[id(ledger.entries)]
        warnings += [f"rank {ledger.rank}: {message}" for message in ledger.warnings]
    filters = (("rank", rank, bool(ranks)), ("phase", phase, bool(phases)), ("layer", layer, any(entries.values())))
    for kind, wanted, is_found in filters:
        if wanted is not None and not is_found:
            raise InputError(f"{run.path}: has no {kind} {wanted}{_where(run)}")
    skews = find_skews(ranks, phases, entries, whole_steps=layer is None)
    return Report(ranks, phases, entries, warnings, skews, run.axis)


def _filtered(entries: Sequence[Entry], phase: str | None, layer: int | None) -> Sequence[Entry]:
    if phase is None and layer is None:
        return entries
    return [entry for entry in entries if phase in (None, entry.phase) and layer in (None, entry.layer)]


def _where(run: RunLedgers) -> str:
    words = " in that window" if run.axis and run.axis.is_narrowed else ""
    if run.lives > 1:
        words += f" in life {run.life} of {run.lives}; --life N chooses another"
    return words
