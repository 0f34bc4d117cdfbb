"""Times `import` plus `report` on a trace, on one ten times its size, and beside HolisticTraceAnalysis.

python benchmarks/import_speed.py TRACE.json.gz [PYTHON_WITH_HOLISTICTRACEANALYSIS]

Given a `cuda_gpu_trace` report, it times `import` alone, on the report repeated 10 and 40 times.

python benchmarks/import_speed.py TRACE.csv.gz
"""

import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

ROUNDS = 5
COPIES = 10
OURS = [sys.executable, "-m", "ledgerprobe"]
LOAD_IN_HTA = (
    "import sys; from hta.trace_analysis import TraceAnalysis;"
    "TraceAnalysis(trace_dir=sys.argv[1]).get_gpu_kernel_breakdown(visualize=False)"
)


def write_longer_trace(trace: Path, target: Path) -> None:
    """The same events again and again, later in time and with new ids."""
    with gzip.open(trace) as file:
        document = json.load(file)
    events = document.pop("traceEvents")
    starts = [event["ts"] for event in events if event.get("cat") == "kernel"]
    shift = max(starts) - min(starts) + 50_000
    with gzip.open(target, "wt", compresslevel=1) as file:
        file.write(json.dumps(document)[:-1] + ', "traceEvents": [')
        for copy in range(COPIES):
            file.write("," * bool(copy) + json.dumps(events, indent=2)[1:-1])
            for event in events:
                event["ts"] += shift
                for name in {"correlation", "External id"} & event.get("args", {}).keys():
                    event["args"][name] += 10**7
        file.write("]}")


def write_longer_table(table: Path, target: Path, copies: int) -> None:
    """The first three columns are the start, the duration and the correlation."""
    with target.open("w") as file:
        for copy in range(copies):
            with gzip.open(table, "rt") as rows:
                file.write(next(rows) * (copy == 0))
                for start, duration, correlation, rest in (row.split(",", 3) for row in rows):
                    file.write(f"{int(start) + copy * 10**11},{duration},{int(correlation) + copy * 10**7},{rest}")


def measure(commands: list[list[str]]) -> tuple[float, float, float]:
    """Seconds in all, seconds of CPU time, and the largest resident size in MiB."""
    start, seconds, peak = time.perf_counter(), 0.0, 0
    for command in commands:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {' '.join(command)}")
        seconds, peak = seconds + usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss)
    return time.perf_counter() - start, seconds, peak / 1024


def cases_of_trace(trace: Path, scratch: Path, hta_python: str | None) -> dict[str, list[list[str]]]:
    alone, longer, run = scratch / "alone", scratch / "longer.json.gz", str(scratch / "run")
    alone.mkdir()
    shutil.copy(trace, alone)
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's
        pool.submit(write_longer_trace, trace, longer).result()
    cases = {
        name: [[*OURS, "import", str(path), "-o", run], [*OURS, "report", run]]
        for name, path in (("ledgerprobe", trace), (f"ledgerprobe, {COPIES} times the size", longer))
    }
    if hta_python:
        cases["HolisticTraceAnalysis"] = [[hta_python, "-c", LOAD_IN_HTA, str(alone)]]
    return cases


def cases_of_table(table: Path, scratch: Path) -> dict[str, list[list[str]]]:
    cases = {}
    for copies in (COPIES, 4 * COPIES):
        write_longer_table(table, longer := scratch / f"{copies}.csv", copies)
        cases[f"import of {longer.stat().st_size >> 20} MiB"] = [[*OURS, "import", str(longer), "-o", f"{scratch}/run"]]
    return cases


def main(trace: Path, hta_python: str | None) -> None:
    with TemporaryDirectory() as name:
        scratch = Path(name)
        is_table = ".csv" in trace.suffixes
        cases = cases_of_table(trace, scratch) if is_table else cases_of_trace(trace, scratch, hta_python)
        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in cases}
        for _ in range(ROUNDS):  # interleaved, since a machine drifts
            for name, commands in cases.items():
                shutil.rmtree(scratch / "run", ignore_errors=True)
                results[name].append(measure(commands))

    base = statistics.median(seconds for seconds, _, _ in next(iter(results.values())))
    for name, rounds in results.items():
        times, cpu_times, peaks = zip(*rounds, strict=True)
        median, spread = statistics.median(times), f"{min(times):.2f}-{max(times):.2f}"
        cpu = statistics.median(cpu_times)
        print(f"{name:<34} {median:6.2f} s ({spread})  {median / base:5.1f}x  CPU {cpu:6.2f} s  {max(peaks):5.0f} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
