"""What one step of a given size costs on a given GPU, and whether it fits there."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ledgerprobe.analysis.advice.bound import Limit, floors_ns
from ledgerprobe.analysis.advice.phase_view import PhaseView
from ledgerprobe.analysis.report.ranks import RankReport
from ledgerprobe.attribution.entries import forget, knows_bytes, launches_of
from ledgerprobe.attribution.gpus import Gpu
from ledgerprobe.attribution.ledger import Memory, Shape
from ledgerprobe.attribution.models.architecture import Architecture
from ledgerprobe.attribution.predicted.reference_ledger import (
    FUSION_LEVELS,
    FusionLevel,
    memory_of,
    parameter_count,
    reference_ledger,
)
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures, total
from ledgerprobe.ledger.step import Step

_MEASURED = {"device_ns", "copy_ns", "dram_bytes"}  # which hold only at the size that ran


class Machine(NamedTuple):
    gpu: Gpu | None
    memory_share: float  # for weights and caches; the rest is left to activations and the runtime
    launch_ns: float


class MemoryFit(NamedTuple):
    """None is unknown."""

    weight_bytes: int | None = None
    cache_bytes_per_request: int | None = None
    needed_bytes: int | None = None
    usable_bytes: int | None = None
    fits: bool | None = None
    largest_batch: int | None = None


class LaunchCost(NamedTuple):
    host_launches: int | None
    time_ns: int | None


class Achieved(NamedTuple):
    """A step of the run itself, at its own size and on its own device."""

    requests: float | None
    context: float | None
    step_ns: int
    tokens_per_second: float | None
    bytes_per_second: float | None
    ceiling_tokens_per_second: float | None
    share_of_ceiling: float | None


@dataclass
class Budget:
    shape: Shape
    entries: list[Entry]
    machine: Machine
    memory: Memory | None
    model: str
    rank: RankReport | None = None
    fusion: FusionLevel | None = None
    levels: dict[FusionLevel, Figures] = field(default_factory=dict)
    parameters: int | None = None
    ranks: int = 1
    achieved: Achieved | None = None
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def whole(self) -> Figures:
        return total(self.entries)

    @property
    def tokens(self) -> int:
        return self.shape.batch * (1 if self.shape.phase == "decode" else self.shape.context)

    @property
    def bytes_per_token(self) -> float | None:
        return self.whole.bytes / self.tokens if self.whole.bytes and knows_bytes(self.entries) else None

    @cached_property
    def floors_ns(self) -> dict[Limit, float]:
        return floors_ns(self.entries, self.machine.gpu)

    def ceiling(self, limit: Limit) -> float | None:
        """Tokens a second."""
        return 1e9 * self.tokens / self.floors_ns[limit] if limit in self.floors_ns else None

    @property
    def without_graphs(self) -> LaunchCost:
        return self._launch_cost(self.whole.get("kernels"))

    @property
    def with_graphs(self) -> LaunchCost:
        """The engine's own graphs if it used any, and otherwise one for the whole forward pass."""
        if self.whole.get("graph_kernels") and (own := self.whole.get("host_launches")):
            return self._launch_cost(own)
        return self._launch_cost(1 + launches_of(entry for entry in self.entries if entry.segment != "forward"))

    def _launch_cost(self, launches: int | None) -> LaunchCost:
        return LaunchCost(launches, launches and round(launches * self.machine.launch_ns))

    def bound(self, launches: LaunchCost) -> Limit:
        """The host launches while the device works, so the longest term sets the step."""
        floors: dict[Limit, float] = {**self.floors_ns, "launch": launches.time_ns or 0}
        return max(floors, key=floors.__getitem__) if self.floors_ns else "unknown"

    @property
    def fit(self) -> MemoryFit:
        gpu = self.machine.gpu
        usable = round(gpu.memory_bytes * self.machine.memory_share) if gpu and gpu.memory_bytes else None
        weights, each = self.memory or (None, None)
        if weights is None or each is None:
            return MemoryFit(weights, usable_bytes=usable)
        needed = weights + self.shape.batch * each
        if usable is None:
            return MemoryFit(weights, each, needed)
        return MemoryFit(
            weights, each, needed, usable, needed <= usable, max(usable - weights, 0) // each if each else None
        )


def budget_of_config(model: Architecture, name: str, shape: Shape, fusion: FusionLevel, machine: Machine) -> Budget:
    ledgers = {level: reference_ledger(model, *shape, level) for level in FUSION_LEVELS}
    encoders = ["only the language model is counted, and the encoders take memory too"] * model.has_encoders
    return Budget(
        shape,
        ledgers[fusion],
        machine,
        memory_of(model, shape.context),
        name,
        fusion=fusion,
        levels={level: total(entries) for level, entries in ledgers.items()},
        parameters=parameter_count(model),
        ranks=model.ranks,
        warnings=[*_beyond(shape.context, model.longest_context), *model.warnings, *encoders],
    )


def budget_of_run(view: PhaseView, shape: Shape, machine: Machine, own_gpu: Gpu | None) -> Budget:
    """`own_gpu` is the device that the run ran on, which need not be the one budgeted for."""
    rank, model = view.rank, view.rank.ledger.model
    name = rank.log.worker.model if rank.log.worker.model != "unknown" else rank.log.worker.source or "unknown"
    budget = Budget(shape, rank.ledger.at(shape), machine, rank.ledger.memory(shape.context), name, rank)
    for entry in budget.entries:
        forget(entry.figures, *_MEASURED)
        entry.figures.partial -= _MEASURED
    budget.ranks = max(model.ranks if model else 1, rank.log.worker.world_size)
    budget.achieved = _achieved(view, own_gpu) if view.phase == shape.phase else None
    limit = view.settings.get("max_model_len", "")
    longest = int(limit) if limit.isdecimal() else model.longest_context if model else None
    budget.warnings += _beyond(shape.context, longest)
    budget.warnings += _gaps(budget, view)
    return budget


def _beyond(context: int, longest: int | None) -> Iterator[str]:
    if longest and context > longest:
        yield f"a context of {context:,} is beyond the limit of {longest:,}"


def _gaps(budget: Budget, view: PhaseView) -> Iterator[str]:
    if budget.bytes_per_token is None:
        yield "the sizes of the layers' weights are unknown" + "; import with --model" * (not view.rank.ledger.probed)
    elif unknown := launches_of(e for e in budget.entries if any(e.figures.get(c) is None for c in BYTE_COLUMNS)):
        yield f"{unknown:,} of the {launches_of(budget.entries):,} launches have unknown bytes, which the ceiling omits"
    if budget.achieved and budget.achieved.share_of_ceiling and view.whole.partial.intersection(BYTE_COLUMNS):
        yield "some of the run's own bytes are unknown, so its share of the ceiling is a lower bound"
    if budget.memory and budget.memory.cache_bytes_per_request is None:
        yield "the run does not describe its KV cache, so whether it fits is unknown"
    if budget.achieved and view.rank.ledger.probed and not (view.device_ns or _unobserved_decodes(view)):
        yield "the achieved time is a mean that takes in observed steps, which are slower"
    if view.settings.get("pipeline_parallel_size", "1") != "1":
        yield "this rank is one stage of a pipeline, and the budget is that stage's alone"


def _unobserved_decodes(view: PhaseView) -> list[Step]:
    """The latest at the commonest batch size."""
    recent = view.rank.log.recent_decodes.values() if view.phase == "decode" else ()
    return max(([step for step in steps if not step.observed] for steps in recent), key=len, default=[])


def _achieved(view: PhaseView, gpu: Gpu | None) -> Achieved | None:
    sums = view.sums
    steps, time, entries = view.steps, view.device_ns or sums.wall_ns or view.kernel_ns, view.entries
    tokens, requests, context = sums.tokens, sums.requests, sums.context_tokens
    # Observing slows a step, so the median of the others stands for the phase.
    if not view.device_ns and (usual := _unobserved_decodes(view)):
        step = sorted(usual, key=lambda step: step.wall_ns)[len(usual) // 2]
        steps, time, entries = 1, step.wall_ns, view.rank.ledger.one_step(step)[1]
        tokens, requests = step.tokens, step.requests
        context = max((context.tokens for context in step.contexts), default=None)
    if not time or view.rank.log.worker.emulated:
        return None
    floor, moved = floors_ns(entries, gpu).get("bandwidth"), total(entries).bytes if knows_bytes(entries) else None
    return Achieved(
        requests=requests and requests / steps,
        context=context / requests if context and requests else None,
        step_ns=round(time / steps),
        tokens_per_second=tokens and 1e9 * tokens / time,
        bytes_per_second=moved and 1e9 * moved / time,
        ceiling_tokens_per_second=1e9 * tokens / floor if tokens and floor else None,
        share_of_ceiling=floor and floor / time,
    )
