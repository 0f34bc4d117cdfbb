"""One frame of `top`."""

from msgspec import Struct

from ledgerprobe.analysis.results.figures import Row
from ledgerprobe.analysis.results.ranks import Worker
from ledgerprobe.analysis.results.steps import PhaseSums
from ledgerprobe.ledger.compile_cache import State
from ledgerprobe.store.records.step import Phase


class RankActivity(Struct):
    """The rates and means are of the recent steps."""

    rank: int
    state: str
    cache_state: State | None
    steps: int | None
    steps_per_second: float | None
    tokens_per_second: float | None
    batch: float | None
    step_ns: float | None  # It is on the device, as is any rate of bytes.
    host_ns: float | None


class TopResult(Struct):
    ranks: list[RankActivity]
    worker: Worker  # It is that of the rank on show, as is all below.
    depth: int  # A model that is scaled from its first layers has so many.
    warnings: list[str]
    phase: Phase | None
    sums: PhaseSums | None  # It is None until the phase has a step.
    seconds: float | None  # It is None where the figures are the whole run's.
    by: str
    by_term: list[Row]
    by_layer: list[Row]
