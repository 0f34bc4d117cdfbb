"""Tells an engine that started again from a second engine, where several workers of a run have one rank."""

from ledgerprobe.store.rank_log import RankLog


class Lives:
    """A restart keeps its rank and begins the run's next life. A second engine gets the next free ranks."""

    def __init__(self) -> None:
        self.latest = 1
        self._current: dict[int, RankLog] = {}  # by rank

    def add(self, log: RankLog) -> None:
        """Set its rank and life. Logs come in the order in which they started, each after the last one was read."""
        rank, world_size = log.worker.rank, log.worker.world_size
        while rank in self._current and not _follows(log, self._current[rank]):
            rank += max(world_size, 1)
        # An engine that comes back with another number of ranks leaves none of its old ones running.
        replaced = [
            old
            for old in self._current.values()
            if (old.rank == rank or old.worker.world_size != world_size) and _follows(log, old)
        ]
        self.latest += any(old.life == self.latest for old in replaced)
        for old in replaced:
            self._current.pop(old.rank).replaced_in_life = self.latest
        log.rank, log.life, log.replaced_in_life = rank, self.latest, None
        self._current[rank] = log


def _follows(later: RankLog, earlier: RankLog) -> bool:
    """A killed worker leaves no mark, so all that can be known is that it ran no step after the other began."""
    is_imported = earlier.worker.host == "unknown" or bool(earlier.traced_steps)
    last_seen_ns = earlier.worker.started_ns + earlier.latest_ns
    return not is_imported and later.directory == earlier.directory and last_seen_ns < later.worker.started_ns
