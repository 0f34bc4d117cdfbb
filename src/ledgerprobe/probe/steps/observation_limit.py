"""Holds the time that goes into observing to a share of the time that the engine spends serving."""

from collections.abc import Callable

ALLOWANCE_NS = 10 * 10**9  # for a new engine, all of whose paths are new
_KEPT_FOR_FORWARDS = 0.3  # of the allowance; nearly all bytes are there, and samplers have many more paths


class ObservationLimit:
    def __init__(self, share: float, serving_ns: Callable[[], int]) -> None:
        self._share = share
        self._serving_ns = serving_ns
        self._credited_ns = 0  # of the serving time
        self.restart()

    def restart(self) -> None:
        self.spent_ns = 0
        self.spent_in_hooks_ns = 0  # the rest went by while the engine's own code ran, under the observer
        self.skipped = 0  # segment runs
        self._credit_ns = float(ALLOWANCE_NS)

    def allows(self, is_forward: bool) -> bool:
        serving_ns = self._serving_ns()
        self._credit_ns = min(self._credit_ns + (serving_ns - self._credited_ns) * self._share, ALLOWANCE_NS)
        self._credited_ns = serving_ns
        return self._credit_ns > (0 if is_forward else _KEPT_FOR_FORWARDS * ALLOWANCE_NS)

    def charge(self, in_hooks_ns: int, between_hooks_ns: int = 0) -> None:
        self.spent_ns += in_hooks_ns + between_hooks_ns
        self.spent_in_hooks_ns += in_hooks_ns
        self._credit_ns -= in_hooks_ns + between_hooks_ns
