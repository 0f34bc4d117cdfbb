"""One copy of a model as it is served, which can be put through a step of any size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from ledgerprobe.analysis.capacity.demands import EngineTraits
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.memory import MemoryFit
from ledgerprobe.analysis.capacity.step_time import Calibration, StageWork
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

    def entries(self, shape: Shape) -> list[Entry]:
        """Every launch of one rank."""

    def work(self, shape: Shape) -> Sequence[StageWork]:
        """For each stage of the pipeline. It is empty where the layers' bytes are unknown."""

    def fit(self, batch: int, context: int, machine: Machine) -> MemoryFit: ...

    def calibration(self, phase: Phase, machine: Machine) -> Calibration | None:
        return None


def beyond_the_limit(context: int, longest: int | None) -> Iterator[str]:
    if longest and context > longest:
        yield f"a context of {context:,} is beyond the limit of {longest:,}"
