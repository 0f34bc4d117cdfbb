"""Holds the probe's figures for a small model against torch.profiler's and Nsight Compute's."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ledgerprobe.analysis.report.ranks import build_report
from ledgerprobe.doctor.dram_counters import NoCounters, measure_dram
from ledgerprobe.doctor.trials import Check, Python, TaskFailed, check
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.figures import Figures, summed, total
from ledgerprobe.ledger.ledger import RunLedgers
from ledgerprobe.render.text import duration, scaled
from ledgerprobe.sources.importing import ImportOptions, import_recordings
from ledgerprobe.sources.ledgers import ledgers_of
from ledgerprobe.sources.timing.windows import read_windows
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.trace import Assumptions

MODES = ("eager", "compiled", "graphed")
DRAM_OVER_OPERANDS = (0.8, 1.25)  # weights are nearly all of the model's bytes, and each is read once
TAKES_NO_TIME = "the emulated GPU takes no time"
MOVES_NO_BYTES = "the emulated GPU moves no bytes"


def check_model(python: Python, found: dict[str, Any], scratch: Path) -> Iterator[Check]:
    """`found` is the result of the task `installation`. Each mode's recordings stay in a folder of its name."""
    for mode in MODES:
        if found["gpu"] or mode == "eager":
            yield from check_mode(python, mode, scratch / mode, bool(found["gpu"]))
        else:
            yield Check(mode, "skipped", "needs a GPU")
    if found["emulated"]:
        yield Check("bytes", "skipped", MOVES_NO_BYTES)
    elif found["gpu"]:
        yield check_bytes(python, scratch / "counters", scratch / "eager" / "default")


def check_mode(python: Python, mode: str, directory: Path, has_gpu: bool) -> Iterator[Check]:
    try:
        result = python.run_task(mode, directory)
        counted, warnings = _per_step(directory / "default")
        timed, more_warnings = _per_step(directory / "timed", only_timed=True)
        profiled = imported(directory / "profile.json", counts_operators=not has_gpu).get("kernels")
    except TaskFailed as error:
        yield error.as_check(mode)
        return
    except InputError as error:
        yield Check(mode, "failed", str(error), {"output": None})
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
    if result is None:
        yield Check(f"{mode}: output", "skipped", "the emulated GPU computes no values")
        yield Check(f"{mode}: overhead", "skipped", TAKES_NO_TIME)
        return
    yield check(
        f"{mode}: output", result["same_output"], f"{'is' if result['same_output'] else 'is not'} as without the probe"
    )
    times = f"{duration(result['probed_ns'])} a step with the probe and {duration(result['bare_ns'])} without"
    yield Check(f"{mode}: overhead", "measured", f"{times}; medians, measured in turn", result)


def check_bytes(python: Python, directory: Path, eager_run: Path) -> Check:
    try:
        operands = _per_step(eager_run)[0].bytes
        kernels = measure_dram(lambda own, ncu: python.run_task("counters", own, under=ncu), directory)
    except (NoCounters, TaskFailed, InputError) as error:
        return Check("bytes", "skipped", str(error))
    measured = sum(kernel.dram_bytes or 0 for kernel in kernels)
    ratio, (low, high) = measured / (operands or 1), DRAM_OVER_OPERANDS
    detail = f"{scaled(operands, 'B')} from operands, {scaled(measured, 'B')} measured by ncu"
    return check("bytes", low <= ratio <= high, detail, {"operand_bytes": operands, "dram_bytes": measured})


def recorded(directory: Path, only_timed: bool = False) -> RunLedgers:
    run = read_run([directory])
    read_windows(run)
    for log in run.ranks if only_timed else ():
        log.keep_timed_steps()
    return ledgers_of(run)


def imported(recording: Path, counts_operators: bool = False) -> Figures:
    with TemporaryDirectory() as run:
        import_recordings([recording], Path(run), ImportOptions(Assumptions(), counts_operators=counts_operators))
        return summed(total(ledger.entries) for ledger in recorded(Path(run)).ranks)


def _per_step(directory: Path, only_timed: bool = False) -> tuple[Figures, list[str]]:
    report = build_report(recorded(directory, only_timed))
    steps = sum(sums.steps or 0 for sums in report.phases.values())
    return summed(map(total, report.entries.values())).times(1 / max(steps, 1)), report.warnings
