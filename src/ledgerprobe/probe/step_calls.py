"""The calls by which an adapter marks a step and its segments. docs/adapters.md describes them."""

from collections.abc import Hashable, Sequence
from time import perf_counter_ns
from typing import Any

from ledgerprobe.probe import arguments
from ledgerprobe.probe.state import ProbeState
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.step import Context, Phase, Step, measure_context


class StepCalls(ProbeState):
    _windows: tuple[int, ...]  # of attention, for each of which a step's context is measured
    _phase: Phase | None  # of the latest step
    _in_step: bool
    _is_instrumented: bool
    _shared: tuple[int, int] | None

    def begin_step(self, phase: Phase, tokens: Sequence[int], cached: Sequence[int], admitted: int = 0) -> None:
        """Request i adds `tokens[i]` tokens to `cached[i]` earlier ones. Any beyond the end of `tokens` adds one."""
        if self._in_step:
            self.end_step()
        elif self._runs.other_work:
            self.pause()
        try:
            tokens, cached = arguments.step_sizes(phase, tokens, cached)
            self._admitted = admitted if type(admitted) is int else arguments.count("admitted", admitted)
            requests = len(cached)
            total = sum(tokens) + requests - len(tokens)
            if not (self.active and total):
                return
            self._contexts = tuple([measure_context(window, tokens, cached) for window in self._windows])
            now_ns, rechecks, timing = perf_counter_ns(), False, None
            if now_ns >= self._instruments.due_ns and not self._runs.starting_up:
                self._is_instrumented = True
                sizes = (total, requests, *self._contexts[0][1:])
                rechecks, timing = self._instruments.begin_step(phase, sizes, phase == self._phase)
                now_ns = perf_counter_ns()
            self._phase, self._in_step, self._start_ns = phase, True, now_ns - self._origin_ns
            self._idle, self._shared = 0, None
            self._runs.begin_step(self._start_ns, phase, total, requests, rechecks, timing)
            if self._timer and not self._runs.starting_up:
                self._timer.begin_step()
        except Exception as error:
            self._fail(error)

    def begin_idle_step(self) -> None:
        """For a replica with no request, which runs a made-up token to keep in step with the others."""
        self.begin_step("unknown", (), [0])
        self._idle, self._contexts = 1, tuple([Context(window, 0, 0) for window in self._windows])

    def share_experts(self, tokens: int, requests: int) -> None:
        """In this step, the replicas whose tokens this rank's experts serve have so many between them."""
        try:
            self._shared = (arguments.count("shared tokens", tokens), arguments.count("shared requests", requests))
        except Exception as error:
            self._fail(error)

    def draft_from(self, tokens: int | None) -> None:
        """Each of the drafter's next passes in this step runs so many tokens. With None it runs the step's again."""
        try:
            self._runs.draft_tokens = tokens and arguments.count("draft_from's tokens", tokens)
        except Exception as error:
            self._fail(error)

    def pad_to(self, tokens: int) -> None:
        """The engine runs this step on `tokens` rows."""
        try:
            if self._in_step and self.active:
                self._runs.pad_to(tokens if type(tokens) is int else arguments.count("pad_to's tokens", tokens))
        except Exception as error:
            self._fail(error)

    def segment(self, name: Segment, variant: Hashable = "", size: tuple[int, ...] | None = None) -> None:
        """What follows is this segment. Input preparation and the sampler are sampled, and need only their name.

        For a pass of the model, equal variants must launch alike, and operand sizes must be affine in `size`, which by
        default is the step's padded tokens and requests.
        """
        if self._in_step and self.active:
            try:
                self._runs.begin_segment(name, variant, size)
            except Exception as error:
                self._fail(error)

    def pause(self) -> None:
        """End the current segment, where the engine leaves the step's code."""
        runs = self._runs
        try:
            if self.active:
                runs.end_segment()
                if runs.samples.is_open and not self._in_step:
                    runs.samples.write()
        except Exception as error:
            self.turn_off(error)
        if runs.observer.thread is not None:
            self._safely(runs.stop_observing)

    def between_steps(self) -> None:
        """Until `pause` or the next step, what the engine launches is input preparation, counted with the last step."""
        try:
            if self.active and not (self._in_step or self._runs.starting_up):
                timing = self._instruments.timing
                if timing and not (timing.limit or self._phase):  # What comes before the first step counts with it.
                    self._instruments.open_window()
                    self._runs.samples.timing = timing
                self._runs.begin_other_work("input_prep", is_in_step=False)
        except Exception as error:
            self.turn_off(error)

    def keep_out_of_passes(self, owner: Any, name: str, segment: Segment = "input_prep") -> bool:
        """For a function whose work belongs to that sampled segment, even when the engine calls it inside a pass."""
        runs = self._runs

        def rejoin(*_args: Any, **_kwargs: Any) -> None:
            runs.rejoin_segment()

        return self.hooks.add(owner, name, lambda *_, **__: runs.leave_segment(segment), rejoin, rejoin)

    def note_transfer(self, name: str, moved_bytes: int | None) -> None:
        """For cache that is moved by address or over a network, whose size no operand shows. None is unknown."""
        runs = self._runs
        try:
            if self.active and runs.samples.is_open and not runs.starting_up:
                moved = moved_bytes and arguments.count("note_transfer's bytes", moved_bytes)
                runs.samples.recording_of("kv_transfer").add_transfer(arguments.text("name", name), moved)
        except Exception as error:
            self._fail(error)

    def end_step(self) -> None:
        self.pause()
        was_open, self._in_step, runs, step = self._in_step, False, self._runs, None
        try:
            if was_open and self._phase and self.active and not runs.starting_up:
                if self._timer:
                    self._timer.end_step(self._start_ns)
                times = (self._start_ns, perf_counter_ns() - self._origin_ns - self._start_ns)
                marks = (self._admitted, int(runs.was_watched))
                work = (self._contexts, tuple(runs.noted), *marks, None, self._idle, self._shared)
                step = Step._make((*times, self._phase, *runs.sizes, *work))
                if runs.samples.is_open:
                    runs.samples.write()
                self._writer.add_step(step)
                self._has_served = True
            if self._is_instrumented:
                self._is_instrumented = False
                self._instruments.end_step(step)
        except Exception as error:
            self.turn_off(error)

    def write_soon(self) -> None:
        """For an engine that has run out of work, and may next be killed without warning."""
        self._writer.thread.wake()

    def drop_step(self) -> None:
        """Forget a step that the engine did not finish."""
        if self._in_step and not self._runs.starting_up:
            self._safely(self._runs.samples.drop)
        self._in_step = False
        self._safely(self._runs.disturb)
        self.end_step()
