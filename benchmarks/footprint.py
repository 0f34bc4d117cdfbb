"""What the probe adds to an engine process's imports and memory.

python benchmarks/footprint.py [MODEL]
"""

import compileall
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from ledgerprobe.launcher.environment import probed_environment

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"


def serve(run):
    """In a fork of a process that has imported only vLLM and its compiler."""
    start = time.perf_counter()
    if run:
        os.environ["LEDGERPROBE_RUN"] = run
        import_module("ledgerprobe_vllm.worker"), import_module("ledgerprobe_vllm.compile_cache.watch")
    import_ms = 1e3 * (time.perf_counter() - start)
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, dtype="float32", enforce_eager=True, max_model_len=256, max_num_seqs=8)
    for batch in (1, 2, 3, 5):
        llm.generate(["Count to ten"] * batch, SamplingParams(max_tokens=8, seed=0), use_tqdm=False)
    return import_ms, int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def python_start_ms(environment):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import json"], env=environment, check=True)
    return 1e3 * (time.perf_counter() - start)


if __name__ == "__main__":
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    for package in ("src", "adapters"):  # as an installer does
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        probed = probed_environment(Path(scratch), None)
        boot_ms = statistics.median(python_start_ms(probed) - python_start_ms(None) for _ in range(30))
        for module in (
            "vllm.v1.engine.llm_engine",
            "vllm.v1.worker.gpu_worker",
            "vllm.compilation.backends",
            "vllm.compilation.caching",
            "vllm.compilation.decorators",
        ):
            import_module(module)
        context = multiprocessing.get_context("fork")
        results = []
        for number in range(6):
            with ProcessPoolExecutor(1, context) as pool:
                results.append(pool.submit(serve, f"{scratch}/{number}" if number % 2 else None).result())
    imports = statistics.median(milliseconds for milliseconds, _ in results[1::2])
    added = [with_[1] - without[1] for without, with_ in zip(results[::2], results[1::2], strict=True)]
    print(f"{boot_ms:.1f} ms at Python's start, and {imports:.0f} ms of imports in a worker")
    print(f"resident memory added, in 3 pairs: {', '.join(f'{each:.0f}' for each in added)} MB")
