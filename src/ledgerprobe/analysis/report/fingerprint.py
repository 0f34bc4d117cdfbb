"""The kernel set that a rank's start-up fixed, and its fingerprint."""

import hashlib
import json
from collections import Counter
from typing import NamedTuple

from ledgerprobe.attribution.live.ledger import RankLedger
from ledgerprobe.attribution.rules import operators as rules
from ledgerprobe.attribution.tensorrt.ledger import PlanLedger
from ledgerprobe.attribution.traced.ledger import TraceLedger
from ledgerprobe.attribution.traced.placement import segment_of
from ledgerprobe.store.reader import RankLog


class KernelUse(NamedTuple):
    name: str
    code: str | None
    dtypes: tuple[str, ...]
    terms: tuple[str, ...]


def kernel_set(ledger: RankLedger) -> Counter[KernelUse]:
    """The most launches of each kernel in one forward pass: the warm-up's passes, or failing those the served ones."""
    log = ledger.log
    forwards = [o for o in log.observations.values() if log.keys[o.key].segment == "forward"]
    fixed = [observation for observation in forwards if observation.during_startup] or forwards
    kernels: Counter[KernelUse] = Counter()
    for observation in {observation.program: observation for observation in fixed}.values():
        program = ledger.placed(observation)
        kernels |= Counter(
            KernelUse(launch.name, launch.code, tuple(operand.dtype for operand in launch.operands), place.terms)
            for launch, place in zip(program.launches, program.places, strict=True)
            if not rules.is_layout_copy(launch.name)  # whether these run depends on the batch
        )
    return kernels


def traced_kernel_set(traces: TraceLedger) -> Counter[KernelUse]:
    """The same for a recording, from its decode steps if it has any. A block's size stands for the code."""
    steps = traces.log.traced_steps
    if traces.plan and not steps:
        return _planned_kernel_set(traces.plan)
    kernels: Counter[KernelUse] = Counter()
    for step in {s.activities: s for s in [s for s in steps if s.batch.phase == "decode"] or steps}.values():
        kernels |= Counter(
            KernelUse(activity.name, str(activity.block) if activity.block else None, (), place.terms)
            for activity, place in zip(traces.activities(step), traces.places(step), strict=True)
            if activity.kind == "kernel" and segment_of(place.terms) == "forward"
        )
    return kernels


def _planned_kernel_set(plan: PlanLedger) -> Counter[KernelUse]:
    """A listed layer's tactic stands for its code, and the dtypes for a predicted launch's."""
    entries = plan.entries_at(plan.batch_at("decode", 1, 1) if plan.build else plan.batch)
    codes = [layer.tactic or None for layer in plan.plan.layers] or [plan.precision] * len(entries)
    return Counter(
        KernelUse(entry.name, code, (), entry.terms)
        for entry, code in zip(entries, codes, strict=True)
        if entry.segment == "forward" and entry.figures.get("kernels")
    )


def fingerprint(kernels: Counter[KernelUse], log: RankLog) -> str | None:
    # Terms stay out, so that better attribution rules leave a run's fingerprint alone.
    launches: Counter[str] = Counter()
    for kernel, count in kernels.items():
        launches[json.dumps([kernel.name, kernel.code, kernel.dtypes])] += count
    compiled = log.startup.cache.kernels if log.startup and log.startup.cache else ()
    graphs = sorted({graph.digest for graph in log.graphs if graph.during_startup})
    if graphs and not any(observation.during_startup for observation in log.observations.values()):
        launches.clear()  # they are of served steps, which follow the traffic
    if not (launches or compiled or graphs):
        return None
    return hashlib.sha256(json.dumps([sorted(launches.items()), compiled, graphs]).encode()).hexdigest()[:16]
