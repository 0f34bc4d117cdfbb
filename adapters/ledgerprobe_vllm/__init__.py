"""ledgerprobe's adapter for vLLM. Importing it does nothing."""

from contextlib import suppress
from typing import Any

from ledgerprobe.adapter import Hooks, is_emulated, is_probed, say

_hooks = Hooks()
_scheduler_hooks = Hooks(lambda error: say(f"requests are missing from the run; the engine is unaffected ({error!r})"))


def install() -> None:
    """Probe every worker that this process builds from now on, if a run directory is named. Safe to repeat."""
    hook_workers()
    with suppress(ImportError):  # `report --by request` and `doctor` then say what is missing.
        hook_schedulers()


def hook_workers() -> None:
    if is_probed() or is_emulated():
        from vllm.v1.worker.worker_base import WorkerBase

        _hooks.add(WorkerBase, "__init__", after=_attach)


def hook_schedulers() -> None:
    if is_probed():
        from vllm.v1.core.sched.scheduler import Scheduler

        _scheduler_hooks.add(Scheduler, "__init__", after=_follow_requests)


def _follow_requests(_result: None, scheduler: Any, /, *_args: Any, **_kwargs: Any) -> None:
    from ledgerprobe_vllm.requests import follow_requests

    follow_requests(scheduler)


def _attach(_result: None, worker: Any, /, *_args: Any, **_kwargs: Any) -> None:
    if is_emulated():
        from ledgerprobe_vllm.emulation import prepare_worker

        prepare_worker(worker)
    if is_probed():
        from ledgerprobe_vllm.worker import WorkerLife

        WorkerLife(worker)
