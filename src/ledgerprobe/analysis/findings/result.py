"""Builds the results of bounds, fusion verdicts and findings."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ledgerprobe.analysis.findings.findings import Advice, Finding, advise
from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.findings.verdicts import Verdict
from ledgerprobe.analysis.report.alike import outline
from ledgerprobe.analysis.results import findings as results
from ledgerprobe.ledger.figures import BYTE_COLUMNS
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.store.records.step import Phase

_TIMES: dict[str, None] = dict.fromkeys(("wall_ns", "observed_ns", "device_time_ns"))


class Adviser:
    """Works out advice once for all the ranks on which it must come out the same."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[int | None, results.AdviceResult]] = {}

    def advice_on(self, rank: Ledger, phase: Phase) -> results.AdviceResult:
        sums, details = rank.phases[phase], rank.details[phase]
        device_times = details.device_times, details.missing_share, details.queued_idle_ns
        less_times = tuple(replace(own, **_TIMES) for own in rank.phases.values())
        key = id(rank.entries), outline(rank), phase, device_times, less_times
        if key in self._known:
            device_ns, advice = self._known[key]
            # The steps' time differs from rank to rank, but it counts only where kernels or gaps were timed too.
            if device_ns == sums.device_time_ns or not (advice.is_timed or sums.busy_ns):
                return advice.for_rank(rank.rank)
        advice = advice_result(PhaseView(rank, phase))
        self._known[key] = sums.device_time_ns, advice
        return advice


def advice_result(view: PhaseView) -> results.AdviceResult:
    advice = advise(view)
    return results.AdviceResult(
        bound=results.Bound(**_place(view), **advice.bound._asdict()),
        verdicts=[_verdict(view, verdict) for verdict in advice.verdicts],
        findings=[_finding(advice, finding) for finding in advice.findings],
        is_timed=bool(view.kernel_ns),
        is_predicted=view.whole.basis.get("kernels") == "config",
        knows_all_bytes=view.whole.is_whole(*BYTE_COLUMNS),
        symbols=view.rank.symbols,
    )


def _place(view: PhaseView) -> dict[str, Any]:
    return {"rank": view.rank.rank, "phase": view.phase, "per": "step" if view.sums.steps else "run"}


def _per_step(view: PhaseView, amount: float) -> float:
    each = round(amount / view.steps, 2)
    return round(each) if each >= 1000 or each == round(each) else each


def _if_known(view: PhaseView, amount: float | None) -> float | None:
    return None if amount is None else _per_step(view, amount)


def _verdict(view: PhaseView, verdict: Verdict) -> results.Verdict:
    return results.Verdict(
        **_place(view),
        term=verdict.term,
        title=verdict.title,
        verdict=verdict.verdict,
        fused_with=verdict.fused_with,
        basis=view.whole.basis.get("kernels"),
        launches=_per_step(view, verdict.launches),
        fused_launches=_per_step(view, verdict.fused_launches),
        launches_above_floor=_if_known(view, verdict.launches_above_floor),
        bytes_above_floor=_if_known(view, verdict.bytes_above_floor),
        time_above_floor_ns=_if_known(view, verdict.time_above_floor_ns),
        kernels=[results.KernelLaunches(name, _per_step(view, count)) for name, count in verdict.kernels.most_common()],
    )


def _finding(advice: Advice, finding: Finding) -> results.Finding:
    return results.Finding(
        **_place(advice.view),
        kind=finding.kind,
        title=finding.title,
        detail=finding.detail,
        terms=finding.terms,
        kernels=finding.kernels,
        setting=finding.setting,
        saves_at_most=results.Saving(*(_if_known(advice.view, amount) for amount in finding.saving)),
        shares=results.SavingShares(*advice.shares(finding.saving)),
    )
