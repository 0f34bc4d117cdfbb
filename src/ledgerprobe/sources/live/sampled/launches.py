"""What each sample launched. Steps differ in this work, so launches are matched by name and not by program."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from ledgerprobe.ledger.detail import LaunchDetail
from ledgerprobe.ledger.figures import COLUMNS as LEDGER_COLUMNS
from ledgerprobe.ledger.figures import MEASURED_COLUMNS, Doubt, Figures
from ledgerprobe.ledger.rules.operators import touch
from ledgerprobe.sources.live.balance.steps import more_than_held
from ledgerprobe.sources.live.counting import LaunchCounter
from ledgerprobe.sources.live.details import RunDetails
from ledgerprobe.sources.live.launch_counts import count_of, launch_name
from ledgerprobe.sources.live.launch_figures import LaunchTraits, add_costs, counted
from ledgerprobe.sources.live.pass_sizes import sizes_of
from ledgerprobe.store.records.program import Extent, Observation, Segment
from ledgerprobe.store.records.step import NO_WINDOW
from ledgerprobe.store.records.totals import Tally

RUNS = "runs"  # how often the launch was made, which scales its time; it is no column of the ledger
COUNT_COLUMNS = (RUNS, "kernels", "graph_kernels", "host_launches", "copies")
COLUMNS = (RUNS, *(column for column in LEDGER_COLUMNS if column not in MEASURED_COLUMNS))
Values = tuple[int, ...]  # one for each of those columns, with 0 where the label says that it is unknown


class Label(NamedTuple):
    segment: Segment
    terms: tuple[str, ...]
    name: str
    repeat: int  # how many launches of this name came before it in its segment
    known: tuple[str, ...]
    partial: frozenset[str]
    basis: tuple[tuple[str, str], ...]
    operator: str  # its name without its kernels, which only a timed run knows
    doubts: frozenset[Doubt]

    @property
    def launch(self) -> Hashable:
        """It is equal for labels that differ only in what is known of the launch."""
        return self.segment, self.terms, self.operator, self.repeat

    def figures(self, values: dict[str, int]) -> Figures:
        known = {column: values[column] for column in self.known}
        return Figures(known, dict(self.basis), set(self.partial), doubts=self.doubts)


class SampledLaunches:
    """A long run has thousands of observations, so labels go by number and equal launches are costed once."""

    def __init__(self, counter: LaunchCounter) -> None:
        self.labels: list[Label] = []
        self._counter = counter
        self._examples: list[tuple[int, int]] = []  # for each label, an observation and its launch's index
        self._details: dict[int, RunDetails] = {}
        self._numbers: dict[Label, int] = {}
        self._by_observation: dict[int, list[tuple[int, Values]]] = {}
        self._forms: dict[object, int] = {}
        self._forms_by_program: dict[tuple[int, int], list[tuple[int, bool]]] = {}
        self._costed: dict[object, tuple[int, Values]] = {}

    def of(self, observation: int) -> list[tuple[int, Values]]:
        """Each launch's label and values."""
        if observation not in self._by_observation:
            self._by_observation[observation] = self._work_out(self._counter.log.observations[observation])
        return self._by_observation[observation]

    def detail_of(self, observation: int, index: int) -> LaunchDetail:
        if observation not in self._details:
            seen = self._counter.log.observations[observation]
            path = self._counter.log.paths[seen.key]
            self._details[observation] = self._counter.details_of([seen], path, _one_step(seen), is_observed=True)
        return self._details[observation].of(index)

    def example_of(self, label: int) -> LaunchDetail:
        """From the first step that launched it."""
        observation, index = self._examples[label]
        tokens = self._counter.log.observations[observation].tokens
        return self.detail_of(observation, index)._replace(seen_at_tokens=tokens)

    def _work_out(self, observation: Observation) -> list[tuple[int, Values]]:
        program = self._counter.log.programs[observation.program]
        forms, launches = self._forms_in(observation), []
        for index, extents in enumerate(observation.extents_by_launch(program)):
            form, follows_the_step = forms[index]
            seen = self._counter.device_counts.seen(observation, index, extents)
            identity = (form, extents, follows_the_step and (observation.tokens, observation.requests), seen)
            if identity not in self._costed:
                self._costed[identity] = self._cost(observation, index, extents)
            launches.append(self._costed[identity])
        return launches

    def _forms_in(self, observation: Observation) -> list[tuple[int, bool]]:
        """A number for each launch that is equal in all programs, where only its buffers differ.

        With it, whether the launch's cost depends on the step's size as well as on its operands'.
        """
        identity = (observation.program, observation.key)
        if identity not in self._forms_by_program:
            repeats, forms = Counter[str](), []
            is_draft = self._counter.log.paths[observation.key].segment == "draft"
            for launch in self._counter.log.programs[observation.program].launches:
                operands = tuple([operand._replace(buffer=0) for operand in launch.operands])
                form = (observation.key, launch._replace(operands=operands), repeats[launch.name])
                touches = {touch(launch, operand) for operand in launch.operands}
                follows_the_step = is_draft or not touches.isdisjoint(("tokens", "requests"))
                forms.append((self._forms.setdefault(form, len(self._forms)), follows_the_step))
                repeats[launch.name] += 1
            self._forms_by_program[identity] = forms
        return self._forms_by_program[identity]

    def _cost(self, observation: Observation, index: int, extents: tuple[Extent, ...]) -> tuple[int, Values]:
        program = self._counter.placed(observation)
        launch, step = program.launches[index], _one_step(observation)
        counts = count_of(observation, index, extents, self._counter.log, self._counter.device_counts)
        traits = LaunchTraits.of(program, index, counts)
        figures = counted(traits.counts, True, step)
        sizes = sizes_of(self._counter.log.paths[observation.key], step)
        add_costs(figures, program.cost(index, extents, observation), [True] * 3, traits, sizes)
        if program.segment != "kv_transfer":  # A connector also moves the cache of requests that wait.
            self._hold_against_requests(figures, observation)
        figures.values[RUNS] = 1
        repeat = sum(earlier.name == launch.name for earlier in program.launches[:index])
        label = Label(
            program.segment,
            traits.terms,
            launch_name(launch, observation.nodes_of(index), counts.timed_kernels),
            repeat,
            tuple(figures.values),
            frozenset(figures.partial),
            tuple(figures.basis.items()),
            launch_name(launch, observation.nodes_of(index), None),
            figures.doubts,
        )
        if label not in self._numbers:
            self._numbers[label] = len(self.labels)
            self.labels.append(label)
            self._examples.append((observation.id, index))
        return self._numbers[label], tuple([figures.values.get(column, 0) for column in COLUMNS])

    def _hold_against_requests(self, figures: Figures, observation: Observation) -> None:
        """A sample has no context, so its requests are given the longest that is usual in any phase."""
        log, requests = self._counter.log, observation.requests
        if moved := figures.get("kv_bytes"):
            each = max((sums.context_tokens[NO_WINDOW] / sums.requests for sums in log.phases.values()), default=1)
            if doubt := more_than_held(moved, log.model, each * requests, requests, observation.tokens):
                figures.doubt(doubt)


def _one_step(observation: Observation) -> Tally:
    tokens = observation.tokens
    return Tally(1, tokens, tokens, observation.requests, by_tokens=Counter([tokens]))
