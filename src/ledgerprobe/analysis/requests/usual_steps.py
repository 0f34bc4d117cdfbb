"""How long a rank's steps take when nothing slows them."""

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from ledgerprobe.analysis.requests.serving import Serving
from ledgerprobe.ledger.steps import HeldStep

_OBSERVING_VARIES = 3  # times its median


class _Kind(NamedTuple):
    """The sizes are powers of two."""

    only_decodes: bool
    in_graphs: bool
    size: int  # of its requests if it only decodes, and else of its tokens
    attention: int  # of its query-key pairs


class UsualSteps:
    """Medians of the steps that the probe did not observe. Each is None if the run has no step to compare."""

    def __init__(self, serving: Serving, with_compiles: set[int]) -> None:
        times: dict[_Kind, list[int]] = defaultdict(list)
        observed: list[int] = []
        for at, step in enumerate(serving.steps):
            if at not in with_compiles:
                (observed if step.was_observed else times[_kind_of(step)]).append(at)
        self._medians = {kind: median(map(serving.length_of, places)) for kind, places in times.items()}
        self._at_most: dict[_Kind, float | None] = {}
        self._decoding: dict[_Kind, float | None] = {}
        added = []
        for at in observed:
            usual_ns = self.at_most(serving.steps[at])
            if usual_ns:
                added.append(max(serving.length_of(at) - usual_ns, 0))
        self.most_for_observing_ns = _OBSERVING_VARIES * median(added) if added else 0

    def at_most(self, step: HeldStep) -> float | None:
        """Of steps like this one, or else of the quickest kind that is larger."""
        own = _kind_of(step)
        if own not in self._at_most:
            larger = [
                time_ns
                for kind, time_ns in self._medians.items()
                if kind[:2] == own[:2] and kind.size >= own.size and kind.attention >= own.attention
            ]
            self._at_most[own] = self._medians.get(own) or min(larger, default=None)
        return self._at_most[own]

    def decoding(self, step: HeldStep, requests: int, in_graphs: bool) -> float | None:
        """Of the nearest kind that only decodes, for so many requests and the context of this step."""
        own = _Kind(True, in_graphs, requests.bit_length(), (step.batch.context_tokens or 0).bit_length())
        if own not in self._decoding:
            kinds = [kind for kind in self._medians if kind[:2] == own[:2]]
            kinds.sort(key=lambda kind: (abs(kind.size - own.size), abs(kind.attention - own.attention)))
            self._decoding[own] = self._medians[kinds[0]] if kinds else None
        return self._decoding[own]


def _kind_of(step: HeldStep) -> _Kind:
    batch, only_decodes = step.batch, step.batch.phase == "decode"
    size = (batch.requests if only_decodes else batch.tokens) or 0
    return _Kind(only_decodes, bool(step.in_graphs), size.bit_length(), (batch.context_pairs or 0).bit_length())
