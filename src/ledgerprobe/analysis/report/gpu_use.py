"""Sets what each GPU's counters showed beside what its ranks' ledgers hold for the same time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ledgerprobe.analysis.report.layout import engines, place_of
from ledgerprobe.analysis.results.gpu_use import EngineEnergy, GpuCounters, GpuUse
from ledgerprobe.ledger.entries import knows_bytes
from ledgerprobe.ledger.figures import BASES, BYTE_COLUMNS, Figures, summed
from ledgerprobe.ledger.ledger import Ledger, RankFacts
from ledgerprobe.store.gpu_counters import READ_EVERY_NS, CounterSpan, joined, spans_within

_SHORTEST_NS = 5 * 10**9  # The energy counter moves in steps, and is noisy over less.
_LEAST_COVERAGE = 0.9


class _Work(NamedTuple):
    figures: Figures
    tokens: float


class _Gpu(NamedTuple):
    use: GpuUse
    tokens: dict[int, float]  # that each rank computed in `use.time_ns`


def gpu_counters(ledgers: Sequence[Ledger], spans: Mapping[int, list[CounterSpan]], rank: int | None) -> GpuCounters:
    """`spans` has those of each rank's GPU. With `rank`, only that one's GPU and engine are given."""
    by_uuid: dict[str, list[Ledger]] = defaultdict(list)
    for ledger in ledgers:
        if ledger.worker.device_uuid and not ledger.worker.emulated:
            by_uuid[ledger.worker.device_uuid].append(ledger)
    if not by_uuid:
        return GpuCounters()
    # Ranks that share a GPU but not a launcher each have a record of it, and one is enough.
    gpus = [_gpu(uuid, own, max((spans[each.rank] for each in own), key=len)) for uuid, own in by_uuid.items()]
    energies = [_energy(own, gpus) for own in engines(ledgers)]
    return GpuCounters(
        [gpu.use for gpu in gpus if rank is None or rank in gpu.use.ranks],
        [energy for energy in energies if rank is None or rank in energy.ranks],
    )


def token_share(rank: RankFacts) -> float | None:
    """The ranks of one replica all compute the same tokens, so each counts for a share of them."""
    if rank.worker.world_size == 1:
        return 1
    if place_of(rank) is None:
        return None
    # Under data-parallel attention, the shards of one replica have requests of their own.
    setting = "tensor_parallel_size" if rank.settings.get("enable_attention_dp") == "True" else "attn_dp_size"
    groups = rank.settings.get(setting, "1")
    if not groups.isdecimal():
        return None
    return int(rank.settings["data_parallel_size"]) * max(int(groups), 1) / rank.worker.world_size


def _gpu(uuid: str, ledgers: list[Ledger], spans: list[CounterSpan]) -> _Gpu:
    use = GpuUse(uuid, [ledger.rank for ledger in ledgers])
    since_ns, until_ns = _serving_time(ledgers)
    inside = list(spans_within(spans, since_ns, until_ns))
    sums = joined(inside or [CounterSpan(0, 0)])
    # The reading that was under way at either end is left out, and is no fault of the counters.
    coverable_ns = until_ns - since_ns - 2 * READ_EVERY_NS
    needed_ns = max(_SHORTEST_NS, _LEAST_COVERAGE * coverable_ns)
    if sums.energy_ns >= needed_ns and sums.millijoules:
        use.watts, use.basis["watts"] = sums.millijoules * 1e6 / sums.energy_ns, "measured"
    if sums.dram_ns >= needed_ns and sums.dram_bytes:  # A GPU that served and moved nothing has a broken counter.
        use.dram_bytes_per_second = sums.dram_bytes * 1e9 / sums.dram_ns
        use.basis["dram_bytes_per_second"] = "measured"
    use.why_unknown = _why_unknown(use, sums, coverable_ns) if spans else "its counters were not read"
    if not use.basis:
        return _Gpu(use, {})
    use.time_ns = sums.latest_ns - sums.first_ns
    work = {ledger.rank: _work_in(ledger, sums) for ledger in ledgers}
    whole = summed(each.figures for each in work.values())
    if whole.bytes and all(knows_bytes(ledger.entries) for ledger in ledgers if work[ledger.rank].tokens):
        use.ledger_bytes_per_second = whole.bytes * 1e9 / use.time_ns
        bases = [whole.basis[column] for column in BYTE_COLUMNS if column in whole.basis]
        use.basis["ledger_bytes_per_second"] = max(bases, key=BASES.index)
        if whole.partial.intersection(BYTE_COLUMNS):
            use.partial.append("ledger_bytes_per_second")
    return _Gpu(use, {rank: each.tokens for rank, each in work.items()})


def _uptime_at_start(ledger: Ledger) -> int:
    return ledger.worker.start_mark.uptime_ns if ledger.worker.start_mark else 0


def _serving_time(ledgers: list[Ledger]) -> tuple[int, int]:
    """From the first step of any of them to the last, on the counters' clock."""
    edges = []
    for ledger in ledgers:
        if ledger.timeline and (span := ledger.timeline.span_ns()):
            edges += [_uptime_at_start(ledger) + edge for edge in span]
    return min(edges, default=0), max(edges, default=0)


def _work_in(ledger: Ledger, span: CounterSpan) -> _Work:
    since_ns, until_ns = span.first_ns - _uptime_at_start(ledger), span.latest_ns - _uptime_at_start(ledger)
    steps = ledger.timeline.between(since_ns, until_ns) if ledger.timeline else None
    if steps is None:
        return _Work(Figures(), 0)
    # Old steps are kept only as totals, which may reach beyond the span.
    share = (until_ns - since_ns) / (max(until_ns, steps.end_ns) - min(since_ns, steps.start_ns))
    return _Work(steps.figures.times(share), share * sum(sums.tokens or 0 for sums in steps.phases.values()))


def _why_unknown(use: GpuUse, sums: CounterSpan, coverable_ns: int) -> str | None:
    lacking = {}
    if use.dram_bytes_per_second is None:
        lacking["DRAM utilisation"] = sums.dram_ns if sums.dram_bytes else 0
    if use.watts is None:
        lacking["energy"] = sums.energy_ns if sums.millijoules else 0
    if not lacking:
        return None
    if not use.basis and _LEAST_COVERAGE * coverable_ns < _SHORTEST_NS:
        return f"the readings cover less than {_SHORTEST_NS // 10**9} s of serving"
    causes = []
    for name, covered_ns in lacking.items():
        if covered_ns:
            causes.append(f"{name} was read for only {covered_ns / 1e9:,.0f} s of {coverable_ns / 1e9:,.0f}")
        else:
            causes.append(f"{name} was not read")
    return ", and ".join(causes)


def _energy(ledgers: list[Ledger], gpus: list[_Gpu]) -> EngineEnergy:
    ranks = [ledger.rank for ledger in ledgers]

    def unknown(cause: str) -> EngineEnergy:
        return EngineEnergy(ranks, None, {}, cause)

    if len(ranks) < ledgers[0].worker.world_size:
        return unknown("some of the engine's ranks are missing")
    joules, computed = 0.0, {}
    for use, tokens_by_rank in gpus:
        if use.watts and use.time_ns and not set(use.ranks).isdisjoint(ranks):
            if not set(use.ranks) <= set(ranks):
                return unknown("another engine shares a GPU with it")
            joules += use.watts * use.time_ns / 1e9
            computed.update(tokens_by_rank)
    if len(computed) < len(ranks):
        return unknown("a GPU's energy is unknown")
    tokens = 0.0
    for ledger in ledgers:
        share = token_share(ledger)
        if share is None:
            return unknown("the run does not say which ranks compute the same tokens")
        tokens += share * computed[ledger.rank]
    if not tokens:
        return unknown("no step ran while the counters were read")
    return EngineEnergy(ranks, joules / tokens, {"joules_per_token": "measured"}, None)
