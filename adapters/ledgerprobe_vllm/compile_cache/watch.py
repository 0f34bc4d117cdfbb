"""Watches what vLLM does about its compile cache during start-up."""

import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from vllm.compilation import backends, caching, compiler_interface, decorators
from vllm.compilation.counter import compilation_counter

from ledgerprobe.adapter import CacheEvidence, Hooks, inductor_kernel_digests, scrub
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
        self._began: tuple[Counter[str], set[ModuleType], int] = (Counter(), set(), 0)
        self._hooks = Hooks(self._keep_error)
        self._hooks.add(decorators, "_try_load_aot_compiled_fn", self._begin_load, self._end_load, self._end_load)
        self._hooks.add(decorators, "monitor_torch_compile", self._begin, self._end, self._fail, around_block=True)
        self.missing = self._hooks.missing
        # Each of these is in only some of the modules, and a factor that is not recorded does no harm.
        self._factor_hooks = Hooks(lambda _error: None)
        for module in (backends, caching, compiler_interface):
            for function in ("compute_env_and_config_hashes", "get_inductor_factors", "get_code_factors"):
                self._factor_hooks.add(module, function, after=partial(self._keep_result, function))
        if not hasattr(caching, "compute_env_and_config_hashes"):
            cache_key_0_32.gather_factors(config, self._results, self._factor_hooks)

    def stop(self) -> None:
        self._hooks.remove()
        self._factor_hooks.remove()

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
        evidence.autotuner_hits, evidence.autotuner_misses = _autotuner_lookups(self._modules)
        evidence.kernels = inductor_kernel_digests(self._modules)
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

    def _keep_error(self, error: Exception) -> None:
        """There may be no probe yet to turn off, so it waits for `finish`."""
        self._error = self._error or error

    def _keep_result(self, function: str, result: Any, /, *_args: Any, **_kwargs: Any) -> None:
        self._results.setdefault(function, []).append(result)

    def _begin_load(self, _model: Any, path: str, *_args: Any, **_kwargs: Any) -> None:
        self._artifact, self._loading = self._artifact or Path(path), True

    def _end_load(self, *_args: Any, **_kwargs: Any) -> None:
        self._loading = False

    def _begin(self, *_args: Any, **_kwargs: Any) -> None:
        self._began = (*self._snapshot(), time.perf_counter_ns())

    def _end(self, *_args: Any, **_kwargs: Any) -> None:
        counts, modules = self._snapshot()
        self._in_model = (self._in_model or Counter()) + (counts - self._began[0])
        self._modules += modules - self._began[1]
        self._add_time()

    def _fail(self, error: BaseException) -> None:
        self._add_time()
        # vLLM swallows this and compiles instead. A missing file is an ordinary miss.
        if self._loading and isinstance(error, Exception) and not isinstance(error, FileNotFoundError):
            reason = scrub(f"{type(error).__name__}: {error}".splitlines()[0])[:300]
            edited = cache_key.edited_sources(self._results)
            self._evidence.load_failures.append(f"{reason} ({', '.join(edited)})" if edited else reason)

    def _add_time(self) -> None:
        if self._loading:
            self._evidence.load_ns += time.perf_counter_ns() - self._began[2]
        else:
            self._evidence.compile_ns += time.perf_counter_ns() - self._began[2]

    def _snapshot(self) -> tuple[Counter[str], set[ModuleType]]:
        return _counts(), set(PyCodeCache.modules)


def _autotuner_lookups(modules: list[ModuleType]) -> tuple[int | None, int | None]:
    """Hits and misses of Triton kernels in the autotuner's cache, or None for both where none looked."""
    values = (value for module in modules for value in vars(module).values())
    kernels = {id(value): value for value in values if type(value).__name__.endswith("Autotuner")}
    states = [(kernel.autotune_cache_info or {}).get("autotune_cache_state") for kernel in kernels.values()]
    hits, misses = states.count("hit"), states.count("miss")
    return (hits, misses) if hits or misses else (None, None)
