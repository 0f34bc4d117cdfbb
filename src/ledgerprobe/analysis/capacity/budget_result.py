"""Builds the result of `budget`."""

from typing import Any, Literal

from ledgerprobe.analysis.capacity.budget import Budget
from ledgerprobe.analysis.report.attributed import attributed
from ledgerprobe.analysis.report.rank_result import rank_of
from ledgerprobe.analysis.report.rows import fold_layers, group_rows
from ledgerprobe.analysis.results import SCHEMA
from ledgerprobe.analysis.results import budget as results
from ledgerprobe.analysis.results.figures import fields_of, flops_per_byte, in_json
from ledgerprobe.analysis.results.findings import AdviceResult
from ledgerprobe.analysis.results.ranks import Run
from ledgerprobe.analysis.results.steps import PhaseSums
from ledgerprobe.ledger.figures import Figures


def budget_result(budget: Budget, by: str, advice: AdviceResult | None) -> results.BudgetResult:
    rank, phase = budget.rank, budget.shape.phase
    number, rows = rank.rank if rank else 0, group_rows(budget.entries, by)
    of_config = {"rank": 0, "compile_cache": {"state": None}, "fingerprint": None}
    document = results.Budget(
        schema=SCHEMA,
        run=_run(budget),
        budget=_summary(budget),
        ranks=[rank_of(rank, attributed(rank.entries)) if rank else of_config],
        phases=[_one_step(budget, number)],
        rows=[results.BudgetRow(number, phase, row.layers[0], row.terms, **_fields(row.figures)) for row in rows],
        totals=results.BudgetFigures(**_fields(budget.whole)),
        bounds=[advice.bound] if advice else [],
        verdicts=advice.verdicts if advice else [],
        findings=advice.findings if advice else [],
        warnings=budget.warnings,
    )
    by_arithmetic = budget.ceiling_rates("compute")
    return results.BudgetResult(
        document=document,
        model=budget.model,
        by=by,
        rows=fold_layers(rows),
        advice=advice,
        gained_tokens=budget.gained_tokens,
        floors_ns=budget.floors_ns,
        arithmetic_ceiling=by_arithmetic.replica if by_arithmetic else None,
        narrow_peaks=_narrow_peaks(budget),
        uses_memory_share=budget.fit.usable_bytes == budget.machine.usable_bytes,
    )


def _fields(figures: Figures) -> dict[str, Any]:
    return fields_of(figures) | {"flops_per_byte": flops_per_byte(figures)}


def _run(budget: Budget) -> Run:
    if budget.rank:
        return Run(**{name: getattr(budget.rank.worker, name) for name in Run.__struct_fields__})
    device = budget.machine.gpu.name if budget.machine.gpu else "unknown"
    return Run(engine="reference", engine_version=None, model=budget.model, device=device, emulated=False)


def _one_step(budget: Budget, rank: int) -> PhaseSums:
    phase, batch, context = budget.shape
    sizes = {"tokens": budget.tokens, "padded_tokens": budget.tokens, "context_tokens": batch * context}
    times = dict.fromkeys(
        ("wall_ns", "busy_ns", "idle_ns", "stall_ns", "observed_ns", "device_steps", "device_time_ns")
    )
    return PhaseSums(rank, phase, steps=1, observed_steps=0, requests=batch, **sizes, **times)


def _narrow_peaks(budget: Budget) -> dict[int, float]:
    gpu, peaks = budget.machine.gpu, {}
    for bits in sorted(budget.replica.traits.bits.values()):
        peak = gpu.peak_flops(bits) if gpu else None
        if gpu and peak and peak != gpu.flops_per_second:
            peaks[bits] = peak
    return peaks


def _summary(budget: Budget) -> results.BudgetSummary:
    machine, floors, parallelism = budget.machine, budget.floors_ns, budget.parallelism
    stage_ns = budget.slowest[1].ns if budget.slowest else None
    whose: Literal["replica", "rank", "attention group"] = "replica"
    if parallelism.groups > 1:
        whose = "rank" if parallelism.tp == 1 else "attention group"
    return results.BudgetSummary(
        **budget.shape._asdict(),
        fusion=budget.fusion,
        ranks=budget.ranks,
        parameters=budget.parameters,
        gpu=results.GpuPeaks(**machine.gpu._asdict()) if machine.gpu else None,
        bytes_per_token=budget.bytes_per_token,
        bandwidth_ns=round(floors["bandwidth"]) if "bandwidth" in floors else None,
        compute_ns=round(floors["compute"]) if "compute" in floors else None,
        ceiling_tokens_per_second=budget.ceiling("bandwidth"),
        ceiling_is_for=whose,
        launch_ns=machine.launch_ns,
        without_graphs=budget.without_graphs,
        with_graphs=budget.with_graphs,
        memory=results.Memory(machine.memory_share, **budget.fit._asdict()),
        fusion_levels={level: in_json(figures) for level, figures in budget.levels.items()},
        achieved=budget.achieved,
        achieved_on=budget.rank.worker.device if budget.rank and budget.achieved else None,
        layout=results.BudgetLayout(
            parallelism.tp, parallelism.ep, budget.dp, parallelism.pp, budget.replicas, parallelism.ranks, budget.stage
        ),
        speculation=budget.replica.speculation.as_result(),
        predicted_step_ns=round(parallelism.pp * stage_ns) if stage_ns else None,
        prediction=budget.prediction,
        tokens_per_second=results.TokensPerSecond(
            ceiling=budget.ceiling_rates("bandwidth"), predicted=budget.rates(stage_ns) if stage_ns else None
        ),
    )
