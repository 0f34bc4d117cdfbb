"""Sets a rank's requests against its steps: whose prompts each step ran, and when."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ledgerprobe.ledger.requests import WholeSteps
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.store.records.request import PromptPiece, Request

_STEPS_AHEAD = 16  # A scheduler is at most so many batches ahead of its worker.
# If a request ends longer than this after the last step, its own last steps are missing.
_LONGEST_HANDOVER_NS, _USUAL_HANDOVER_NS = 100_000_000, 5_000_000
_CLOCKS_DIFFER_NS = 5_000_000  # between a worker's process and its scheduler's


class Prompt(NamedTuple):
    request: Request
    tokens: int
    is_repeated: bool  # after a preemption


class Serving:
    """Steps are known by their places in `steps`. Times count from the worker's start."""

    def __init__(
        self, steps: Sequence[HeldStep], requests: Iterable[Request], on_device: bool, whole: WholeSteps
    ) -> None:
        whole_since_ns = whole.since_ns
        self.steps = [step for step in steps if step.start_ns >= whole_since_ns]
        self.whole_since_ns = whole_since_ns
        self.host_starts = [step.start_ns for step in self.steps]
        # No two steps overlap by these, so that each moment belongs to one step or to none.
        self.starts: list[int] = []
        self.ends: list[int] = []
        for step in self.steps:
            start_ns, length_ns = step.start_ns, step.wall_ns or 0
            if on_device and step.device_ns is not None:
                start_ns, length_ns = start_ns + (step.delay_ns or 0), step.device_ns
            earliest_ns = self.ends[-1] if self.ends else start_ns
            if on_device and step.delay_ns is None:  # The device cannot have begun it before it ended the last.
                start_ns = max(start_ns, earliest_ns)
            self.starts.append(max(start_ns, earliest_ns))
            self.ends.append(max(start_ns + length_ns, earliest_ns))
        self.last_end_ns = self.ends[-1] if self.ends else whole_since_ns
        self._handover_ns = _LONGEST_HANDOVER_NS if whole.to_the_end else _USUAL_HANDOVER_NS
        self.prompts: dict[int, list[Prompt]] = {}
        self._step_of_batch: dict[int, int] = {}  # by the time at which it was noted
        self._place_prompts(requests)

    def step_of(self, piece: PromptPiece) -> int | None:
        return self._step_of_batch.get(piece.noted_ns)

    def length_of(self, at: int) -> int:
        return self.ends[at] - self.starts[at]

    def steps_between(self, since_ns: int, until_ns: int) -> range:
        """Those of which any part lies between the two."""
        return range(bisect_left(self.ends, since_ns + 1), bisect_left(self.starts, until_ns))

    def end_of(self, request: Request) -> int:
        """An unfinished request is followed up to the last step."""
        if request.finished_ns is not None:
            return request.finished_ns
        return max([request.start_ns, request.admitted_ns or 0, request.first_token_ns or 0, self.last_end_ns])

    def holds_end_of(self, request: Request) -> bool:
        return self.end_of(request) <= self.last_end_ns + self._handover_ns

    def running_times(self, request: Request) -> list[tuple[int, int]]:
        """From each admission to the next preemption, or to the end."""
        times, since_ns = [], request.admitted_ns
        for preemption in request.preemptions:
            if since_ns is not None:
                times.append((since_ns, preemption.start_ns))
            since_ns = preemption.resumed_ns
        if since_ns is not None:
            times.append((since_ns, self.end_of(request)))
        return times

    def decoding_steps(self, request: Request) -> list[range]:
        """Those after its prompt, while it ran. Any of them that runs only prompts has no part in it."""
        stretches = []
        for since_ns, until_ns in self.running_times(request):
            pieces = [piece for piece in request.pieces if since_ns <= piece.noted_ns < until_ns]
            last = self.step_of(pieces[-1]) if pieces else None
            if last is None:
                first = bisect_left(self.host_starts, pieces[-1].noted_ns + 1 if pieces else since_ns)
            else:
                first = last + 1
            has_output = request.first_token_ns is not None and request.first_token_ns <= until_ns
            if has_output or not request.pieces:
                stretches.append(range(first, max(first, bisect_left(self.host_starts, until_ns))))
        return stretches

    def _place_prompts(self, requests: Iterable[Request]) -> None:
        batches: dict[int, list[Prompt]] = defaultdict(list)
        step_tokens = {}
        for request in requests:
            preempted_ns = request.preemptions[0].start_ns if request.preemptions else None
            for noted_ns, tokens, of_step in request.pieces:
                if noted_ns >= self.whole_since_ns:
                    batches[noted_ns].append(Prompt(request, tokens, bool(preempted_ns and noted_ns >= preempted_ns)))
                    step_tokens[noted_ns] = of_step
        unclaimed = 0
        for noted_ns in sorted(batches):
            at = self._find_step(noted_ns, step_tokens[noted_ns], batches[noted_ns], unclaimed)
            if at is not None:
                self._step_of_batch[noted_ns], self.prompts[at], unclaimed = at, batches[noted_ns], at + 1

    def _find_step(self, noted_ns: int, step_tokens: int, prompts: list[Prompt], unclaimed: int) -> int | None:
        """A probe notes a batch at its step's very start. A scheduler notes it earlier, and batches run in order."""
        at = bisect_left(self.host_starts, noted_ns)
        if at < len(self.steps) and self.host_starts[at] == noted_ns:
            return at
        first = max(bisect_left(self.host_starts, noted_ns - _CLOCKS_DIFFER_NS), unclaimed)
        may_pass_for_decoding = all(prompt.is_repeated for prompt in prompts)
        for candidate in range(first, min(at + _STEPS_AHEAD, len(self.steps))):
            batch = self.steps[candidate].batch
            if batch.tokens == step_tokens and (batch.phase != "decode" or may_pass_for_decoding):
                return candidate
        return None
