"""Runs NVIDIA's own programs, which alone read Nsight's reports."""

import shlex
import shutil
import subprocess
from glob import glob
from pathlib import Path

from ledgerprobe.errors import InputError
from ledgerprobe.sources.input_file import with_numbers_in_order

# Where NVIDIA's installers put them. The newest version is used, since it reads older reports too.
INSTALLED = ("/usr/local/cuda*/nsight-*", "/opt/nvidia/nsight-*/*", "/usr/local/NVIDIA-Nsight-Compute*")
_IN_AN_INSTALLATION = {"ncu": ["ncu"], "nsys": ["bin/nsys", "host/target-linux-*/nsys"]}
_METRICS = (
    "dram__bytes_read.sum,dram__bytes_write.sum,dram__bytes_op_read.sum,dram__bytes_op_write.sum,dram__bytes.sum,"
    "gpu__time_duration.sum,device__attribute_display_name"
)


def export_sqlite(report: Path, target: Path) -> None:
    def arguments(output: Path) -> list[str]:
        return ["export", "--type", "sqlite", "--output", str(output), str(report.absolute())]

    if (nsys := _find("nsys")) is None:
        command = shlex.join(["nsys", *arguments(report.with_suffix(".sqlite"))])
        raise InputError(f"{report}: only Nsight Systems reads this; run `{command}` and import the result")
    done = subprocess.run([nsys, *arguments(target)], capture_output=True, text=True, errors="replace")
    if done.returncode or not target.exists():
        raise InputError(f"{report}: `nsys export` failed: {_cause(done)}")


def export_counters(report: Path, target: Path) -> Path:
    arguments = ["--import", str(report.absolute()), "--csv", "--page", "raw", "--print-units", "base"]
    if (ncu := _find("ncu")) is None:
        command = f"{shlex.join(['ncu', *arguments])} > counters.csv"
        raise InputError(f"{report}: only Nsight Compute reads this; run `{command}` and import the result")
    done = subprocess.run([ncu, *arguments, "--metrics", _METRICS], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InputError(f"{report}: `ncu --import` failed: {_cause(done)}")
    target.write_text(done.stdout, encoding="utf-8")
    return target


def _find(program: str) -> str | None:
    """Nsight Compute holds an `nsys` of its own, which is not on the PATH."""
    homes = [Path(home) for pattern in INSTALLED for home in glob(pattern)]
    if ncu := shutil.which("ncu"):
        beside = Path(ncu).resolve().parent  # the CUDA toolkit's is a script in `bin`, and conda's a link
        homes += [beside, *beside.parent.glob("nsight-compute*")]
    for pattern in _IN_AN_INSTALLATION[program] * (shutil.which(program) is None):
        if found := [str(path) for home in homes for path in home.glob(pattern) if shutil.which(path)]:
            return max(found, key=with_numbers_in_order)
    return shutil.which(program)


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    return (done.stderr.strip() or done.stdout.strip() or "it wrote nothing").splitlines()[-1]
