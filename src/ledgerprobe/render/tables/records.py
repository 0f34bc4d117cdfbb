"""Tables for programs and spreadsheets: every rank and layer, with plain numbers under the JSON's names."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import asdict

from ledgerprobe.analysis.results.budget import Budget, BudgetRow
from ledgerprobe.analysis.results.diff import TERM_COLUMNS, DiffResult
from ledgerprobe.analysis.results.report import Per, ReportResult, ReportRow
from ledgerprobe.analysis.results.requests import Request
from ledgerprobe.analysis.results.size import Pool, Size
from ledgerprobe.analysis.results.steps import Step
from ledgerprobe.ledger.figures import BYTE_COLUMNS, COLUMNS

_WITH_BASIS = ("kernels", *BYTE_COLUMNS)
_COMPARED = (*TERM_COLUMNS, "flops")
_Record = dict[str, Any]


class Records(NamedTuple):
    columns: Sequence[str]
    rows: Iterable[_Record]  # A key that is not a column is left out, and a column that is not a key is unknown.


def _suffixed(names: Iterable[str], suffix: str) -> list[str]:
    return [f"{name}_{suffix}" for name in names]


def _row_record(row: ReportRow | BudgetRow) -> _Record:
    record = asdict(row)
    record["terms"] = "+".join(row.terms)
    record["partial"] = " ".join(row.partial)
    for column, basis in row.basis.items():
        record[f"{column}_basis"] = basis
    for column, error in row.sampling_error.items():
        record[f"{column}_sampling_error"] = error
    return record


def report_records(report: ReportResult, per: Per) -> Records:
    def rows() -> Iterator[_Record]:
        for rank in report.ranks:
            for phase in rank.phases:
                of_phase = asdict(phase.sums) | {"compile_cache": rank.rank.compile_cache.state}
                for row in phase.json_rows(per):
                    yield _row_record(row) | of_phase | {"name": row.name or ""}

    columns = ["rank", "phase", "layer", "terms", "name", *COLUMNS, *_suffixed(_WITH_BASIS, "basis"), "partial"]
    columns += ["compile_cache", "steps", "tokens", "observed_steps", *_suffixed(_WITH_BASIS, "sampling_error")]
    return Records(columns, rows())


def step_records(steps: Iterable[Step]) -> Records:
    def record(step: Step) -> _Record:
        return asdict(step) | {"causes": " ".join(cause.kind for cause in step.causes), "observed": int(step.observed)}

    columns = ["rank", "start_ns", "wall_ns", "phase", "tokens", "requests", "context_tokens", "kernels"]
    return Records([*columns, "causes", "observed", "device_ns", "delay_ns"], map(record, steps))


def request_records(requests: Iterable[Request]) -> Records:
    return Records([name for name in Request.__struct_fields__ if name != "causes"], map(asdict, requests))


def budget_records(budget: Budget) -> Records:
    of_step = {
        "steps": 1,
        "tokens": budget.phases[0].tokens,
        "batch": budget.budget.batch,
        "context": budget.budget.context,
        "emulated": budget.run.emulated,
    }
    columns = ["rank", "phase", "layer", "terms", *COLUMNS, "flops_per_byte"]
    columns += [*_suffixed([*_WITH_BASIS, "device_ns"], "basis"), "partial", *of_step]
    return Records(columns, (_row_record(row) | of_step for row in budget.rows))


def diff_records(diff: DiffResult) -> Records:
    rows = []
    for result in diff.ranks:
        rank = result.rank
        for table in result.term_tables:
            phase, batch, context = table.shape or ("unknown", None, None)
            of_table = {"rank": rank.rank, "phase": phase, "batch": batch, "context": context or None}
            of_table["steps_a"], of_table["steps_b"] = table.steps or (None, None)
            for row in table.rows:
                record = of_table | {"terms": "+".join(row.terms)}
                for side, engine, figures in (("a", rank.a, row.before), ("b", rank.b, row.after)):
                    for column in _COMPARED:
                        record[f"{column}_{side}"] = figures.get(column)
                        record[f"{column}_basis_{side}"] = figures.basis.get(column)
                    record[f"partial_{side}"] = " ".join(column for column in _COMPARED if column in figures.partial)
                    record[f"emulated_{side}"] = engine.emulated
                rows.append(record)
    columns = ["rank", "phase", "batch", "context", "terms"]
    for name in ["steps", *_COMPARED, *_suffixed(TERM_COLUMNS, "basis"), "partial", "emulated"]:
        columns += [f"{name}_a", f"{name}_b"]
    return Records(columns, rows)


def size_records(size: Size) -> Records:
    of_pool = Pool.__struct_fields__
    of_all = {"basis": size.basis, "expected_error": size.expected_error, "emulated": size.emulated}
    errors = {f"{name}_expected_error": error for name, error in asdict(size.expected_errors).items()}
    of_all |= errors | {"percentile": size.workload.percentile}
    rows = []
    for layout in size.layouts:
        record = asdict(layout) | of_all | {"warnings": "; ".join(layout.warnings)}
        if layout.prefill:
            record |= {f"prefill_{name}": getattr(layout.prefill, name) for name in of_pool}
        rows.append(record)
    columns = ["gpu", *of_pool, "mode", "ttft_ms", "tpot_ms", "max_requests_per_second", "tokens_per_second_per_gpu"]
    columns += ["cost_per_hour", "cost_per_million_tokens", *(f"prefill_{name}" for name in of_pool)]
    columns += ["basis", "expected_error", "calibrated", "emulated", "warnings", "percentile", "ttft_percentile_ms"]
    return Records([*columns, "tpot_percentile_ms", "requests_per_second", "preemptions_per_request", *errors], rows)
