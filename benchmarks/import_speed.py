"""Times `import` plus `report` on a trace, on one ten times its size, and beside HolisticTraceAnalysis.

python benchmarks/import_speed.py TRACE.json.gz [PYTHON_WITH_HOLISTICTRACEANALYSIS]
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


def measure(commands: list[list[str]]) -> tuple[float, float]:
    """Seconds in all, and the largest resident size in MiB."""
    start, peak = time.perf_counter(), 0
    for command in commands:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {' '.join(command)}")
        peak = max(peak, usage.ru_maxrss)
    return time.perf_counter() - start, peak / 1024


def main(trace: Path, hta_python: str | None) -> None:
    with TemporaryDirectory() as scratch:
        alone, longer, run = Path(scratch, "alone"), Path(scratch, "longer.json.gz"), Path(scratch, "run")
        alone.mkdir()
        shutil.copy(trace, alone)
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's
            pool.submit(write_longer_trace, trace, longer).result()

        ours = [sys.executable, "-m", "ledgerprobe"]
        cases = {
            name: [[*ours, "import", str(path), "-o", str(run)], [*ours, "report", str(run)]]
            for name, path in (("ledgerprobe", trace), (f"ledgerprobe, {COPIES} times the size", longer))
        }
        if hta_python:
            cases["HolisticTraceAnalysis"] = [[hta_python, "-c", LOAD_IN_HTA, str(alone)]]
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
        for _ in range(ROUNDS):  # interleaved, since a machine drifts
            for name, commands in cases.items():
                shutil.rmtree(run, ignore_errors=True)
                results[name].append(measure(commands))

    base = statistics.median(seconds for seconds, _ in results["ledgerprobe"])
    for name, rounds in results.items():
        times, median = sorted(seconds for seconds, _ in rounds), statistics.median(seconds for seconds, _ in rounds)
        spread, memory = f"{times[0]:.2f}-{times[-1]:.2f}", max(peak for _, peak in rounds)
        print(f"{name:<34} {median:6.2f} s ({spread})  {median / base:5.1f}x  {memory:5.0f} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
