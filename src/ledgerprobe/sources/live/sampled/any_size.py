"""A phase's sampled work at any size: over all its steps, or over those that launched the same."""

import hashlib
from collections import Counter, defaultdict
from functools import partial

from ledgerprobe.ledger.entries import forget
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.sources.live.sampled.launches import RUNS, SampledLaunches
from ledgerprobe.sources.live.sampled.mean_step import MeanStep, SampledStep
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.step import Phase

ALL_STEPS = "sampled"  # the name of a path; the others have a digest of their launches after it


class AnySize:
    """No adapter names the ways through this work. Steps that launched the same took one way, in any run."""

    def __init__(self, launches: SampledLaunches, steps: list[SampledStep], phase: Phase) -> None:
        self._launches, self._phase = launches, phase
        self._means: dict[tuple[Segment, str], MeanStep] = {}
        self._steps: dict[Segment, dict[str, list[SampledStep]]] = {}  # by path
        labels = launches.labels
        for segment in {labels[label].segment for step in steps for label, _ in step.launches}:
            by_path = self._steps[segment] = defaultdict(list)
            for step in steps:
                own = step._replace(launches=[each for each in step.launches if labels[each[0]].segment == segment])
                names = " ".join(sorted([labels[label].operator for label, _ in own.launches]))
                by_path[f"{ALL_STEPS} {hashlib.sha256(names.encode()).hexdigest()[:12]}"].append(own)
                by_path[ALL_STEPS].append(own)

    @property
    def segments(self) -> list[Segment]:
        return sorted(self._steps)

    def paths(self, segment: Segment) -> Counter[str]:
        """How often each was taken. Two runs that share no other path are compared by `ALL_STEPS`, so it comes last."""
        counts = Counter(
            {path: 1 + sum(step.weight for step in steps) for path, steps in self._steps.get(segment, {}).items()}
        )
        if counts:
            counts[ALL_STEPS] = 1
        return counts

    def entries(self, segment: Segment, path: str, requests: int, tokens: int) -> tuple[list[Entry], bool]:
        """The path's mean step at that size, and whether the samples cover the size."""
        if (segment, path) not in self._means:
            self._means[segment, path] = MeanStep(self._launches, self._steps[segment][path])
        mean, entries = self._means[segment, path], []
        for number, figures in mean.at(requests, tokens):
            label = self._launches.labels[number]
            forget(figures, RUNS)
            describe = partial(self._launches.example_of, number)
            entries.append(Entry(self._phase, segment, None, label.terms, label.name, number, figures, describe))
        return entries, mean.covers(requests, tokens)
