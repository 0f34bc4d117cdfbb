"""What one step of a given size costs on a given GPU, and whether it fits there."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ledgerprobe.analysis.capacity.config_replica import ConfigReplica
from ledgerprobe.analysis.capacity.demands import EngineTraits, demand_of
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.memory import MemoryFit
from ledgerprobe.analysis.capacity.replica import Replica, beyond_the_limit
from ledgerprobe.analysis.capacity.run_replica import RunReplica
from ledgerprobe.analysis.capacity.step_time import (
    EXPECTED_ERROR,
    StageTime,
    StageWork,
    caveats,
    slowest_stage,
    stage_time,
    time_shares,
)
from ledgerprobe.analysis.findings.bound import Limit, floors_ns
from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.findings.rooflines import terms_above_peak
from ledgerprobe.analysis.results.budget import Achieved, Calibration, LaunchCost, Prediction, TokenRates
from ledgerprobe.hardware.gpus import Gpu
from ledgerprobe.hardware.launch_time import launch_ns
from ledgerprobe.ledger.entries import knows_bytes, launches_of, time_of
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures, total
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import HeldStep, Shape
from ledgerprobe.model.parallelism import Parallelism
from ledgerprobe.sources.config.reference_ledger import FUSION_LEVELS, FusionLevel, parameter_count


@dataclass
class Budget:
    shape: Shape
    replica: Replica
    machine: Machine
    model: str
    dp: int  # copies of attention, over all replicas
    rank: Ledger | None = None
    stage: int | None = None  # that the entries are of, in a config's pipeline
    fusion: FusionLevel | None = None
    levels: dict[FusionLevel, Figures] = field(default_factory=dict)
    parameters: int | None = None
    achieved: Achieved | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def parallelism(self) -> Parallelism:
        return self.replica.traits.parallelism

    @property
    def replicas(self) -> int:
        return self.dp // self.parallelism.groups

    @property
    def ranks(self) -> int:
        return self.replicas * self.parallelism.ranks

    @cached_property
    def entries(self) -> list[Entry]:
        """With their predicted times."""
        entries = [e._replace(figures=e.figures.times(1)) for e in self.replica.entries(self.shape)]
        if self.slowest and (gpu := self.machine.gpu):
            work, time = self.slowest
            calibrated_by = time.device_ns / stage_time(work, self.machine).device_ns
            for entry in entries:
                ns = launch_ns(demand_of(entry, self.replica.traits, self.tokens), gpu) * calibrated_by
                entry.figures.values["device_ns"], entry.figures.basis["device_ns"] = round(ns), "predicted"
        return entries

    @cached_property
    def slowest(self) -> tuple[StageWork, StageTime] | None:
        gpu, stages = self.machine.gpu, self.replica.work(self.shape)
        if not (gpu and gpu.bytes_per_second and stages):
            return None
        return slowest_stage(stages, self.machine, self.replica.calibration(self.shape.phase, self.machine))

    @cached_property
    def prediction(self) -> Prediction | None:
        if not (self.slowest and self.machine.gpu):
            return None
        (work, time), calibration = self.slowest, self.replica.calibration(self.shape.phase, self.machine)
        shares, plain_ns = time_shares(work, self.machine.gpu, time), stage_time(work, self.machine).ns
        own = Calibration(*calibration) if calibration else None
        return Prediction(
            "predicted", EXPECTED_ERROR, round(self.parallelism.pp * plain_ns), next(iter(shares)), shares, own
        )

    @cached_property
    def whole(self) -> Figures:
        return total(self.entries)

    @property
    def tokens(self) -> int:
        """That go through this rank."""
        return self.replica.speculation.tokens_in(self.shape)

    @property
    def gained_tokens(self) -> float:
        """The same without the drafts that are rejected."""
        is_decode = self.shape.phase == "decode"
        return self.shape.batch * self.replica.speculation.tokens_per_step if is_decode else self.tokens

    @property
    def bytes_per_token(self) -> float | None:
        is_known = knows_bytes(self.entries) and not self._is_in_doubt
        return self.whole.bytes / self.gained_tokens if self.whole.bytes and is_known else None

    @property
    def _is_in_doubt(self) -> bool:
        return bool(self.rank and self.rank.failed_check(self.shape.phase))

    @cached_property
    def floors_ns(self) -> dict[Limit, float]:
        if self._is_in_doubt:
            return {}
        return floors_ns(self.replica.entries(self.shape), self.machine.gpu, self.replica.traits)

    def ceiling(self, limit: Limit) -> float | None:
        """Tokens a second, of the requests that this rank works on."""
        return 1e9 * self.gained_tokens / self.floors_ns[limit] if limit in self.floors_ns else None

    def ceiling_rates(self, limit: Limit) -> TokenRates | None:
        return self.rates(self.floors_ns[limit]) if limit in self.floors_ns else None

    def rates(self, stage_ns: float) -> TokenRates:
        own, parallelism = 1e9 * self.gained_tokens / stage_ns, self.parallelism
        replica = own * parallelism.groups
        rank, node_gpus = replica / parallelism.ranks, self.machine.gpu.node_gpus if self.machine.gpu else 1
        return TokenRates(own / (self.shape.batch * parallelism.pp), rank, replica, rank * node_gpus, rank * self.ranks)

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
        """The host launches while the device works, so it bounds the step only if it takes longer."""
        host_ns = launches and round(launches * self.machine.launch_ns)
        if not (self.slowest and self.machine.gpu):
            return LaunchCost(launches, host_ns, "unknown")
        work, time = self.slowest
        shares = time_shares(work, self.machine.gpu, time._replace(host_ns=0))
        return LaunchCost(launches, host_ns, "launch" if (host_ns or 0) > time.device_ns else next(iter(shares)))

    @cached_property
    def fit(self) -> MemoryFit:
        return self.replica.fit(self.shape.batch, self.shape.context, self.machine)


def budget_of_config(replica: ConfigReplica, name: str, shape: Shape, machine: Machine, dp: int) -> Budget:
    model, parallelism, stage = replica.model, replica.traits.parallelism, replica.busiest_stage(shape)
    at_levels = (ConfigReplica(model, parallelism, replica.speculation, level) for level in FUSION_LEVELS)
    budget = Budget(shape, replica, machine, name, dp, fusion=replica.fusion)
    budget.levels = {each.fusion: total(each.stage_entries(shape, stage)) for each in at_levels}
    budget.stage, budget.parameters = (stage, None) if parallelism.pp > 1 else (None, parameter_count(model))
    budget.warnings += (*_of_any_source(budget), *replica.warnings)
    if model.experts and budget.replicas > 1 and parallelism.ep == 1:
        budget.warnings.append(
            f"each replica holds every expert; give --ep {budget.ranks // parallelism.pp} to share them"
        )
    return budget


def budget_of_run(replica: RunReplica, view: PhaseView, shape: Shape, machine: Machine, own_gpu: Gpu | None) -> Budget:
    """`own_gpu` is the device that the run ran on, which need not be the one budgeted for."""
    budget = Budget(shape, replica, machine, replica.name, replica.copies, view.rank)
    budget.achieved = _achieved(view, own_gpu, replica.traits) if view.phase == shape.phase else None
    budget.warnings += (*_of_any_source(budget), *_gaps(budget, view))
    return budget


def _of_any_source(budget: Budget) -> Iterator[str]:
    yield from beyond_the_limit(budget.shape.context, budget.replica.longest_context)
    if budget.prediction and budget.machine.gpu:
        yield from caveats(budget.replica.work(budget.shape), budget.machine.gpu)


def _gaps(budget: Budget, view: PhaseView) -> Iterator[str]:
    if failed := view.rank.failed_check(budget.shape.phase):
        yield f"no time or rate is given, as the run's ledger does not balance: {failed.in_words}"
    elif budget.bytes_per_token is None:
        advice = "; import with --model" if view.rank.worker.source else ""
        yield f"the sizes of the layers' weights are unknown{advice}"
    elif unknown := launches_of(e for e in budget.entries if any(e.figures.get(c) is None for c in BYTE_COLUMNS)):
        yield f"{unknown:,} of the {launches_of(budget.entries):,} launches have unknown bytes, which the times omit"
    if budget.achieved and budget.achieved.share_of_ceiling and view.whole.partial.intersection(BYTE_COLUMNS):
        yield "some of the run's own bytes are unknown, so its share of the ceiling is a lower bound"
    if budget.achieved and (above := terms_above_peak(view.entries, view.gpu)):
        yield f"the achieved figures leave out {', '.join(map('+'.join, above))}, whose bytes are above the GPU's peak"
    if budget.achieved and view.unsettling_stall_ns:
        yield "the run has only a few steps beside a stall, so what it achieved is not a steady state"
    if budget.fit.weight_bytes and budget.fit.cache_bytes_per_request is None:
        yield "the run does not describe its KV cache, so whether it fits is unknown"
    if (
        budget.achieved
        and view.sums.observed_ns
        and view.sums.device_time_ns
        and not (view.device_ns or _unobserved_decodes(view))
    ):
        yield "the achieved time is a mean that takes in observed steps, which are slower"
    if budget.prediction and not budget.prediction.calibration and budget.whole.get("graph_kernels") == 0:
        yield "the step runs in no graph, and eager Python can take many times --launch-us for each launch"
    if budget.parallelism.pp > 1:
        yield "this rank is one stage of a pipeline: the rows are its alone, and the others are taken to be as slow"


def _unobserved_decodes(view: PhaseView) -> list[HeldStep]:
    """The latest at the commonest batch size."""
    if view.phase != "decode" or not view.rank.timeline:
        return []
    timed = ([step for step in steps if step.device_ns] for steps in view.rank.timeline.recent_decodes().values())
    return max(timed, key=len, default=[])


def _achieved(view: PhaseView, gpu: Gpu | None, traits: EngineTraits) -> Achieved | None:
    sums = view.sums
    steps, time, entries = view.steps, view.steps_on_device_ns or view.kernel_ns, view.entries
    tokens, requests, context = sums.tokens, sums.requests, sums.context_tokens
    # Observing slows a step, so the median of the others stands for the phase.
    usual = _unobserved_decodes(view)
    if usual and view.rank.timeline and not view.device_ns:
        step = sorted(usual, key=lambda step: step.device_ns or 0)[len(usual) // 2]
        steps, time, entries = 1, step.device_ns or 0, view.rank.timeline.one_step(step.stored)[1]
        tokens, requests, context = step.batch.tokens, step.batch.requests, step.batch.context_tokens
    if not time or view.rank.worker.emulated:
        return None
    # A term above the GPU's peak was cached or is overcounted, so the bytes' rate is that of the others.
    above = terms_above_peak(entries, gpu)
    kept_time = time - time_of(entry for entry in entries if entry.terms in above)
    entries = [entry for entry in entries if entry.terms not in above and 2 * kept_time >= time]
    floor, moved = (
        floors_ns(entries, gpu, traits).get("bandwidth"),
        total(entries).bytes if knows_bytes(entries) else None,
    )
    return Achieved(
        requests=requests and requests / steps,
        context=context / requests if context and requests else None,
        step_ns=round(time / steps),
        tokens_per_second=tokens and 1e9 * tokens / time,
        bytes_per_second=moved and 1e9 * moved / kept_time,
        ceiling_tokens_per_second=1e9 * tokens / time * kept_time / floor if tokens and floor else None,
        share_of_ceiling=floor and floor / kept_time,
    )
