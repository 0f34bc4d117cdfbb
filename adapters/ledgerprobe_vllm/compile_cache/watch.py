"""Watches what vLLM does about its compile cache during start-up."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from torch._dynamo.utils import counters
from vllm.compilation import backends, caching, compiler_interface, decorators
from vllm.compilation.counter import compilation_counter

from ledgerprobe.ledger.startup import CacheEvidence
from ledgerprobe.probe.messages import cause_of
from ledgerprobe.probe.observe import inductor
from ledgerprobe.probe.patches import Patches
from ledgerprobe.probe.secrets import scrub
from ledgerprobe_vllm.compile_cache import key as cache_key
from ledgerprobe_vllm.compile_cache import key_0_32 as cache_key_0_32


def _counts() -> Counter[str]:
    names = ("num_aot_compiles", "num_aot_artifacts_saved", "num_aot_artifacts_loaded")
    vllms = {name: getattr(compilation_counter, name) for name in names}
    return Counter({**counters["inductor"], **counters["aot_autograd"], **vllms})


class CacheWatch:
    """Counts only inside the model's own compiles and loads: the sampler's helpers compile during start-up too."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._evidence = CacheEvidence()
        self._at_start = _counts()
        self._in_model: Counter[str] | None = None
        self._artifact: Path | None = None
        self._loading = False
        self._error: Exception | None = None
        self._modules: list[ModuleType] = []
        self._results: dict[str, list[Any]] = {}
        self._patches = Patches()
        self._patches.wrap(decorators, "_try_load_aot_compiled_fn", self._load_hook)
        self._patches.wrap(decorators, "monitor_torch_compile", self._monitor_hook)
        self.missing = list(self._patches.missing)  # each of the rest is in only some of these modules
        for module in (backends, caching, compiler_interface):
            for function in ("compute_env_and_config_hashes", "get_inductor_factors", "get_code_factors"):
                self._patches.wrap(module, function, partial(self._result_hook, function))
        if not hasattr(caching, "compute_env_and_config_hashes"):
            cache_key_0_32.gather_factors(config, self._results, self._patches)

    def stop(self) -> None:
        self._patches.undo()

    def finish(self) -> CacheEvidence | None:
        """None if the model was not compiled."""
        self.stop()
        if self._error:
            raise self._error
        compilation = self._config.compilation_config
        counts = self._in_model
        if counts is None:
            if compilation.mode.name != "STOCK_TORCH_COMPILE":
                return None
            counts = _counts() - self._at_start
        evidence = self._evidence
        evidence.enabled = compiler_interface.is_compile_cache_enabled(compilation.inductor_compile_config)
        evidence.artifacts_loaded = counts["num_aot_artifacts_loaded"]
        evidence.artifacts_built = counts["num_aot_compiles"]
        # An artifact's graphs are cached whole by AOTAutograd, and never reach Inductor's own graph cache.
        cache = "fxgraph_cache" if any(name.startswith("fxgraph_cache") for name in counts) else "autograd_cache"
        evidence.graphs_loaded = counts[f"{cache}_hit"]
        evidence.graphs_compiled = counts[f"{cache}_miss"] + counts[f"{cache}_bypass"]
        evidence.autotuner_hits, evidence.autotuner_misses = inductor.autotuner_lookups(self._modules)
        evidence.kernels = tuple(sorted({str(kernel.code) for _, kernel in inductor.kernels_of(self._modules)}))
        if evidence.enabled:
            unsaved = evidence.artifacts_built - counts["num_aot_artifacts_saved"]
            evidence.failed_saves = unsaved + counts["fxgraph_cache_write_error"] + counts["fxgraph_cache_pickle_error"]
        evidence.factors = cache_key.factors_from(self._results)
        if self._artifact:
            evidence.key = self._artifact.parents[1].name
        elif compilation.cache_dir:
            evidence.key = Path(compilation.cache_dir).name
        # Only the piecewise backend has a directory of its own. Other modes leave nothing but the artifact.
        entry = Path(compilation.cache_dir) if compilation.cache_dir else self._artifact and self._artifact.parents[1]
        if evidence.enabled and entry and evidence.graphs_compiled and not evidence.load_failures:
            evidence.nearest_key, evidence.nearest_changes = cache_key.nearest_entry(entry)
        return evidence

    def _result_hook(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._results.setdefault(name, []).append(result)
            return result

        return hooked

    def _load_hook(self, try_load: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(try_load)
        def hooked(model: Any, path: str, *args: Any, **kwargs: Any) -> Any:
            self._artifact = self._artifact or Path(path)
            self._loading = True
            try:
                return try_load(model, path, *args, **kwargs)
            finally:
                self._loading = False

        return hooked

    def _monitor_hook(self, monitor: Callable[..., Any]) -> Callable[..., Any]:
        @contextmanager
        def hooked(*args: Any, **kwargs: Any) -> Iterator[None]:
            before, start_ns = self._safely(self._snapshot), time.perf_counter_ns()
            try:
                with monitor(*args, **kwargs):
                    yield
            except Exception as error:
                # vLLM swallows this and compiles instead. A missing file is an ordinary miss.
                if self._loading and not isinstance(error, FileNotFoundError):
                    self._safely(self._note_failure, error)
                raise
            else:
                self._safely(self._count_since, before)
            finally:
                if self._loading:
                    self._evidence.load_ns += time.perf_counter_ns() - start_ns
                else:
                    self._evidence.compile_ns += time.perf_counter_ns() - start_ns

        return hooked

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """An error of ours must not fail the engine's compile, so it waits for `finish`."""
        try:
            return action(*args)
        except Exception as error:
            self._error = self._error or error
            return None

    def _snapshot(self) -> tuple[Counter[str], set[ModuleType]]:
        return _counts(), set(inductor.compiled_modules())

    def _count_since(self, before: tuple[Counter[str], set[ModuleType]]) -> None:
        counts, modules = self._snapshot()
        self._in_model = (self._in_model or Counter()) + (counts - before[0])
        self._modules += modules - before[1]

    def _note_failure(self, error: Exception) -> None:
        reason = scrub(cause_of(error))[:300]
        edited = cache_key.edited_sources(self._results)
        self._evidence.load_failures.append(f"{reason} ({', '.join(edited)})" if edited else reason)
