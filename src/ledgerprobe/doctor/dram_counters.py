"""Has Nsight Compute measure each kernel's DRAM bytes."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from ledgerprobe.doctor.trials import OutOfTime, TaskFailed
from ledgerprobe.errors import InputError
from ledgerprobe.sources.formats import Inputs
from ledgerprobe.sources.trace.nsight.ncu import Measurement

_USUAL, _OTHER = "dram__bytes_", "dram__bytes_op_"  # Some Blackwell GPUs have only the second kind of name.


class NoCounters(Exception):
    """It says why they cannot be had, which is no fault of the probe."""


def measure_dram(run_under: Callable[[Path, Sequence[str]], object], directory: Path) -> list[Measurement]:
    """`run_under` runs a task in a directory that it makes, after these words. Every result has its bytes."""
    ncu = shutil.which("ncu")
    if ncu is None:
        raise NoCounters("ncu is not installed")
    causes = []
    for prefix in (_USUAL, _OTHER):
        log = directory / prefix.rstrip("_") / "counters.csv"
        options = ["--csv", "--log-file", str(log), "--profile-from-start", "off", "--clock-control", "none"]
        try:
            run_under(log.parent, [ncu, *options, "--metrics", f"{prefix}read.sum,{prefix}write.sum"])
            measurements = _measurements_in(log)
        except OutOfTime:
            raise
        except (TaskFailed, InputError, OSError) as error:
            said = log.read_text(errors="replace") if log.exists() else ""
            if "ERR_NVGPUCTRPERM" in said:
                raise NoCounters("ncu is not usable: counters need more privilege") from error
            complaints = (line for line in said.splitlines() if line.startswith("==ERROR=="))
            causes.append(f"ncu is not usable: {next(complaints, error)}")
            continue
        if measurements and all(each.dram_bytes is not None for each in measurements):
            return measurements
        causes.append("ncu has no counter of DRAM bytes for this GPU")
    raise NoCounters("; with the counters' other names, ".join(dict.fromkeys(causes)))


def _measurements_in(log: Path) -> list[Measurement]:
    inputs = Inputs(lambda _: None)
    inputs.read([log])
    return [measurement for file in inputs.counters for measurement in file.measurements]
