"""Whatever the hooks say, a replay that reads the layers' weights is a pass of the model."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import TYPE_CHECKING

from ledgerprobe.probe.cuda.graph_passes import GraphPass
from ledgerprobe.probe.cuda.graphs import ObservedGraph
from ledgerprobe.probe.steps.segment_runs import SegmentRuns

if TYPE_CHECKING:
    from ledgerprobe.probe.api import Probe


class ReplayedPasses:
    def __init__(self, probe: "Probe", runs: SegmentRuns) -> None:
        self._probe = probe
        self._runs = runs

    def replay(self, graph: ObservedGraph, replay: Callable[[], None]) -> None:
        """For a graph that is replayed during other work, which goes on afterwards."""
        probe, runs, started_ns = self._probe, self._runs, perf_counter_ns()
        interrupted, is_between_steps, found = runs.other_work, runs.is_between_steps, None
        try:
            found = graph.model_pass if probe.active else None
            if found:
                self._begin(graph, found)
        except Exception as error:
            probe.turn_off(error)
        probe.hooks.spent_ns += perf_counter_ns() - started_ns
        replay()
        if found and interrupted:
            started_ns = perf_counter_ns()
            if is_between_steps:
                probe.end_step()
                probe.between_steps()
            else:
                probe.segment(interrupted, None)
            probe.hooks.spent_ns += perf_counter_ns() - started_ns

    def _begin(self, graph: ObservedGraph, found: GraphPass) -> None:
        runs = self._runs
        is_draft = "draft" in (found.segment, runs.other_work)
        if runs.is_between_steps:  # no hook told of this step, so its requests are unknown
            self._probe.begin_step("unknown", (), [0])
        tokens, padded_tokens, requests = runs.sizes
        if is_draft:
            runs.begin_segment("draft", (runs.phase, graph), (found.tokens or padded_tokens, requests, tokens))
        elif found.segment == "encoder":
            runs.begin_segment("encoder", (graph,), (found.tokens or 1,))
        else:
            runs.pad_to(found.tokens or 0)
            runs.begin_segment("forward", (runs.phase, graph), None)
