"""Where each rank stands in its engine, and what is amiss when ranks are put together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from ledgerprobe.ledger.compile_cache import judge_cache
from ledgerprobe.ledger.ledger import Ledger, RankFacts, RunLedgers

_RANKS_NAMED = 8


class RankPosition(NamedTuple):
    replica: int  # data parallel
    stage: int  # pipeline parallel
    shard: int  # tensor parallel


def place_of(ledger: RankFacts) -> RankPosition | None:
    """None where the run does not say how the engine was split, as an imported recording does not."""
    settings = ledger.startup.settings if ledger.startup else {}
    try:
        replicas, stages = (int(settings[f"{kind}_parallel_size"]) for kind in ("data", "pipeline"))
    except (KeyError, ValueError):
        return None
    if min(replicas, stages, ledger.worker.world_size) < 1 or ledger.worker.world_size % (replicas * stages):
        return None
    whole_stages, shard = divmod(ledger.worker.rank, ledger.worker.world_size // (replicas * stages))
    return RankPosition(*divmod(whole_stages, stages), shard)


def engines(ledgers: Sequence[Ledger]) -> list[list[Ledger]]:
    """The ranks of each engine. A second engine in the same run has had its ranks moved up by one amount."""
    grouped = defaultdict(list)
    for ledger in ledgers:
        grouped[ledger.rank - ledger.worker.rank, ledger.worker.world_size].append(ledger)
    return list(grouped.values())


def run_warnings(run: RunLedgers) -> Iterator[str]:
    for path in run.unreadable_files:
        yield f"{path}: has no readable first record, and was skipped"
    if run.lives > 1:
        yield f"the engine started {run.lives} times, and this is life {run.life}; --life N shows another"
    if older := [ledger.rank for ledger in run.ranks if ledger.life < run.life]:
        yield f"{_named(older, len(older))} did not start again with the others, and may have ended earlier"
    yield from _layout_warnings(run.ranks)


def _layout_warnings(ledgers: Sequence[Ledger]) -> Iterator[str]:
    present = {ledger.worker.rank for ledger in ledgers}
    expected = max(ledger.worker.world_size for ledger in ledgers)
    if (missing := expected - len(present)) > 0:
        absent = list(islice((rank for rank in range(expected) if rank not in present), _RANKS_NAMED))
        yield (
            f"{missing} of {expected} ranks are missing ({_named(absent, missing)});"
            " name every rank's recording, or every node's directory"
        )
    for ranks in engines(ledgers):
        # A model's path may differ from node to node, so it proves nothing.
        if versions := _disagreement(ranks, lambda ledger: ledger.worker.engine_version):
            yield f"ranks differ in their engine's version, so may not be of one run: {versions}"
        if states := _disagreement(ranks, partial(_cache_state, ranks)):
            yield f"ranks differ in their compile cache, and an engine starts with its slowest rank: {states}"


def _cache_state(ranks: Sequence[Ledger], ledger: Ledger) -> str | None:
    """The ranks of one machine share their kernel libraries: one builds each, while the others wait to load it."""
    if not (ledger.startup and ledger.startup.cache and ledger.startup.cache.has_libraries):
        return judge_cache(ledger.startup).state
    beside = (other.startup for other in ranks if other.worker.host == ledger.worker.host)
    return "not warm" if any(each and each.cache and each.cache.libraries_built for each in beside) else "warm"


def _disagreement(ranks: Sequence[Ledger], fact_of: Callable[[Ledger], str | None]) -> str | None:
    holders = defaultdict(list)
    for ledger in ranks:
        if fact := fact_of(ledger):
            holders[fact].append(ledger.rank)
    return "; ".join(f"{fact} on {_named(at, len(at))}" for fact, at in holders.items()) if len(holders) > 1 else None


def _named(ranks: Sequence[int], count: int) -> str:
    listed = ", ".join(map(str, ranks[:_RANKS_NAMED]))
    if count > _RANKS_NAMED:
        return f"ranks {listed} and {count - _RANKS_NAMED} more"
    return f"ranks {listed}" if count > 1 else f"rank {listed}"
