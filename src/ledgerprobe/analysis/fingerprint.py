"""The kernel set that a rank's start-up fixed, and its fingerprint."""

import hashlib
import json
from collections import Counter
from typing import NamedTuple

from ledgerprobe.attribution import rules
from ledgerprobe.attribution.rank_ledger import RankLedger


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


def fingerprint(ledger: RankLedger) -> str | None:
    # Terms stay out, so that better attribution rules leave a run's fingerprint alone.
    launches: Counter[str] = Counter()
    for kernel, count in kernel_set(ledger).items():
        launches[json.dumps([kernel.name, kernel.code, kernel.dtypes])] += count
    startup = ledger.log.startup
    compiled = startup.cache.kernels if startup and startup.cache else ()
    if not (launches or compiled):
        return None
    return hashlib.sha256(json.dumps([sorted(launches.items()), compiled]).encode()).hexdigest()[:16]
