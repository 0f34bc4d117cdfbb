"""Builds the result of `explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ledgerprobe.analysis.explain.launches import in_layers
from ledgerprobe.analysis.explain.steps import ShownStep, first_step_with, phases_by_use, shown_step, without_a_step
from ledgerprobe.analysis.report.kernel_names import readable_symbol
from ledgerprobe.analysis.report.layout import run_warnings
from ledgerprobe.analysis.report.rank_result import worker_of
from ledgerprobe.analysis.results.explain import ExplainedStep, ExplainResult, LayersResult, StepLaunchesResult
from ledgerprobe.errors import InputError
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.ledger import Ledger, RunLedgers
from ledgerprobe.ledger.steps import HeldStep
from ledgerprobe.store.windows import TimeAxis, moment, seconds

_SHOWN_TO_NS = 500_000  # `report --by step` rounds a step's start to the millisecond.


@dataclass(frozen=True)
class Question:
    """What is None is left open."""

    layer: int | None = None
    term: str | None = None
    kernel: str | None = None
    phase: str | None = None
    rank: int | None = None
    batch: int | None = None
    step: str | None = None  # a time, as users write it

    @property
    def names_launches(self) -> bool:
        return (self.layer, self.term, self.kernel) != (None, None, None)

    def wants(self, entry: Entry, rank: Ledger) -> bool:
        if self.layer not in (None, entry.layer) or (self.term and self.term not in entry.terms):
            return False
        if not self.kernel:
            return True
        names = [entry.name, *map(readable_symbol, (entry.name, *rank.symbols.get(entry.name, ())))]
        return any(self.kernel.lower() in name.lower() for name in names)

    def in_words(self) -> str:
        words = "launch"
        if self.term:
            words += f" of {self.term}"
        if self.kernel:
            words += f" with {self.kernel!r} in its name"
        if self.layer is not None:
            words += f" in layer {self.layer}"
        if self.step:
            return f"{words} in the step at {self.step}"
        if self.phase or self.batch:
            words += f" in a {self.phase} step" if self.phase else " in a step"
        return f"{words} of {self.batch} requests" if self.batch else words


def explain_result(run: RunLedgers, question: Question, fold: bool) -> ExplainResult:
    """Of the first rank that has such a launch, since a pipeline's stage holds only some of the layers."""
    ranks = [rank for rank in run.ranks if question.rank in (None, rank.rank)]
    if not ranks:
        raise InputError(f"{run.path}: has no rank {question.rank}")
    for rank in ranks:
        step = _step_at(run, rank, question.step) if question.step else _usual_step(rank, question)
        entries = [entry for entry in step.entries if question.wants(entry, rank)] if step else []
        if step and entries:
            shown = step_launches(run.axis, rank, step._replace(entries=entries), fold)
            if len(ranks) > 1:
                shown.notes.append(f"This is rank {rank.rank}, of {len(ranks)}. --rank N shows another.")
            failed = [check.in_words for check in rank.checks if not check.holds and check.phase == step.phase]
            return ExplainResult(worker_of(rank), shown, [*run_warnings(run), *rank.warnings, *failed])
    raise InputError(f"{run.path}: has no {question.in_words()}")


def step_launches(axis: TimeAxis | None, rank: Ledger, step: ShownStep, fold: bool) -> StepLaunchesResult:
    parts, described = in_layers(step.entries, fold), None
    if step.held and step.batch:
        batch, start_ns = step.batch, _start_ns(axis, rank, step.held)
        described = ExplainedStep(start_ns, batch.tokens, batch.padded_tokens, batch.requests, batch.context_tokens)
    return StepLaunchesResult(step.phase, described, parts, list(_notes(rank, step, parts)))


def _start_ns(axis: TimeAxis | None, rank: Ledger, step: HeldStep) -> int:
    return axis.time_of(rank.worker, step.start_ns) if axis else step.start_ns


def _usual_step(rank: Ledger, question: Question) -> ShownStep | None:
    """The commonest kind of step that has such a launch."""
    held = rank.timeline.held_steps() if rank.timeline else []
    for phase in phases_by_use(rank):
        in_phase = (entry for entry in rank.entries if entry.phase == phase)
        if question.phase not in (None, phase) or not any(question.wants(entry, rank) for entry in in_phase):
            continue
        steps = [step for step in held if step.batch.phase == phase and question.batch in (None, step.batch.requests)]
        found = first_step_with(rank, steps, lambda entry: question.wants(entry, rank)) if steps else None
        if found or question.batch is None:
            return found or without_a_step(rank, phase)
    return None


def _step_at(run: RunLedgers, rank: Ledger, time: str) -> ShownStep:
    """Of the steps that `report --by step` would list at that time, the slowest. Else the one that was running."""
    held = rank.timeline.held_steps() if rank.timeline else []
    if not (held and run.axis):
        raise InputError(f"{run.path}: has no steps in time, as a plan or a summary has none")
    time_ns = moment(time, run.axis)
    starts = [(_start_ns(run.axis, rank, step), step) for step in held]
    steps = [step for start_ns, step in starts if abs(start_ns - time_ns) <= _SHOWN_TO_NS]
    steps = steps or [step for start_ns, step in starts if 0 <= time_ns - start_ns < (step.wall_ns or 0)]
    if not steps:
        nearest_ns = min((start_ns for start_ns, _ in starts), key=lambda start_ns: abs(start_ns - time_ns))
        raise InputError(f"--step {time}: the run holds no step at that time; the nearest is at {seconds(nearest_ns)}")
    return shown_step(rank, max(steps, key=lambda step: step.device_ns or step.wall_ns or 0))


def _notes(rank: Ledger, step: ShownStep, parts: Sequence[LayersResult]) -> Iterator[str]:
    """What is missing from these launches, and why."""
    launches = [launch for part in parts for launch in part.launches]
    if rank.timeline is None:
        yield "These launches are a plan's. It has no operands, kernels or call sites."
    elif step.held is None:
        amount = "the mean step's" if rank.phases[step.phase].steps else "those of the whole recording"
        yield f"No whole step with these launches was found, so the figures are {amount}."
    if rank.timeline and rank.worker.source:
        yield "A recording has no modules or call sites, and has operands only where the profiler recorded shapes."
    elif step.held and not any(launch.detail.site for launch in launches):
        yield "These launches have no call sites. A run of an earlier release has none."
    is_sampled = any("sampled" in launch.by_layer[0].basis.values() for launch in launches)
    if step.held and is_sampled:
        yield "The probe did not observe this step, so the work outside the model's passes is an earlier step's."
