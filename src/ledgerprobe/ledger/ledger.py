"""What every source gives the rest of the program. A field that the source does not know is None."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.ledger.checks import Check
from ledgerprobe.ledger.compile_cache import CacheVerdict
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.requests import Requests
from ledgerprobe.ledger.steps import PhaseDetails, PhaseSteps, PhaseSums, Shape, Timeline
from ledgerprobe.model.architecture import Architecture
from ledgerprobe.store.records.model import ExpertLayer, Worker
from ledgerprobe.store.records.overhead import Overhead
from ledgerprobe.store.records.program import CapturedGraph
from ledgerprobe.store.records.startup import LateCompile, Startup
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.windows import TimeAxis

PACKED = "packed"  # several numbers to an element, as with 4-bit weights


class KernelUse(NamedTuple):
    name: str
    code: str | None
    dtypes: tuple[str, ...]
    terms: tuple[str, ...]


class Memory(NamedTuple):
    weight_bytes: int
    cache_bytes_per_request: int | None


class NumberFormats(NamedTuple):
    """Such as "16-bit". None is unknown."""

    activations: str | None = None
    mlp_weights: str | None = None
    kv_cache: str | None = None


def format_of_size(element_bytes: float) -> str:
    """A block's scales are left out."""
    return f"{8 * int(element_bytes)}-bit" if element_bytes >= 1 else PACKED


class Summary(NamedTuple):
    """All the launches of a recording that keeps only totals."""

    entries: list[Entry]
    steps: int | None


@dataclass
class LayerWeights:
    layer: int
    parameter_bytes: int = 0
    seen_bytes: int = 0
    unseen: list[str] = field(default_factory=list)

    @property
    def share(self) -> float:
        return self.seen_bytes / self.parameter_bytes


@dataclass(frozen=True)
class ModelTraits:
    """What is known of the model, from its config or from its tensors."""

    formats: NumberFormats = field(default_factory=NumberFormats)
    element_bytes: float | None = None  # of an activation
    experts: ExpertLayer | None = None  # the first layer that has any, as this rank holds it
    norm_names: Counter[str] = field(default_factory=Counter)  # names that may tell which norm it has, with their votes
    activation_name: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class RankFacts:
    """Who ran, and what its start fixed. These need no sum over the steps, so a growing run can be asked often."""

    rank: int  # This is the worker's, unless another engine runs beside it with that number.
    life: int
    worker: Worker
    model_name: str
    startup: Startup | None
    cache: CacheVerdict
    settings: dict[str, str]
    kernels: Counter[KernelUse]  # the most launches of each kernel in one forward pass
    fingerprint: str | None
    timeline: Timeline | None = None  # A plan has none.
    layers_started: int | None = None  # where the engine had only so many, and the ledger is scaled from them
    late_compiles: Sequence[LateCompile] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Ledger(RankFacts):
    """One rank's. Ranks that did the same work share their `entries`, so nothing may change those."""

    entries: Sequence[Entry]
    launch_unit: str  # what one launch is, such as "device kernels"
    phases: dict[Phase, PhaseSums]
    details: dict[Phase, PhaseDetails]
    warnings: list[str]
    traits: ModelTraits
    at: Callable[[Shape], list[Entry]]  # a whole step of any size, as this engine would run it
    memory: Callable[[int], Memory | None]  # at a context length
    steps_by_size: Mapping[Phase, PhaseSteps]

    checks: Sequence[Check] = ()  # A prediction has none.
    model: Architecture | None = None  # by a config
    ranks: int | None = None  # that the engine had
    layers_found: int | None = None  # where layers had to be found among the launches, for want of their names
    weights_seen: list[LayerWeights] | None = None
    symbols: Mapping[str, list[str]] = field(default_factory=dict)  # the whole names of each launch's kernels
    kernel_rules: str = ""  # the user's own, as TOML
    summary: Summary | None = None
    unplaced: str | None = None  # which steps lack kernels that they ran, in words
    requests_admitted: int | None = None
    requests: Requests | None = None  # Only one rank of each replica has them, so a run's ranks list none twice.
    graphs: Sequence[CapturedGraph] | None = None
    timed_steps: int | None = None  # those whose kernels were timed
    timed_starts: Collection[int] = ()  # of those among them that are held whole
    overhead: Overhead | None = None

    def failed_check(self, phase: Phase | None = None) -> Check | None:
        """The first that puts figures in doubt, which nothing may then be built on."""
        failed = [check for check in self.checks if not check.holds and phase in (None, check.phase)]
        doubted = {(e.phase, doubt.check) for e in self.entries for doubt in e.figures.doubts} if failed else set()
        return next((check for check in failed if (check.phase, check.name) in doubted), None)


@dataclass(frozen=True)
class RunLedgers:
    """The ledgers of the ranks that ran together."""

    path: Path  # as the user named it
    ranks: list[Ledger]
    life: int
    lives: int
    axis: TimeAxis | None
    unreadable_files: list[Path]
