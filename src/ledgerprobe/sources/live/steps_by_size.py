"""Puts the programs that a live run observed through a step of any size."""

from collections import Counter
from collections.abc import Mapping

from ledgerprobe.ledger.entries import grow
from ledgerprobe.ledger.figures import Entry, group
from ledgerprobe.ledger.steps import PhaseSteps, Shape, StepSize
from ledgerprobe.sources.live.counting import LaunchCounter
from ledgerprobe.sources.live.drafts_by_size import contexts_of, drafts_at
from ledgerprobe.sources.live.sampled.any_size import ALL_STEPS, AnySize
from ledgerprobe.sources.live.sampled.work import SampledWork
from ledgerprobe.store.records.program import Segment, SegmentPath
from ledgerprobe.store.records.step import NO_WINDOW, Phase, Step
from ledgerprobe.store.records.totals import Tally

_AFTER_FORWARD: tuple[Segment, ...] = ("head", "sampler")


def _has_step_size(tally: Tally) -> bool:
    return len(tally.size) == 2 and tally.size[1] == tally.requests


def graph_setting(settings: Mapping[str, str], name: str, phase: Phase) -> str:
    """An engine may have graphs of other sizes for steps with a prompt in them."""
    return settings.get(name if phase == "decode" else f"prefill_{name}", settings.get(name, ""))


class LiveSteps(PhaseSteps):
    def __init__(self, counter: LaunchCounter, sampled: SampledWork, phase: Phase) -> None:
        self._counter, self._log, self._phase, self._sampled_work = counter, counter.log, phase, sampled
        self._runs = [
            (self._log.paths[path], observation, tally)
            for (in_phase, path, observation), tally in self._log.runs.items()
            if in_phase == phase
        ]

    @property
    def _sampled(self) -> AnySize:
        return self._sampled_work.any_size(self._phase)

    def usual_sizes(self) -> Counter[StepSize]:
        """Steps are tallied by their padded tokens, but a graph's observations know the real ones."""
        seen, sums = set[int](), self._log.phases[self._phase]
        for path, observation, tally in self._runs:
            if path.segment == "forward" and not path.replays:
                seen |= tally.by_tokens.keys()
            elif path.segment == "forward" and observation is not None:
                seen.add(self._log.observations[observation].size[0])
        context, is_decode = sums.context_tokens[NO_WINDOW] // sums.requests, self._phase == "decode"
        return Counter(StepSize(n, n, context) if is_decode else StepSize(1, n, n) for n in seen or sums.by_tokens)

    def paths(self, segment: Segment) -> Counter[str]:
        """Those with sizes of their own, such as admitting a request, follow the traffic and are left out."""
        counts = self._sampled.paths(segment)
        for path, _, tally in self._runs:
            if path.segment == segment and (_has_step_size(tally) or segment == "forward"):
                counts[path.variant] += tally.count
        return counts

    def segment_at(self, size: StepSize, segment: Segment, path: str) -> tuple[list[Entry], bool]:
        if path in self._sampled.paths(segment):
            return self._sampled_at(segment, path, size.requests, size.context or 1)
        taken, tally = self._run_at(size.requests, size.context or 1, segment, path)
        is_exact = self._counter.fit_covers(taken, tally)
        seen = None if is_exact or segment != "forward" else self._counter.observation_at(taken, tally)
        return list(self._counter.entries_of(self._phase, taken, tally, seen)), is_exact or seen is not None

    def whole_step(self, shape: Shape) -> list[Entry]:
        """The forward pass follows its fit, as does the head where that is exact, and sampled work its mean step.

        Any other run that the steps list is the average over those that were served, and grows with the requests.
        """
        sums, size = self._log.phases[self._phase], StepSize(shape.batch, 0, shape.context)
        fitted = {segment: entries for segment in _AFTER_FORWARD if (entries := self._if_exact(size, segment))}
        drafts = drafts_at(self._counter, shape, round(sums.tokens / sums.requests))
        growth = shape.batch * sums.count / sums.requests
        around: dict[bool, list[Entry]] = {False: [], True: []}
        for path, observation, tally in self._runs:
            is_fitted = path.segment == "forward" or (path.segment in fitted and _has_step_size(tally))
            if not (is_fitted or (path.segment == "draft" and drafts)):
                is_for_one_request = path.variant.split(" ")[0] == "admit"
                around[is_for_one_request] += self._counter.entries_of(self._phase, path, tally, observation)
        step = []
        for is_for_one_request, entries in around.items():
            for place, summed in group(entries, lambda entry: entry[:6]).items():
                figures = summed.times((growth if is_for_one_request else 1) / sums.count)
                for column in ("activation_bytes", "flops"):
                    grow(figures, column, 1 if is_for_one_request else growth)
                step.append(Entry(*place, figures))
        for usual, _ in self.paths("forward").most_common(1):
            step += self.segment_at(size, "forward", usual)[0]
        for segment in self._sampled.segments:
            step += self._sampled_at(segment, ALL_STEPS, shape.batch, shape.context)[0]
        return step + drafts + [entry for entries in fitted.values() for entry in entries]

    def _sampled_at(self, segment: Segment, path: str, requests: int, context: int) -> tuple[list[Entry], bool]:
        sums = self._log.phases[self._phase]
        # A decoding request has more than one token where drafts are verified.
        each = sums.tokens / sums.requests if self._phase == "decode" else context
        return self._sampled.entries(segment, path, requests, round(requests * each))

    def _if_exact(self, size: StepSize, segment: Segment) -> list[Entry]:
        """Empty unless every step took one path through the segment, and its fit covers this size."""
        paths = self.paths(segment)
        if ALL_STEPS in paths or list(paths.values()) != [self._log.phases[self._phase].count]:
            return []
        entries, is_exact = self.segment_at(size, segment, next(iter(paths)))
        return entries if is_exact else []

    def _run_at(self, requests: int, context: int, segment: Segment, variant: str) -> tuple[SegmentPath, Tally]:
        log, added = self._log, 1 if self._phase == "decode" else context
        tokens = added * requests
        contexts = contexts_of(log.model, requests, added, context)
        ones = (tokens == 1, requests == 1)
        alike = [path for path in log.paths.values() if (path.segment, path.variant) == (segment, variant)]
        if served := {path.padded_tokens for path in alike if path.padded_tokens}:
            # A graph serves every batch up to its own size, and the engine takes the smallest that fits.
            stated = graph_setting(log.startup.settings if log.startup else {}, "cudagraph_capture_sizes", self._phase)
            captured = {int(size) for size in stated.strip("[]").split(", ") if size.isdecimal()}
            padded = min((size for size in served | captured if size >= tokens), default=tokens)
            fitting = (path for path in alike if path.padded_tokens == padded)
            unserved = SegmentPath(-1, segment, variant, *ones, padded_tokens=padded)
            path = min(fitting, key=lambda each: (each.one_token, each.one_request) != ones, default=unserved)
        else:
            matching = (path for path in alike if (path.one_token, path.one_request) == ones)
            path = next(matching, SegmentPath(-1, segment, variant, *ones))
        # A plain PyTorch model's forward is also fitted on its cached tokens.
        lengths = (len(o.size) for o in log.fitted_observations if log.paths[o.key].segment == segment == "forward")
        size = (tokens, requests, (context - added) * requests)[: next(lengths, 2)]
        step = Step(0, 0, self._phase, tokens, path.padded_tokens or tokens, requests, contexts, ())
        return path, Tally.of([step], [size])
