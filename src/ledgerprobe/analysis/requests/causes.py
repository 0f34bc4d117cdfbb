"""Gives each moment of a request's time to one cause.

A compile stops everything, so it comes first. Then come waiting and preemption, and the rest goes by what the rank ran.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ledgerprobe.analysis.requests.serving import Prompt, Serving
from ledgerprobe.analysis.requests.usual_steps import UsualSteps
from ledgerprobe.analysis.results.requests import CauseKind
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.store.records.request import Request
from ledgerprobe.store.records.startup import LateCompile

_STALL = 4  # times the usual step, by which a stalled one is longer than that
_SHORTEST_STALL_NS = 50_000_000
_Times = tuple[int, int]


@dataclass
class Part:
    time_ns: float = 0
    is_estimated: bool = False
    steps: set[int] = field(default_factory=set)
    # These two are of other requests' prompts, by those requests' ids.
    prompt_ns: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    prompt_tokens: Counter[str] = field(default_factory=Counter)
    _steps_with_prompts: set[int] = field(default_factory=set)

    def add_prompts(self, step: int, prompts: Sequence[Prompt], time_ns: float) -> None:
        """A compile can cut a step in two, which then comes twice."""
        tokens = sum(prompt.tokens for prompt in prompts)
        for prompt in prompts:
            self.prompt_ns[prompt.request.id] += time_ns * prompt.tokens / tokens
            if step not in self._steps_with_prompts:
                self.prompt_tokens[prompt.request.id] += prompt.tokens
        self._steps_with_prompts.add(step)


@dataclass
class Account:
    parts: dict[CauseKind, Part] = field(default_factory=lambda: defaultdict(Part))
    compiles: list[LateCompile] = field(default_factory=list)

    def add(self, kind: CauseKind, time_ns: float, step: int | None = None, is_estimated: bool = False) -> None:
        if time_ns > 0:
            part = self.parts[kind]
            part.time_ns += time_ns
            part.is_estimated |= is_estimated
            if step is not None:
                part.steps.add(step)


class Causes:
    def __init__(self, serving: Serving, compiles: Sequence[LateCompile]) -> None:
        self._serving = serving
        timed = [
            ((late.start_ns, late.start_ns + late.wall_ns), late) for late in compiles if late.start_ns is not None
        ]
        self._compiles = sorted(timed, key=lambda pair: pair[0])
        self._compiling_ns: Counter[int] = Counter()  # by step
        for since_ns, until_ns in _joined([times for times, _ in self._compiles]):
            for at in serving.steps_between(since_ns, until_ns):
                self._compiling_ns[at] += self._overlap(at, since_ns, until_ns)
        self._usual = UsualSteps(serving, set(self._compiling_ns))

    def account_of(self, request: Request) -> Account:
        account, end_ns = Account(), self._serving.end_of(request)
        met = [(times, late) for times, late in self._compiles if times[0] < end_ns and times[1] > request.start_ns]
        account.compiles = [late for _, late in met]
        compiling = _joined([times for times, _ in met])
        decoding = self._serving.decoding_steps(request)
        for state, (since_ns, until_ns) in self._states(request, end_ns):
            free = list(_without(compiling, since_ns, until_ns))
            account.add("compile", until_ns - since_ns - sum(end - start for start, end in free))
            for times in free:
                if state == "running":
                    self._add_running(account, request, decoding, *times)
                else:
                    self._add_waiting(account, state, *times)
        return account

    def _states(
        self, request: Request, end_ns: int
    ) -> Iterator[tuple[Literal["queue", "preemption", "running"], _Times]]:
        yield "queue", (request.start_ns, end_ns if request.admitted_ns is None else request.admitted_ns)
        for times in self._serving.running_times(request):
            yield "running", times
        for preemption in request.preemptions:
            yield "preemption", (preemption.start_ns, preemption.resumed_ns or max(end_ns, preemption.start_ns))

    def _add_waiting(self, account: Account, kind: CauseKind, since_ns: int, until_ns: int) -> None:
        account.add(kind, until_ns - since_ns)
        for at in self._serving.steps_between(since_ns, until_ns):
            if at in self._serving.prompts:
                account.parts[kind].add_prompts(at, self._serving.prompts[at], self._overlap(at, since_ns, until_ns))

    def _add_running(
        self, account: Account, request: Request, decoding: list[range], since_ns: int, until_ns: int
    ) -> None:
        serving = self._serving
        known_since_ns = min(max(since_ns, serving.whole_since_ns), until_ns)
        known_until_ns = until_ns if serving.holds_end_of(request) else min(until_ns, serving.last_end_ns)
        known_until_ns = max(known_until_ns, known_since_ns)
        between_steps_ns = known_until_ns - known_since_ns
        account.add("unknown", until_ns - since_ns - between_steps_ns)
        for at in serving.steps_between(known_since_ns, known_until_ns):
            time_ns = self._overlap(at, known_since_ns, known_until_ns)
            between_steps_ns -= time_ns
            if time_ns > 0:
                self._add_step(account, request, at, time_ns, any(at in stretch for stretch in decoding))
        account.add("host", between_steps_ns)

    def _add_step(self, account: Account, request: Request, at: int, time_ns: float, is_decoding: bool) -> None:
        step, prompts = self._serving.steps[at], self._serving.prompts.get(at, [])
        whole_ns = max(self._serving.length_of(at) - self._compiling_ns[at], 1)
        parts = self._slowing(step, whole_ns)
        work_ns = whole_ns - sum(parts.values())
        own = next((prompt for prompt in prompts if prompt.request.number == request.number), None)
        if step.batch.phase in ("prefill", "mixed") or own:
            kind, own_ns = self._own_part(step, prompts, own, is_decoding, work_ns)
            parts[kind], parts["other_prompts"] = own_ns, work_ns - own_ns
        else:
            own_ns = work_ns
            if step.in_graphs is False:
                own_ns = min(self._usual.decoding(step, step.batch.requests or 1, True) or work_ns, work_ns)
            # Until its prompt is done, a step that only decodes is one that it had to sit out.
            parts["decode" if is_decoding else "prefill"], parts["eager"] = own_ns, work_ns - own_ns
        # A request may have waited for only a part of the step, and then has that part of each of its causes.
        scale, is_divided = time_ns / whole_ns, sum(part_ns > 0 for part_ns in parts.values()) > 1
        for kind, part_ns in parts.items():
            account.add(kind, scale * part_ns, at, is_divided)
        others = [prompt for prompt in prompts if prompt is not own]
        if others and parts.get("other_prompts", 0) > 0:
            account.parts["other_prompts"].add_prompts(at, others, scale * parts["other_prompts"])

    def _slowing(self, step: HeldStep, length_ns: float) -> dict[CauseKind, float]:
        """The time of a step that is not its work's."""
        usual_ns = self._usual.at_most(step)
        if usual_ns is None or length_ns <= usual_ns:
            return {}
        probe_ns = min(length_ns - usual_ns, self._usual.most_for_observing_ns) if step.was_observed else 0
        left_ns = length_ns - usual_ns - probe_ns
        return {"probe": probe_ns, "stall": left_ns if left_ns >= max(_STALL * usual_ns, _SHORTEST_STALL_NS) else 0}

    def _own_part(
        self, step: HeldStep, prompts: list[Prompt], own: Prompt | None, is_decoding: bool, work_ns: float
    ) -> tuple[CauseKind, float]:
        """Of a step that runs prompts. The rest is the other prompts'."""
        if own:
            own_ns = work_ns * own.tokens / sum(prompt.tokens for prompt in prompts)
            return "preemption" if own.is_repeated else "prefill", own_ns if len(prompts) > 1 else work_ns
        if step.batch.phase == "prefill" or not is_decoding:
            return "decode", 0
        decoders = max((step.batch.requests or 1) - len(prompts), 1)
        usual_ns = self._usual.decoding(step, decoders, True) or self._usual.decoding(step, decoders, False)
        return "decode", min(usual_ns or work_ns * decoders / (step.batch.tokens or 1), work_ns)

    def _overlap(self, at: int, since_ns: int, until_ns: int) -> int:
        return max(min(self._serving.ends[at], until_ns) - max(self._serving.starts[at], since_ns), 0)


def _joined(in_order: list[_Times]) -> list[_Times]:
    """A kernel can be built inside a compile."""
    joined: list[_Times] = []
    for since_ns, until_ns in in_order:
        if joined and since_ns <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], until_ns))
        else:
            joined.append((since_ns, until_ns))
    return joined


def _without(taken: list[_Times], since_ns: int, until_ns: int) -> Iterator[_Times]:
    for start_ns, end_ns in taken:
        if since_ns < min(start_ns, until_ns):
            yield since_ns, min(start_ns, until_ns)
        since_ns = max(since_ns, end_ns)
    if since_ns < until_ns:
        yield since_ns, until_ns
