"""Builds the result of `budget`, from a config or from a run."""

from collections.abc import Iterator
from typing import Any

from ledgerprobe.analysis.capacity.achieved import achieved_by
from ledgerprobe.analysis.capacity.budget import Budget
from ledgerprobe.analysis.capacity.config_replica import ConfigReplica
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.run_replica import RunReplica
from ledgerprobe.analysis.capacity.step_time import caveats
from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.findings.result import advice_result
from ledgerprobe.analysis.report.attributed import attributed
from ledgerprobe.analysis.report.rank_result import rank_of
from ledgerprobe.analysis.report.rows import fold_layers, group_rows
from ledgerprobe.analysis.results import SCHEMA
from ledgerprobe.analysis.results import budget as results
from ledgerprobe.analysis.results.figures import fields_of, flops_per_byte, in_json
from ledgerprobe.analysis.results.findings import AdviceResult
from ledgerprobe.analysis.results.ranks import Run
from ledgerprobe.analysis.results.steps import PhaseSums
from ledgerprobe.hardware.gpus import Gpu
from ledgerprobe.ledger.entries import launches_of
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures, total
from ledgerprobe.ledger.steps import Shape
from ledgerprobe.sources.config.reference_ledger import FUSION_LEVELS, parameter_count


def budget_of_config(
    replica: ConfigReplica, name: str, shape: Shape, machine: Machine, dp: int, by: str
) -> results.BudgetResult:
    budget, stage = Budget(replica, shape, machine, dp), replica.busiest_stage(shape)
    device = machine.gpu.name if machine.gpu else "unknown"
    run = Run(engine="reference", engine_version=None, model=name, device=device, emulated=False)
    result = _result(budget, name, by, run, 0, {"rank": 0, "compile_cache": {"state": None}, "fingerprint": None})
    summary, warnings, parallelism = result.document.budget, result.document.warnings, budget.parallelism
    summary.fusion = replica.fusion
    for level in FUSION_LEVELS:
        at_level = ConfigReplica(replica.model, parallelism, replica.speculation, level)
        summary.fusion_levels[level] = in_json(total(at_level.stage_entries(shape, stage)))
    if parallelism.pp > 1:
        summary.layout.stage = stage
    else:
        summary.parameters = parameter_count(replica.model)
    warnings += replica.warnings
    if replica.model.experts and budget.replicas > 1 and parallelism.ep == 1:
        warnings.append(f"each replica holds every expert; give --ep {budget.ranks // parallelism.pp} to share them")
    return result


def budget_of_run(
    replica: RunReplica, view: PhaseView, shape: Shape, machine: Machine, own_gpu: Gpu | None, by: str
) -> results.BudgetResult:
    """`own_gpu` is the device that the run ran on, which need not be the one budgeted for."""
    rank = view.rank
    budget = Budget(replica, shape, machine, replica.copies, is_in_doubt=bool(rank.failed_check(shape.phase)))
    run = Run(**{name: getattr(rank.worker, name) for name in Run.__struct_fields__})
    described = rank_of(rank, attributed(rank.entries))
    result = _result(budget, replica.name, by, run, rank.rank, described, advice_result(view))
    summary, warnings = result.document.budget, result.document.warnings
    warnings += _gaps(budget, summary, view)
    if view.phase == shape.phase and (found := achieved_by(view, own_gpu, replica.traits)):
        summary.achieved, doubts = found
        summary.achieved_on = rank.worker.device
        warnings += doubts
    return result


def _result(
    budget: Budget, model: str, by: str, run: Run, rank: int, described: Any, advice: AdviceResult | None = None
) -> results.BudgetResult:
    replica, gpu, (phase, batch, context) = budget.replica, budget.machine.gpu, budget.shape
    summary, rows = budget.summary(), group_rows(budget.entries, by)
    sizes = {"requests": batch, "tokens": budget.tokens, "padded_tokens": budget.tokens, "observed_steps": 0}
    sums: dict[str, Any] = dict.fromkeys(PhaseSums.__struct_fields__)  # No time was measured.
    sums |= {"rank": rank, "phase": phase, "steps": 1, "context_tokens": batch * context, **sizes}
    document = results.Budget(
        schema=SCHEMA,
        run=run,
        budget=summary,
        ranks=[described],
        phases=[PhaseSums(**sums)],
        rows=[results.BudgetRow(rank, phase, row.layers[0], row.terms, **_fields(row.figures)) for row in rows],
        totals=results.BudgetFigures(**_fields(budget.whole)),
        bounds=[advice.bound] if advice else [],
        verdicts=advice.verdicts if advice else [],
        findings=advice.findings if advice else [],
        warnings=replica.warnings_at(context),
    )
    if budget.time and gpu:
        document.warnings += caveats(replica.work(budget.shape), gpu)
    by_arithmetic = budget.rates(budget.floors_ns.get("compute"))
    peaks = {bits: gpu.peak_flops(bits) for bits in sorted(replica.traits.bits.values())} if gpu else {}
    return results.BudgetResult(
        document=document,
        model=model,
        by=by,
        rows=fold_layers(rows),
        advice=advice,
        gained_tokens=budget.gained_tokens,
        floors_ns=budget.floors_ns,
        arithmetic_ceiling=by_arithmetic.replica if by_arithmetic else None,
        narrow_peaks={bits: peak for bits, peak in peaks.items() if gpu and peak and peak != gpu.flops_per_second},
        uses_memory_share=summary.memory.usable_bytes == budget.machine.usable_bytes,
    )


def _fields(figures: Figures) -> dict[str, Any]:
    return fields_of(figures) | {"flops_per_byte": flops_per_byte(figures)}


def _gaps(budget: Budget, summary: results.BudgetSummary, view: PhaseView) -> Iterator[str]:
    if failed := view.rank.failed_check(budget.shape.phase):
        yield f"no time or rate is given, as the run's ledger does not balance: {failed.in_words}"
    elif summary.bytes_per_token is None:
        advice = "; import with --model" if view.rank.worker.source else ""
        yield f"the sizes of the layers' weights are unknown{advice}"
    elif unknown := launches_of(e for e in budget.entries if any(e.figures.get(c) is None for c in BYTE_COLUMNS)):
        yield f"{unknown:,} of the {launches_of(budget.entries):,} launches have unknown bytes, which the times omit"
    if summary.memory.weight_bytes and summary.memory.cache_bytes_per_request is None:
        yield "the run does not describe its KV cache, so whether it fits is unknown"
    if summary.prediction and not summary.prediction.calibration and budget.whole.get("graph_kernels") == 0:
        yield "the step runs in no graph, and eager Python can take many times --launch-us for each launch"
    if budget.parallelism.pp > 1:
        yield "this rank is one stage of a pipeline: the rows are its alone, and the others are taken to be as slow"
