"""The probe: `Probe.step` for a plain PyTorch model, and the finer calls that adapters make."""

import os
import socket
import sys
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import torch

from ledgerprobe.ledger.model import CacheLayer, Model, Worker
from ledgerprobe.ledger.program import Key, Launch, Observation, Program, Segment
from ledgerprobe.ledger.startup import LateCompile
from ledgerprobe.ledger.step import NO_WINDOW, Pass, Phase, measure_context
from ledgerprobe.probe import settings
from ledgerprobe.probe.compiles import CompileWatch
from ledgerprobe.probe.observer import Observer
from ledgerprobe.probe.recording import Recording
from ledgerprobe.probe.schedule import KeyCoverage, RecheckTimer
from ledgerprobe.probe.tensors import TensorMap
from ledgerprobe.store.writer import StreamWriter

_SEGMENTS = frozenset(get_args(Segment))


class Probe:
    """Records what `model` launches into the run directory `run`.

    Once it is built it never raises: an error turns it off, with one warning.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        run: str | os.PathLike[str],
        *,
        caches: Iterable[CacheLayer] = (),
        observe: str = "when-new",
        recheck_seconds: float = settings.DEFAULT_RECHECK_SECONDS,
        name: str | None = None,
        engine: str = "pytorch",
        engine_version: str | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if observe not in settings.OBSERVE_MODES:
            raise ValueError(f"observe must be one of {', '.join(settings.OBSERVE_MODES)}, not {observe!r}")
        self.active = True
        self.starting_up = False  # while set, passes are not steps, and only the forward is observed
        self._every_step = observe == "every-step"
        self._origin_ns = time.perf_counter_ns()
        self._recheck = RecheckTimer(recheck_seconds, self._origin_ns)
        self._device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        self._keys: dict[Hashable, KeyCoverage] = {}
        self._key_ids = self._observation_ids = 0
        self._programs: dict[tuple[Launch, ...], int] = {}
        self._observer: Observer | None = None
        self._observing: tuple[Recording, KeyCoverage, tuple[int, ...] | None] | None = None
        self._passes: list[int | Pass] | None = None  # None between steps

        self._writer = StreamWriter(Path(run), rank, self.turn_off)
        worker = Worker(
            engine=engine,
            engine_version=engine_version or (torch.__version__ if engine == "pytorch" else None),
            model=name or type(model).__name__,
            device=torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else self._device.type,
            rank=rank,
            world_size=world_size,
            host=socket.gethostname(),
            started_ns=time.time_ns(),
            observe=observe,
        )
        self._writer.add("worker", worker)
        self._compiles = CompileWatch(self._on_compile_start, self._on_compile_end)
        self._caches = tuple(caches)
        self._windows = sorted({cache.window for cache in self._caches if cache.window})
        self.map_model(model)

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @contextmanager
    def step(
        self, tokens: Sequence[int], cached: Sequence[int] | None = None, variant: Hashable = ""
    ) -> Iterator[None]:
        """One step, in which request i adds `tokens[i]` tokens to `cached[i]` earlier ones."""
        try:
            cached = [0] * len(tokens) if cached is None else cached
            decodes = sum(added == 1 and before > 0 for added, before in zip(tokens, cached, strict=True))
            phase: Phase = "decode" if decodes == len(tokens) else "mixed" if decodes else "prefill"
            self.begin_step(phase, tokens, cached)
            # With no paged cache, operands grow with the context.
            self.segment("forward", (phase, variant), (sum(tokens), len(tokens), sum(cached)))
        except Exception as error:
            self.turn_off(error)
        try:
            yield
        except BaseException:
            self.drop_step()
            raise
        self.end_step()

    def segment(self, name: Segment, variant: Hashable = "", size: tuple[int, ...] | None = None) -> None:
        """What follows is this segment. Equal variants must launch alike; None is observed every time.

        Operand sizes must be affine in `size`, by default the step's padded tokens and requests.
        """
        if self._passes is None:
            return
        try:
            if self._observing:
                self._finish_observation()
            if not self.active:
                return
            at = self._size if size is None else size
            identity = (name, variant, at[0] == 1, self._requests == 1, len(at))
            coverage = self._keys.get(identity) or self._add_key(identity)
            known = coverage.settled or at in coverage.known_sizes or not coverage.needs_observing(at)
            if (self._observe_all or variant is None or not known) and (name == "forward" or not self.starting_up):
                recording = Recording(self._tensors, self._device.type)
                self._compiles.listen()
                self._observer = self._observer or Observer(self._module_names)
                self._observer.record_into(recording)
                self._observing = (recording, coverage, size)
            else:
                self._passes.append(coverage.id if size is None else Pass(coverage.id, size))
        except Exception as error:
            self.turn_off(error)

    def close(self) -> None:
        self.drop_step()
        self.active = False
        self._compiles.stop()
        self._writer.close()

    # The rest is for adapters.

    def map_model(self, model: torch.nn.Module) -> None:
        """Note where the model's tensors are. Needed again whenever they move."""
        try:
            self._tensors = TensorMap(model)
            self._module_names = {name for name, _ in model.named_modules()} | {cache.module for cache in self._caches}
            self._keys.clear()
            self._writer.add("model", Model(self._tensors.tensors, self._caches))
        except Exception as error:
            self.turn_off(error)

    def begin_step(self, phase: Phase, tokens: Sequence[int] | None, cached: Sequence[int]) -> None:
        """`tokens` is None when every request adds one token, which spares the common step a loop."""
        if self._passes is not None:
            self.end_step()
        if not self.active:
            return
        try:
            now = self._start_ns = time.perf_counter_ns()
            requests = self._requests = len(cached)
            if tokens is None:
                self._tokens = requests
                context = sum(cached) + requests
                self._contexts: list[Any] = [(NO_WINDOW, context, context)]
                for window in self._windows:
                    context = sum([before if before < window else window - 1 for before in cached]) + requests
                    self._contexts.append((window, context, context))
            else:
                self._tokens = sum(tokens)
                self._contexts = [measure_context(window, tokens, cached) for window in (NO_WINDOW, *self._windows)]
            self._phase = phase
            self._size = (self._tokens, requests)
            self._observe_all = self._every_step and not self.starting_up
            if now >= self._recheck.due_ns and not self.starting_up:
                self._observe_all = True
                self._recheck.restart(now)
            self._passes = [] if self._tokens else None
        except Exception as error:
            self.turn_off(error)

    def pad_to(self, tokens: int) -> None:
        """The engine runs this step on `tokens` rows."""
        if self._passes is not None and tokens > self._size[0]:
            self._end_segment()
            # Segments so far ran on the real tokens.
            self._passes = [Pass(entry, self._size) if isinstance(entry, int) else entry for entry in self._passes]
            self._size = (tokens, self._requests)

    def pause(self) -> None:
        """End the current segment, from outside the engine's step code."""
        if self._observer:
            self._end_segment()
            observer, self._observer = self._observer, None
            try:
                observer.stop()
            except Exception as error:
                self.turn_off(error)

    def resume(self) -> None:
        """The segment goes on after a call into the engine has returned."""
        if self._observer:
            self._observer.resume()

    def _end_segment(self) -> None:
        if self._observing:
            try:
                self._finish_observation()
            except Exception as error:
                self.turn_off(error)

    def end_step(self) -> None:
        self.pause()
        passes, self._passes = self._passes, None
        if passes is not None and self.active and not self.starting_up:
            start, wall = self._start_ns - self._origin_ns, time.perf_counter_ns() - self._start_ns
            self._writer.add_step((start, wall, self._phase, self._tokens, *self._size, self._contexts, passes))

    def drop_step(self) -> None:
        """Forget a step that the engine did not finish."""
        if self._observing:
            self._observing[0].disturbed = True
        self.pause()
        self._passes = None

    def record(self, kind: str, record: object) -> None:
        self._writer.add(kind, record)

    def warn(self, message: str) -> None:
        with suppress(OSError, ValueError):  # the engine may have closed its stderr
            print(f"ledgerprobe: {message}", file=sys.stderr, flush=True)
        self.record("warning", message)

    def turn_off(self, error: Exception) -> None:
        """An open observation stays until the engine's next call to us: a mode is left on its own thread."""
        if self.active:
            self.active = False
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            self.warn(f"the probe turned itself off, so later steps are missing; the engine is unaffected ({cause})")

    def _add_key(self, identity: tuple[Segment, Hashable, bool, bool, int]) -> KeyCoverage:
        name, variant, one_token, one_request, _ = identity
        if name not in _SEGMENTS:
            raise ValueError(f"a segment is one of {', '.join(sorted(_SEGMENTS))}, not {name!r}")
        parts = variant if isinstance(variant, tuple) else (variant,)
        label = "irregular" if variant is None else " ".join(filter(None, map(str, parts)))
        coverage = self._keys[identity] = KeyCoverage(self._key_ids)
        self._key_ids += 1
        self._writer.add("key", Key(coverage.id, name, label, one_token, one_request))
        return coverage

    def _finish_observation(self) -> None:
        assert self._observer and self._observing and self._passes is not None
        (recording, coverage, own_size), self._observing = self._observing, None
        self._observer.recording = None
        if self._observer.error:
            raise self._observer.error
        size = self._size if own_size is None else own_size
        if recording.disturbed:
            self._passes.append(Pass(coverage.id, size))
            return
        launches = tuple(recording.launches)
        if launches not in self._programs:
            self._programs[launches] = len(self._programs)
            self._writer.add("program", Program(self._programs[launches], launches))
        observation = Observation(
            id=self._observation_ids,
            key=coverage.id,
            program=self._programs[launches],
            size=size,
            tokens=self._size[0],
            requests=self._requests,
            extents=tuple(recording.extents),
            operands=tuple(recording.operands),
            during_startup=self.starting_up,
        )
        self._observation_ids += 1
        self._writer.add("observation", observation)
        coverage.observed_at(size)
        self._passes.append(Pass(coverage.id, size, observation.id))

    def _on_compile_start(self) -> None:
        if self._observing:
            self._observing[0].disturbed = True

    def _on_compile_end(self, late: LateCompile) -> None:
        if self.active and not self.starting_up:
            self.record("compile", late)
