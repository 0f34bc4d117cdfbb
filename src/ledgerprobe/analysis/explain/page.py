"""The steps whose launches a report's page can open."""

from collections.abc import Iterator
from itertools import islice

from ledgerprobe.analysis.explain.result import step_launches
from ledgerprobe.analysis.explain.steps import ShownStep, kinds_of_step, shown_step, without_a_step
from ledgerprobe.analysis.report.ranks import Report
from ledgerprobe.analysis.results.explain import RankLaunchesResult, StepLaunchesResult
from ledgerprobe.analysis.results.report import PageResult
from ledgerprobe.analysis.timeline.steps import RankSteps, steps_of_rank
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.store.records.step import Phase

_MOST_TRIED = 12  # kinds of step in a phase


def page_launches(report: Report, page: PageResult) -> list[RankLaunchesResult]:
    """For each rank that the page shows."""
    ledgers = {rank.rank: rank for rank in report.ranks}
    return [_of_rank(report, ledgers[shown.rank.rank]) for shown in page.report.ranks]


def _of_rank(report: Report, rank: Ledger) -> RankLaunchesResult:
    own, entries = steps_of_rank(report, rank), report.entries[rank.rank]

    def launches(step: ShownStep) -> StepLaunchesResult:
        return step_launches(report.axis, rank, step, fold=True)

    by_phase = {}
    for phase in own.phases:
        in_phase = [entry for entry in entries if entry.phase == phase]
        by_phase[phase] = list(map(launches, _steps_that_cover(own, phase, in_phase)))
    return RankLaunchesResult(by_phase, [launches(shown_step(rank, step)) for step in own.slowest()])


def _steps_that_cover(own: RankSteps, phase: Phase, entries: list[Entry]) -> Iterator[ShownStep]:
    """The usual step, and then from other steps the launches that it lacks, so that every row can be opened."""
    missing = set(map(_row_of, entries))
    held = [step for step in own.steps if step.batch.phase == phase]
    for kind in islice(kinds_of_step(own.rank, held), _MOST_TRIED) if held else ():
        step = shown_step(own.rank, kind)
        new = [entry for entry in step.entries if _row_of(entry) in missing]
        missing.difference_update(map(_row_of, new))
        if new:
            yield step._replace(entries=new)
        if not missing:
            return
    mean = without_a_step(own.rank, phase)
    yield mean._replace(entries=[entry for entry in mean.entries if _row_of(entry) in missing])


def _row_of(entry: Entry) -> tuple[int | None, tuple[str, ...], str]:
    return entry.layer, entry.terms, entry.name
