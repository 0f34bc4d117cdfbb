"""Checks a rank's steps: against what their requests hold, the passes that were counted, and the device."""

import re
from collections.abc import Iterator

from ledgerprobe.hardware.gpus import peak_bytes_per_second
from ledgerprobe.ledger.checks import too_fast
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Doubt, Entry, Figures
from ledgerprobe.ledger.steps import PhaseSums
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.model import Model
from ledgerprobe.store.records.step import Phase

_LARGEST_BLOCK = 4096  # tokens. An engine clears and copies whole blocks, however little of them is filled.
_CARRIES_WORK = re.compile(r"Mem(cpy|set)|Launch|[gG]em[mv]|Matmul|^nccl(All|Send|Recv|Reduce|Broadcast|Gather)")
_EVERYTHING = ("kernels", "copies", "host_launches", *BYTE_COLUMNS, "flops")


def checked_in(log: RankLog, sums: PhaseSums) -> list[str]:
    """The checks that a phase of this rank could fail."""
    sees_weights = any(tensor.kind == "parameter" for tensor in log.model.tensors) and any(
        observation.operands for observation in log.fitted_observations
    )
    applies = {
        **dict.fromkeys(("weights", "flops", "layers"), sees_weights),
        "cache": bool(log.model.caches),
        "passes": True,
        "speed": bool(_time_of_every_step(sums) and peak_bytes_per_second(log.worker.device)),
        "device": log.worker.emulated,
    }
    return list(filter(applies.get, applies))


def more_than_held(kv_bytes: int, model: Model, context_tokens: float, requests: int, tokens: int) -> Doubt | None:
    """For one launch. It may both read and write all that the requests hold, and each token may have a state."""
    per_token = sum(cache.bytes_per_token for cache in model.caches)
    held = per_token * context_tokens + sum(cache.bytes_per_request for cache in model.caches) * tokens
    if not held or kv_bytes <= 2 * (held + per_token * requests * _LARGEST_BLOCK):
        return None
    return Doubt("cache", f"a launch would move {kv_bytes / held:,.0f} times what its requests hold", ("kv_bytes",))


def missing_work(log: RankLog, phase: Phase) -> Iterator[Entry]:
    """Work that is known to be lacking has an entry, which makes the sums partial."""
    steps = log.phases[phase].count
    forwards = (
        tally for (own, path, _), tally in log.runs.items() if own == phase and log.paths[path].segment == "forward"
    )
    doubts = {}
    if (uncounted := steps - sum(tally.count for tally in forwards)) > 0 and log.model.tensors:
        detail = f"{uncounted:,} of {steps:,} steps have no forward pass"
        doubts["uncounted passes"] = Doubt("passes", detail, _EVERYTHING)
    if refused := ", ".join(filter(_CARRIES_WORK.search, log.refused)):
        doubts["refused calls"] = Doubt(
            "device", f"the emulated GPU refused {refused}, whose work is missing", _EVERYTHING
        )
    for position, (name, doubt) in enumerate(doubts.items()):
        figures = Figures()
        figures.doubt(doubt)
        yield Entry(phase, "input_prep", None, ("other",), name, position, figures)


def faster_than_the_gpu(log: RankLog, sums: PhaseSums, whole: Figures) -> Doubt | None:
    peak, time_ns = peak_bytes_per_second(log.worker.device), _time_of_every_step(sums)
    if not (peak and time_ns):
        return None
    shares_prefixes = not log.startup or log.startup.settings.get("enable_prefix_caching") != "False"
    return too_fast(whole, sums, time_ns, peak, shares_prefixes)


def _time_of_every_step(sums: PhaseSums) -> int | None:
    """A few steps' time says little of the others'."""
    return sums.device_time_ns if sums.device_steps == sums.steps else None
