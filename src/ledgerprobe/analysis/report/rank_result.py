"""Builds the results that say what a rank is, and how it started."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from ledgerprobe.analysis.report.attributed import Attributed
from ledgerprobe.analysis.report.cache_state import explain_miss
from ledgerprobe.analysis.report.graph_coverage import overlaps_scheduling
from ledgerprobe.analysis.results import ranks as results
from ledgerprobe.ledger.ledger import Ledger, RankFacts
from ledgerprobe.store.records.startup import CacheEvidence, FactorChange


def engine_fields(rank: RankFacts) -> dict[str, Any]:
    """Returns the arguments of `Engine`."""
    worker = rank.worker
    return {
        "engine": worker.engine,
        "engine_version": worker.engine_version,
        "model": rank.model_name,
        "device": worker.device,
        "emulated": worker.emulated,
        "not_real": worker.not_real,
        "life": rank.life,
        "layers_started": rank.layers_started,
    }


def worker_of(rank: RankFacts) -> results.Worker:
    return results.Worker(rank.rank, rank.worker.host, rank.worker.source, **engine_fields(rank))


def changed_values(changes: Iterable[FactorChange]) -> list[results.ChangedValue]:
    return [results.ChangedValue(change.name, change.before, change.after) for change in changes]


def rank_of(rank: Ledger, attributed: Attributed | None) -> results.Rank:
    startup, weights = rank.startup, rank.weights_seen or []
    return results.Rank(
        rank.rank,
        rank.worker.host,
        rank.worker.source,
        **engine_fields(rank),
        layers=rank.layers_found or len(weights) or None,
        attributed=_attributed(attributed) if attributed else None,
        compile_cache=_compile_cache(rank),
        fingerprint=rank.fingerprint,
        startup_ns=startup.wall_ns if startup else None,
        weights_load_ns=startup.weights_ns if startup else None,
        kv_cache_tokens=startup.kv_cache_tokens if startup else None,
        settings=rank.settings,
        compiles_while_serving=[results.LateCompile(**asdict(late)) for late in rank.late_compiles or ()],
        weights_seen=[results.LayerWeights(**asdict(layer), share=layer.share) for layer in weights],
        overlapped_scheduling=overlaps_scheduling(rank),
        graphs_captured=None if rank.graphs is None else len(rank.graphs),
        capture_ns=startup.capture_ns if startup else None,
        timed_steps=rank.timed_steps,
        overhead=results.Overhead(**asdict(rank.overhead)) if rank.overhead else None,
    )


def _attributed(attributed: Attributed) -> results.Attributed:
    unknown = [results.UnknownKernel(**kernel._asdict()) for kernel in attributed.largest_unknown]
    return results.Attributed(attributed.share, attributed.gemm_share, unknown)


def _compile_cache(rank: Ledger) -> results.CompileCache:
    cache = rank.startup.cache if rank.startup else None
    return results.CompileCache(
        state=rank.cache.state,
        reason=rank.cache.reason,
        evidence=_evidence(cache) if cache else None,
        save_failed=cache.failed_saves > 0 if cache else None,
        compile_ns=cache.compile_ns if cache else None,
        load_ns=cache.load_ns if cache else None,
        key=cache.key if cache else None,
        why_cold=explain_miss(cache),
        miss_causes=changed_values(cache.nearest_changes if cache else ()),
        factors=cache.factors if cache else {},
    )


def _evidence(cache: CacheEvidence) -> results.CacheEvidence:
    fields = {name: getattr(cache, name) for name in results.CacheEvidence.__struct_fields__}
    if not cache.has_libraries:
        del fields["libraries_loaded"], fields["libraries_built"]
    return results.CacheEvidence(**fields)
