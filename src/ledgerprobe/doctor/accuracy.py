"""Holds the probe's figures for a small model against torch.profiler's and Nsight Compute's."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from ledgerprobe.analysis.report.ranks import build_report
from ledgerprobe.doctor.trials import Check, TaskFailed, check, run_task
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.figures import Figures, summed, total
from ledgerprobe.render.text import duration, scaled
from ledgerprobe.sources.importing import ImportOptions, import_recordings
from ledgerprobe.sources.ledgers import ledgers_of
from ledgerprobe.sources.timing.windows import read_windows
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.trace import Assumptions

_DRAM_OVER_OPERANDS = (0.8, 1.25)  # weights are nearly all of the model's bytes, and each is read once
_COUNTERS = "dram__bytes_read.sum,dram__bytes_write.sum"


def check_mode(python: str, mode: str, directory: Path, has_gpu: bool) -> Iterator[Check]:
    try:
        result = run_task(python, mode, directory)
        counted, warnings = _per_step(directory / "default")
        timed, more_warnings = _per_step(directory / "timed", only_timed=True)
        profiled = _imported(directory / "profile.json", counts_operators=not has_gpu).get("kernels")
    except (TaskFailed, InputError) as error:
        yield Check(mode, "failed", str(error), {"output": getattr(error, "last_lines", None)})
        return
    launches, basis = counted.get("kernels") or 0, counted.basis.get("kernels")
    # Outside graphs, one operator may be several kernels.
    agrees = launches == profiled if mode == "graphed" or not has_gpu else 0 < launches <= (profiled or 0)
    yield check(
        f"{mode}: launches",
        agrees and timed.get("kernels") == profiled,
        f"{launches} {basis}, {timed.get('kernels')} with --kernel-timing; torch.profiler saw {profiled}",
        {"default": counted.values, "timed": timed.values, "profiled": profiled, "warnings": warnings + more_warnings},
    )
    yield check(
        f"{mode}: output", result["same_output"], f"{'is' if result['same_output'] else 'is not'} as without the probe"
    )
    times = f"{duration(result['probed_ns'])} a step with the probe and {duration(result['bare_ns'])} without"
    yield Check(f"{mode}: overhead", "measured", f"{times}; medians, measured in turn", result)


def check_bytes(python: str, directory: Path, eager_run: Path) -> Check:
    if (ncu := shutil.which("ncu")) is None:
        return Check("bytes", "skipped", "ncu is not installed")
    counters = directory / "counters.csv"
    options = ["--csv", "--log-file", str(counters), "--profile-from-start", "off", "--metrics", _COUNTERS]
    try:
        run_task(python, "counters", directory, under=[ncu, *options])
        measured, operands = _imported(counters).get("dram_bytes"), _per_step(eager_run)[0].bytes
    except (TaskFailed, InputError) as error:
        is_denied = counters.exists() and "ERR_NVGPUCTRPERM" in counters.read_text(errors="replace")
        return Check("bytes", "skipped", f"ncu is not usable: {'counters need more privilege' if is_denied else error}")
    ratio, (low, high) = (measured or 0) / (operands or 1), _DRAM_OVER_OPERANDS
    detail = f"{scaled(operands, 'B')} from operands, {scaled(measured, 'B')} measured by ncu"
    return check("bytes", low <= ratio <= high, detail, {"operand_bytes": operands, "dram_bytes": measured})


def _per_step(directory: Path, only_timed: bool = False) -> tuple[Figures, list[str]]:
    run = read_run([directory])
    read_windows(run)
    for log in run.ranks if only_timed else ():
        log.keep_timed_steps()
    report = build_report(ledgers_of(run))
    steps = sum(sums.steps or 0 for sums in report.phases.values())
    return summed(map(total, report.entries.values())).times(1 / max(steps, 1)), report.warnings


def _imported(recording: Path, counts_operators: bool = False) -> Figures:
    run = recording.with_suffix(".run")
    import_recordings([recording], run, ImportOptions(Assumptions(), counts_operators=counts_operators))
    return summed(total(ledger.entries) for ledger in ledgers_of(read_run([run])).ranks)
