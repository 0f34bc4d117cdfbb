"""A stand-in for the kernels that CUPTI would put into a profiler's trace."""

import json


def add_stand_in_kernels(run, kernels_of):
    """The windows are real, but have no GPU in them. `kernels_of` gives (name, grid, µs) for each of our ranges."""
    for path in run.glob("trace-*.json"):
        trace = json.loads(path.read_text())
        marks = [event for event in trace["traceEvents"] if event.get("name", "").startswith("ledgerprobe launch")]
        operators = [event for event in trace["traceEvents"] if event.get("name", "").startswith("aten::")]
        for number, mark in enumerate(marks):
            inside = [op["name"] for op in operators if mark["ts"] <= op["ts"] < mark["ts"] + mark["dur"]]
            call = {**mark, "cat": "cuda_runtime", "name": "cudaLaunch", "ts": mark["ts"] + 0.01, "dur": 0}
            trace["traceEvents"].append({**call, "args": {"correlation": number}})
            for at, (name, grid, duration) in enumerate(kernels_of(inside)):
                details = {"correlation": number, "grid": [grid, 1, 1], "block": [128, 1, 1]}
                kernel = {"ph": "X", "cat": "kernel", "name": name, "ts": mark["ts"] + at, "dur": duration}
                trace["traceEvents"].append({**kernel, "args": details})
        path.write_text(json.dumps(trace))
