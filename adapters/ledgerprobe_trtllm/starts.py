"""Follows the engines that one process starts. These hooks stay for good, as there is no probe yet to own them."""

import inspect
from time import perf_counter_ns
from typing import Any
from weakref import WeakKeyDictionary

from ledgerprobe.adapter import Gaps, Hooks, is_probed
from ledgerprobe_trtllm.engine_backend import record_plan
from ledgerprobe_trtllm.hook_table import START_HOOKS, imported_owners
from ledgerprobe_trtllm.profile import PROFILE


class Starts:
    """The PyTorch backend builds an executor twice around one model, the first time to measure memory.

    Nothing here may keep an executor alive, since the first one's cache is freed before the second's is made.
    """

    def __init__(self) -> None:
        self._hooks, self._gaps = Hooks(), Gaps(PROFILE.title)
        self._lives: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by executor
        self._latest: Any = None  # the life of the model that is being started
        self._closing: Any = None
        self._loading_since_ns: int | None = None
        self._engine_since_ns = 0

    def add_hooks(self) -> None:
        self._gaps.add_hooks(self._hooks, START_HOOKS, self, **imported_owners(START_HOOKS))

    def begin_loading(self, *_args: Any, **_kwargs: Any) -> None:
        self._loading_since_ns, self._latest = perf_counter_ns(), None

    def end_loading(self, *_args: Any, **_kwargs: Any) -> None:
        self._loading_since_ns, self._latest = None, None

    def before_warm_up(self, executor: Any, *args: Any, **kwargs: Any) -> None:
        """Warm-up and graph capture happen inside an executor's constructor."""
        from ledgerprobe_trtllm.engine_life import EngineLife  # It imports torch, which a front end does without.

        arguments = _by_name(type(executor).__init__, executor, *args, **kwargs)
        if self._latest is None or self._loading_since_ns is None:
            self._latest = EngineLife(type(executor), arguments, self._loading_since_ns or perf_counter_ns())
            self._gaps.report_to(self._latest.probe.warn)
        self._lives[executor] = self._latest
        self._latest.begin_startup(arguments)

    def after_warm_up(self, _result: None, executor: Any, *_args: Any, **_kwargs: Any) -> None:
        if executor in self._lives:
            self._lives[executor].end_startup(executor)
        if self._loading_since_ns is None:
            self._latest = None

    def after_encoders_warm_up(self, _result: None, executor: Any, *_args: Any, **_kwargs: Any) -> None:
        self.after_warm_up(None, executor)
        if executor in self._lives:
            self._lives[executor].hook_encoder(executor)

    def before_shutdown(self, executor: Any, *_args: Any, **_kwargs: Any) -> None:
        life = self._lives.pop(executor, None)
        only_measured_memory = life is self._latest
        self._closing = None if only_measured_memory else life

    def close(self, *_args: Any, **_kwargs: Any) -> None:
        life, self._closing = self._closing, None
        if life:
            life.probe.close()

    def begin_loading_engine(self, *_args: Any, **_kwargs: Any) -> None:
        self._engine_since_ns = perf_counter_ns()

    def after_worker(self, _result: None, worker: Any, *args: Any, **kwargs: Any) -> None:
        if type(getattr(worker, "engine", None)).__name__ == "Executor":
            engine = _by_name(type(worker).__init__, worker, *args, **kwargs)["engine"]
            own = engine[worker.rank] if isinstance(engine, list) else engine
            record_plan(own, worker.rank, perf_counter_ns() - self._engine_since_ns)

    def after_runner(self, _runner: Any, runner_class: Any, *args: Any, **kwargs: Any) -> None:
        arguments = _by_name(runner_class.from_dir, *args, **kwargs)
        record_plan(arguments["engine_dir"], arguments.get("rank", 0), perf_counter_ns() - self._engine_since_ns)


def _by_name(function: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The order of arguments changes between releases."""
    return inspect.signature(function).bind_partial(*args, **kwargs).arguments


_starts = Starts()


def install() -> None:
    """Called whenever one of the table's modules has been imported. It does nothing unless a run is named."""
    if is_probed():
        _starts.add_hooks()
