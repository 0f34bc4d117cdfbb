"""A rank's memory as an engine divides it: the cache gets what weights, activations, graphs and the runtime leave."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.results.budget import Memory as MemoryFit
from ledgerprobe.hardware.gpus import GIB
from ledgerprobe.ledger.entries import PRODUCTS
from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.ledger import Memory
from ledgerprobe.model.parallelism import Parallelism

# These follow the start-up logs that llm-d-planner published from an H100; benchmarks/README.md has the fit.
_SAMPLER_BYTES = 15.4  # for each word of the vocabulary and each request
_GRAPH_BYTES = round(0.4 * GIB)
_RUNTIME_BYTES, _RUNTIME_BYTES_WITH_COLLECTIVES = round(0.25 * GIB), round(2.1 * GIB)
_LOGIT_BYTES = 2


class WorkingSizes(NamedTuple):
    """What the peak of the activations follows from."""

    vocabulary: int
    bytes_per_token: int  # of the widest product's input and output

    @staticmethod
    def of(entries: Sequence[Entry], requests: int, tokens: int, tp: int) -> "WorkingSizes":
        """From any step, of that many requests and tokens. The head's activations are nearly all scores."""

        def moved(terms: frozenset[str]) -> int:
            products = (e.figures for e in entries if terms.intersection(e.terms) and e.figures.get("weight_bytes"))
            return max((figures.get("activation_bytes") or 0 for figures in products), default=0)

        return WorkingSizes(moved(frozenset({"lm_head"})) * tp // (requests * _LOGIT_BYTES), moved(PRODUCTS) // tokens)


def memory_fit(
    held: Memory | None, batch: int, machine: Machine, parallelism: Parallelism, sizes: WorkingSizes, room: int | None
) -> MemoryFit:
    """Of one rank. `room` is the cache's, where a run says it."""
    weights, each = held or (None, None)
    unknown: dict[str, Any] = dict.fromkeys(MemoryFit.__struct_fields__)
    fit, usable = MemoryFit(**unknown), machine.usable_bytes
    fit.share, fit.usable_bytes = machine.memory_share, usable
    fit.weight_bytes, fit.cache_bytes_per_request = weights, each
    if weights is None or each is None:
        return fit
    if room is not None and usable is not None:
        usable = fit.usable_bytes = max(usable, weights + room)  # The run's engine may have taken a larger share.
        taken = usable - room
    else:
        # The forward pass holds about twice its widest product, and has freed that before the sampler runs.
        sampling = round(_SAMPLER_BYTES * sizes.vocabulary * machine.request_limit)
        fit.activation_bytes = max(2 * sizes.bytes_per_token * machine.token_limit, sampling)
        fit.graph_bytes = _GRAPH_BYTES
        fit.runtime_bytes = _RUNTIME_BYTES if parallelism.stage_ranks == 1 else _RUNTIME_BYTES_WITH_COLLECTIVES
        taken = weights + fit.activation_bytes + fit.graph_bytes + fit.runtime_bytes
    in_flight = each * parallelism.pp  # A pipeline keeps a batch in each of its stages.
    fit.needed_bytes = taken + batch * in_flight
    if usable is not None:
        fit.fits, fit.cache_room_bytes = fit.needed_bytes <= usable, usable - taken
        fit.largest_batch = max(usable - taken, 0) // in_flight if each else None
    return fit
