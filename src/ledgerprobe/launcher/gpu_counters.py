"""Records the counters of the GPUs on which a run's ranks work, from threads of the launcher.

Nothing waits for these threads and they print nothing, so whatever NVML does costs only the figures.
"""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ledgerprobe.store.directory import STREAM_PATTERN
from ledgerprobe.store.gpu_counters import MOST_BYTES, READ_EVERY_NS, CounterSpan, counters_file, joined
from ledgerprobe.store.stream import Stream
from ledgerprobe.store.sums_file import SumsFile


def record_counters(run: Path) -> None:
    """It goes on until the process ends. NVML is not loaded before a rank has named a real GPU."""
    _start(_find_gpus, run)


def _start(work: Callable[..., None], *arguments: Any) -> None:
    def quietly() -> None:
        with suppress(Exception):
            work(*arguments)

    with suppress(RuntimeError):  # The system allows no more threads.
        threading.Thread(target=quietly, name="ledgerprobe-counters", daemon=True).start()


def _find_gpus(run: Path) -> None:
    known_streams: set[Path] = set()
    known_files: set[Path] = set()
    while True:
        time.sleep(READ_EVERY_NS / 1e9)
        for path in set(run.glob(STREAM_PATTERN)) - known_streams:
            worker = Stream(path, {}).worker()
            if worker is None:  # It has written nothing yet.
                continue
            known_streams.add(path)
            file = counters_file(run, worker)
            if file and file.path not in known_files:
                known_files.add(file.path)
                _start(_record_gpu, worker.device_uuid, file)  # One GPU that hangs does not hold up the others.


def _record_gpu(uuid: str, file: SumsFile[CounterSpan]) -> None:
    warnings.filterwarnings("ignore", message=".*pynvml")  # An older package of that name warns when it is imported.
    from ledgerprobe.launcher.nvml_gpu import NvmlGpu

    gpu = NvmlGpu(uuid)
    while True:
        if span := gpu.read():
            with suppress(OSError):  # A full disk may have room again later.
                file.append([span], joined, MOST_BYTES)
        time.sleep(READ_EVERY_NS / 1e9)
