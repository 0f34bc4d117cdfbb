"""ledgerprobe's adapter for vLLM. Importing it does nothing."""

import os
from functools import wraps
from typing import Any

from ledgerprobe.probe import settings
from ledgerprobe.probe.messages import say


def install() -> None:
    """Probe every worker that this process builds from now on, if a run directory is named. Safe to repeat."""
    is_probed, is_emulated = (os.environ.get(name) for name in (settings.RUN, settings.EMULATED_DEVICE))
    if not (is_probed or is_emulated):
        return
    from vllm.v1.worker.worker_base import WorkerBase

    construct = WorkerBase.__init__
    if getattr(construct, "_probed", False):
        return

    @wraps(construct)
    def construct_and_attach(worker: Any, *args: Any, **kwargs: Any) -> None:
        construct(worker, *args, **kwargs)
        try:
            if is_emulated:
                from ledgerprobe_vllm.emulation import prepare_worker

                prepare_worker(worker)
            if is_probed:
                from ledgerprobe_vllm.worker import WorkerHooks

                WorkerHooks(worker)
        except Exception as error:
            say(f"cannot attach to vLLM, which is unaffected: {error!r}")

    vars(construct_and_attach)["_probed"] = True
    WorkerBase.__init__ = construct_and_attach
