"""Builds a frame of `top`, for the rank and phase that the user has chosen."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ledgerprobe.analysis.recent import RecentRank, RecentRows
from ledgerprobe.analysis.report.rank_result import worker_of
from ledgerprobe.analysis.results.figures import Row
from ledgerprobe.analysis.results.steps import PhaseSums
from ledgerprobe.analysis.results.top import RankActivity, TopResult
from ledgerprobe.ledger.figures import BYTE_COLUMNS, sum_if_known, summed
from ledgerprobe.store.records.step import PHASES, Phase

_RANKS_LISTED = 8
_WARNINGS_LISTED = 2


@dataclass
class Choice:
    rank: int | None
    phase: Phase | None
    by: str

    def rank_of(self, ranks: Sequence[RecentRank]) -> RecentRank:
        """Unless one is chosen, it is the first that still runs."""
        chosen = [rank for rank in ranks if rank.ledger.rank.rank == self.rank]
        running = [rank for rank in ranks if not rank.ledger.is_closed]
        return (chosen or running or ranks)[0]

    def phase_of(self, rank: RecentRank) -> Phase | None:
        phases = rank.ledger.phases
        return self.phase or ("decode" if "decode" in phases else next(iter(phases), None))

    def press(self, key: str, ranks: Sequence[RecentRank]) -> None:
        if key == "b":
            self.by = "layer" if self.by == "term" else "term"
        if not ranks:
            return
        shown = self.rank_of(ranks)
        phases, current = [phase for phase in PHASES if phase in shown.ledger.phases], self.phase_of(shown)
        if key == "r":
            self.rank = ranks[(ranks.index(shown) + 1) % len(ranks)].ledger.rank.rank
        elif key == "p" and phases:
            self.phase = phases[(phases.index(current) + 1) % len(phases) if current in phases else 0]


def top_result(ranks: Sequence[RecentRank], choice: Choice) -> TopResult | None:
    """Returns None until an engine has loaded its model."""
    if not ranks:
        return None
    shown = choice.rank_of(ranks)
    facts, phase = shown.ledger.rank, choice.phase_of(shown)
    # Every rank is read, since its rates need a history once it is listed.
    activities = list(map(_activity, ranks))
    first = ranks.index(shown) // _RANKS_LISTED * _RANKS_LISTED
    seconds, rows = shown.rows(phase)
    return TopResult(
        ranks=activities[first : first + _RANKS_LISTED],
        worker=worker_of(facts),
        depth=len(facts.worker.stand_ins),
        warnings=shown.ledger.warnings[-_WARNINGS_LISTED:],
        phase=phase,
        sums=PhaseSums(facts.rank, phase, **asdict(rows.phases[phase])) if phase and phase in rows.phases else None,
        seconds=seconds,
        by=choice.by,
        by_term=[Row((None,), terms, None, figures) for (at, terms), figures in rows.by_terms.items() if at == phase],
        by_layer=_by_layer(rows, phase),
    )


def _activity(rank: RecentRank) -> RankActivity:
    facts = rank.ledger.rank
    seconds, phases = rank.steps()
    state = "ended" if rank.ledger.is_closed else "serving" if seconds else "no new step"
    steps = sum_if_known(sums.steps for sums in phases.values())
    is_live = facts.worker.source is None and facts.worker.device != "cpu"
    host_ns = sum_if_known(sums.wall_ns for sums in phases.values()) if is_live else None
    timed = [sums for sums in phases.values() if sums.device_steps]
    # An earlier release's run has times for only some of the steps of each phase.
    device_ns = sum((sums.device_time_ns or 0) * (sums.steps or 0) / (sums.device_steps or 1) for sums in timed)
    if facts.layers_started:
        # These times are a few layers', and the bytes are all the layers'.
        seconds = host_ns = None
    return RankActivity(
        rank=facts.rank,
        state=state,
        cache_state=facts.cache.state,
        steps=sum_if_known(sums.steps for sums in rank.ledger.phases.values()),
        steps_per_second=_over(steps, seconds),
        tokens_per_second=_over(sum_if_known(sums.tokens for sums in phases.values()), seconds),
        batch=_over(sum_if_known(sums.requests for sums in phases.values()), steps),
        step_ns=_over(device_ns, sum(sums.steps or 0 for sums in timed)),
        host_ns=_over(host_ns, steps),
    )


def _over(amount: float | None, divisor: float | None) -> float | None:
    return amount / divisor if amount is not None and divisor else None


def _by_layer(rows: RecentRows, phase: Phase | None) -> list[Row]:
    """Layers that launch and move the same are one row. What lies outside the layers comes last."""
    layers = {layer: figures for (at, layer), figures in rows.by_layer.items() if at == phase}
    alike: dict[object, list[int | None]] = {}
    for layer in sorted(layers, key=lambda layer: (layer is None, layer)):
        content = tuple(layers[layer].values.get(column) for column in ("kernels", *BYTE_COLUMNS))
        alike.setdefault(None if layer is None else content, []).append(layer)
    return [Row(tuple(own), (), None, summed(layers[layer] for layer in own)) for own in alike.values()]
