"""What the GPUs' counters showed, beside the ledger."""

from collections import defaultdict

from ledgerprobe.analysis.results.gpu_use import GpuCounters, GpuUse
from ledgerprobe.render.tables.blocks import Block, Lines, Table
from ledgerprobe.render.text import UNKNOWN, duration, ranges, ranks_named, ratio, scaled

GPU_TITLE = "The whole GPU, by its own counters"
_MEANING = (
    "Measured figures are the whole device's, other processes included. They run from the first step to the last, "
    "in all phases and with idle time. Tokens include those of prompts."
)
_BASIS_WORDS = {"operands": "derived", "sampled": "derived, partly sampled", "estimated": "partly estimated"}


def gpu_blocks(counters: GpuCounters) -> list[Block]:
    """There are none for a run that had no real GPU."""
    known = [gpu for gpu in counters.gpus if gpu.basis]
    unknown: dict[str, list[int]] = defaultdict(list)
    for gpu in counters.gpus:
        if gpu.why_unknown:
            unknown[gpu.why_unknown] += gpu.ranks
    causes = [f"For {ranks_named(sorted(ranks))}, {cause}." for cause, ranks in unknown.items()]
    if not known:
        return [Lines(causes, "quiet")] if causes else []
    table = Table.of(["ranks"], ["time", "DRAM,\nmeasured", "ledger", "measured\n÷ ledger", "power,\nmeasured"])
    for gpu in known:
        factor = None if gpu.partial else ratio(gpu.dram_bytes_per_second, gpu.ledger_bytes_per_second)
        table.add(
            ranges(gpu.ranks),
            duration(gpu.time_ns),
            scaled(gpu.dram_bytes_per_second, "B/s"),
            _ledger_words(gpu),
            UNKNOWN if factor is None else f"{factor:.2f}",
            scaled(gpu.watts, "W"),
        )
    energies = []
    for engine in counters.engines:
        whose = f" on {ranks_named(engine.ranks)}" if len(engine.ranks) > 1 or len(counters.engines) > 1 else ""
        if engine.joules_per_token is None:
            energies.append(f"Energy for each token{whose} is unknown, as {engine.why_unknown}.")
        else:
            energies.append(f"Energy for each token{whose}: {scaled(engine.joules_per_token, 'J')}, measured.")
    return [table, Lines(energies), Lines([*causes, _MEANING], "quiet", is_prose=True)]


def _ledger_words(gpu: GpuUse) -> str:
    if gpu.ledger_bytes_per_second is None:
        return UNKNOWN
    basis = gpu.basis["ledger_bytes_per_second"]
    bound = "at least " if gpu.partial else ""
    return f"{bound}{scaled(gpu.ledger_bytes_per_second, 'B/s')} {_BASIS_WORDS.get(basis, basis)}"
