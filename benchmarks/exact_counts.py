"""The ledger of a busy vLLM on the emulated H100, against the device's own log of launches.

    python benchmarks/exact_counts.py [STEPS [CASE...]]

The cases and the traffic are those of tests/adapters/vllm/ledgers: three layers of Llama-3-8B's shape, with changing
batches, chunked prompts, prefix hits and mixed sampling. `--kernel-timing` is on, as without it a sort counts as one
kernel.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))


def compare(case, steps):
    from tests.support.helpers import report, total
    from tests.support.vllm.cases import CASES
    from tests.support.vllm.starts import start

    with TemporaryDirectory() as scratch:
        directory = start(CASES[case], Path(scratch), busy_steps=steps, options=["--kernel-timing"])
        document, (logged,) = report(directory / "run"), json.loads((directory / "counts.json").read_text())
    overhead = document["ranks"][0]["overhead"]
    print(
        f"{case}: {total(document['phases'], 'observed_steps'):,} steps observed, "
        f"{overhead['skipped_observations']} passes left unobserved, "
        f"{overhead['observing_ns'] / 1e9:.1f} s of observing"
    )
    for column in ("steps", "graph_kernels", "kernels", "copies"):
        ours = total(document["phases"], column) if column == "steps" else document["totals"][column]
        theirs = sum(phase[column] for phase in logged.values())
        error = document["totals"]["sampling_error"].get(column)
        stated = f"; stated error ±{error / ours:.3%}" if error else ""
        print(
            f"  {column}: {ours:,} in the ledger and {theirs:,} in the log, {ours / theirs - 1:+.3%}{stated}",
            flush=True,
        )


if __name__ == "__main__":
    for name in sys.argv[2:] or ("dense", "lora", "drafts"):
        compare(name, int(sys.argv[1]) if sys.argv[1:] else 20_000)
