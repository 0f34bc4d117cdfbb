"""Holds the probe to its limit when batches change too often to follow every step, by only glancing at some.

A glance keeps a step's times and sizes, which stay exact. Its passes are taken from a like step, and read as estimated.
"""

import random

from ledgerprobe.ledger.step import Phase, SegmentRun, StepTemplate
from ledgerprobe.probe.steps.segment_runs import Passes

Shape = tuple[Phase, int, int]  # tokens and requests
_Kind = tuple[Phase, bool, bool, int]  # one token, one request, and the size of the forward's graph or 0

_MEAN_SPELL_NS = 2 * 10**9
_STEPS_BETWEEN_SPELLS = 2  # the fewest that can lead to a repeat
_SPELLS_A_PATTERN = 8  # a new one costs the writer 50 µs for each shape


class Glances:
    def __init__(self, passes: Passes) -> None:
        self.predicted: dict[Shape, StepTemplate] = {}
        self.followed: dict[_Kind, StepTemplate] = {}  # the latest of each kind
        self._passes = passes
        self._patterns: dict[_Kind, StepTemplate] = {}
        self._steps_over_limit = self._spells = 0
        self._random = random.Random()  # the global generator is the engine's

    def begin_spell(self, now_ns: int) -> int:
        """After a step that went over the limit: until when to glance, or 0 for not yet."""
        self._steps_over_limit += 1
        if self._steps_over_limit < _STEPS_BETWEEN_SPELLS:
            return 0
        self._steps_over_limit, self._spells = 0, self._spells + 1
        if self._spells % _SPELLS_A_PATTERN == 0 or self.followed.keys() - self._patterns.keys():
            # Keys are made on this thread, so that they are written before the steps that name them.
            fresh = {kind: self._passes.as_estimates(outline) for kind, outline in self.followed.items()}
            self._patterns, self.followed, self.predicted = self._patterns | fresh, {}, {}
        # A fixed length could fall in step with the workload.
        return now_ns + int(_MEAN_SPELL_NS * self._random.uniform(0.5, 1.5))

    def predict(self, shape: Shape) -> StepTemplate:
        """On the writer's thread."""
        phase, tokens, requests = shape

        def unlikeness(kind: _Kind) -> tuple[int, ...]:
            its_phase, one_token, one_request, graph = kind
            # Engines take the smallest graph that has room, and run eagerly beyond the largest.
            room = (0, graph) if graph >= tokens else (1, -graph) if not graph else (2, -graph)
            return its_phase != phase, one_token != (tokens == 1), *room, one_request != (requests == 1)

        patterns = self._patterns
        like = patterns[kind := min(patterns, key=unlikeness)]
        its_size, size = (like.tokens, like.requests), (tokens, requests)
        passes = [
            SegmentRun(each.key, size) if isinstance(each, SegmentRun) and each.size == its_size else each
            for each in like.passes
        ]
        outline = StepTemplate(phase, tokens, max(kind[3], tokens), requests, like.windows, tuple(passes))
        self.predicted[shape] = outline
        return outline
