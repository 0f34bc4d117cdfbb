"""One copy of a model as it is served, which can be put through a step of any size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ledgerprobe.analysis.capacity.demands import EngineTraits
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.step_time import StageTime, StageWork, stage_time
from ledgerprobe.analysis.results import budget as results
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.steps import Shape
from ledgerprobe.store.records.step import Phase


class Speculation(NamedTuple):
    draft_tokens: int = 0  # that a step checks for each request
    acceptance: float = 0  # the chance that one is right, if those before it were
    draft_layers: int = 1  # like the model's last; 0 for a drafter that needs no GPU

    @property
    def tokens_per_step(self) -> float:
        """That a request gains, on average."""
        return sum(self.acceptance**position for position in range(self.draft_tokens + 1))

    def as_result(self) -> results.Speculation | None:
        return results.Speculation(*self[:2], self.tokens_per_step) if self.draft_tokens else None

    def tokens_in(self, shape: Shape) -> int:
        """That go through the model."""
        return shape.batch * (1 + self.draft_tokens if shape.phase == "decode" else shape.context)


class Replica(Protocol):
    """A batch is that of one attention group, and of one of the steps that a pipeline has in flight."""

    traits: EngineTraits
    speculation: Speculation
    longest_context: int | None
    work: Callable[[Shape], Sequence[StageWork]]  # It has each stage's, or none where the layers' bytes are unknown.

    def entries(self, shape: Shape) -> list[Entry]:
        """Every launch of one rank."""

    def fit(self, batch: int, context: int, machine: Machine) -> results.Memory: ...

    def calibration(self, phase: Phase, machine: Machine) -> results.Calibration | None:
        return None

    def step_time(self, shape: Shape, machine: Machine, calibrates: bool = True) -> StageTime:
        """That of the slowest stage."""
        calibration = self.calibration(shape.phase, machine) if calibrates else None
        distinct = {id(work): work for work in self.work(shape)}.values()
        return max((stage_time(work, machine, calibration) for work in distinct), key=lambda time: time.ns)

    def warnings_at(self, context: int) -> list[str]:
        longest = self.longest_context
        return [f"a context of {context:,} is beyond the limit of {longest:,}"] if longest and context > longest else []
