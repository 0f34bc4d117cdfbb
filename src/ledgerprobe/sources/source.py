"""What each kind of source must give, and the part of a ledger that they all fill alike."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from ledgerprobe.ledger.compile_cache import BUILT_IN_ADVANCE, judge_cache
from ledgerprobe.ledger.figures import Doubt, Figures
from ledgerprobe.ledger.ledger import KernelUse, Ledger, ModelTraits, NumberFormats, RankFacts, format_of_size
from ledgerprobe.ledger.steps import PhaseSums
from ledgerprobe.model.architecture import Architecture
from ledgerprobe.sources.fingerprint import fingerprint
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.step import Phase

_ACTIVATION = re.compile(r"'(?:hidden_act|hidden_activation|activation_function)': '([\w-]+)'")


class RepeatedLaunch(NamedTuple):
    """A launch that costs the same in each of these layers."""

    phase: Phase
    terms: tuple[str, ...]
    layers: tuple[int | None, ...]
    figures: Figures


class Source(Protocol):
    """Reads one rank's log."""

    def facts(self) -> RankFacts: ...

    def phases(self) -> dict[Phase, PhaseSums]:
        """They are in the order of `PHASES`."""

    def ledger(self, shared: dict[Hashable, Any]) -> Ledger:
        """`shared` is common to a run's ranks, so that work which they have in common is done once."""

    def parts(self) -> dict[Hashable, tuple[int, object]]:
        """For following a run that grows: each part's count of steps, and what else its figures depend on."""
        return {None: (1, self)}

    def checked_in(self, sums: PhaseSums) -> list[str]:
        """The checks that a phase could fail."""
        return []

    def doubt_of(self, sums: PhaseSums, whole: Figures) -> Doubt | None:
        """What only the sum over a phase shows."""
        return None

    def launches_in(self, part: Any) -> Iterable[RepeatedLaunch]:
        for entry in self.ledger({}).entries:
            yield RepeatedLaunch(entry.phase, entry.terms, (entry.layer,), entry.figures)


def facts_of(log: RankLog, kernels: Counter[KernelUse]) -> RankFacts:
    is_built = log.plan is not None and log.plan.arguments is None
    return RankFacts(
        rank=log.rank,
        life=log.life,
        worker=log.worker,
        model_name=log.worker.model,
        startup=log.startup,
        cache=BUILT_IN_ADVANCE if is_built else judge_cache(log.startup),
        settings=log.startup.settings if log.startup else {},
        kernels=kernels,
        fingerprint=fingerprint(kernels, log),
    )


def configured_traits(log: RankLog, model: Architecture | None) -> ModelTraits:
    named = _ACTIVATION.search(str([log.assumptions.config, log.plan and log.plan.config]))
    activation = named[1] if named else None
    if model is None:
        return ModelTraits(activation_name=activation)
    sizes = (model.activation_bytes, model.mlp_weight_bytes, model.kv_bytes)
    return ModelTraits(
        formats=NumberFormats(*map(format_of_size, sizes)),
        element_bytes=model.activation_bytes,
        norm_names=Counter(["LayerNorm" if model.layer_norm else "RMSNorm"]),
        activation_name=activation,
    )


def imported_ranks(log: RankLog, model: Architecture | None) -> int | None:
    """A file that does not say how many ranks there were reads as one."""
    if model:
        return max(log.worker.world_size, model.ranks)
    return log.worker.world_size if log.worker.world_size > 1 else None


def log_warnings(log: RankLog, has_phases: bool) -> Iterator[str]:
    yield from log.warnings
    if log.rank != log.worker.rank:
        yield f"this is a second engine in the same run; its own rank is {log.worker.rank}"
    if not has_phases:
        yield "the engine ran no step"
    timed = sum(times.total() for times in log.step_ns.values())
    if timed < log.step_count:
        yield f"percentiles are of the last {timed:,} steps, as release 0.1.0 kept no times of the others"
    if not log.closed:
        fate = "was killed" if log.has_ended else "is still running or was killed"
        yield f"the engine {fate}, so its last moments may be missing"
    if log.damaged_records:
        yield f"damaged records were skipped ({log.damaged_records}), so steps may be missing"
