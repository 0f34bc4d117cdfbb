"""Finds the ranks that did the same work, so that one can be shown for them all."""

import math
from collections.abc import Hashable, Iterable

from ledgerprobe.ledger.entries import time_of
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry
from ledgerprobe.ledger.ledger import Ledger

_COUNTS = ("kernels", "graph_kernels", "copies", *BYTE_COLUMNS, "flops")
_SAME_TIME_WITHIN = 0.05


def group_alike(ranks: Iterable[Ledger]) -> list[list[Ledger]]:
    """Ranks are alike if they ran the same launches in the same steps, in about the same time on the device."""
    groups: list[list[Ledger]] = []
    by_outline: dict[Hashable, list[list[Ledger]]] = {}
    for rank in ranks:
        candidates = by_outline.setdefault(outline(rank), [])
        for group in candidates:
            if _same_launches(group[0], rank) and _same_step_times(group[0], rank):
                group.append(rank)
                break
        else:
            groups.append([rank])
            candidates.append(groups[-1])
    return groups


def outline(rank: Ledger) -> Hashable:
    """Returns what alike ranks have in common besides their launches: the set-up and the traffic."""
    worker = rank.worker
    engine = worker.engine, worker.engine_version, worker.device_label, rank.model_name, rank.life, rank.cache.state
    traffic = []
    for phase, sums in rank.phases.items():
        traffic.append((phase, sums.steps, sums.tokens, sums.padded_tokens, sums.requests, sums.context_tokens))
    return engine, rank.fingerprint, frozenset(rank.settings.items()), tuple(traffic), tuple(rank.checks)


def _same_launches(one: Ledger, other: Ledger) -> bool:
    if one.entries is other.entries:
        return True
    if len(one.entries) != len(other.entries) or not all(map(_same_counts, one.entries, other.entries)):
        return False
    # A slow rank makes the others wait inside collectives, so their time would hide it.
    times = [time_of(entry for entry in rank.entries if "collective" not in entry.terms) for rank in (one, other)]
    return math.isclose(*times, rel_tol=_SAME_TIME_WITHIN)


def _same_counts(one: Entry, other: Entry) -> bool:
    if (one.phase, one.layer, one.terms, one.name) != (other.phase, other.layer, other.terms, other.name):
        return False
    return all(one.figures.get(column) == other.figures.get(column) for column in _COUNTS)


def _same_step_times(one: Ledger, other: Ledger) -> bool:
    for phase in one.phases:
        times = []
        for rank in (one, other):
            timed = rank.details[phase].device_times
            times.append(timed.device_ns / timed.steps if timed else rank.phases[phase].busy_ns or 0)
        if not math.isclose(*times, rel_tol=_SAME_TIME_WITHIN):
            return False
    return True
