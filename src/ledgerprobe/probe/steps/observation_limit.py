"""Holds the time that goes into observing to a share of the time that the engine spends serving."""

from collections.abc import Callable

from ledgerprobe.probe.steps.sample_schedule import THRIFTY_BLOCK

# For a new engine, all of whose paths are new and whose first steps are all in the sample.
ALLOWANCE_NS = 10 * 10**9
SAMPLE_ALLOWANCE_NS = 30 * 10**9
_FIRST_MINUTES_NS = 180 * 10**9  # of serving


class ObservationLimit:
    """The model's passes have nearly all the bytes, so their allowance is their own, and is refilled first."""

    def __init__(self, share: float, serving_ns: Callable[[], int]) -> None:
        self._share = share
        self._serving_ns = serving_ns
        self._credited_ns = 0  # of the serving time
        self.is_waived = False  # while a step is timed, which has a limit of its own
        self.restart()

    def restart(self) -> None:
        self.spent_ns = self.waived_ns = 0
        self.spent_in_hooks_ns = 0  # the rest went by while the engine's own code ran, under the observer
        self.skipped = 0  # passes
        self._for_passes_ns, self._for_sample_ns = float(ALLOWANCE_NS), float(SAMPLE_ALLOWANCE_NS)

    def allows_pass(self) -> bool:
        self._refill()
        return self._for_passes_ns > 0

    def least_block(self, last_block: int) -> int:
        """The fewest steps among which to draw the next sample. `last_block` is 0 while a phase is still exact."""
        self._refill()
        if self._for_sample_ns <= 0:
            return max(2 * last_block, THRIFTY_BLOCK)
        return THRIFTY_BLOCK if last_block and self._serving_ns() > _FIRST_MINUTES_NS else 1

    def charge(self, in_hooks_ns: int, watching_ns: int = 0, is_sample: bool = False) -> None:
        spent_ns = in_hooks_ns + watching_ns
        self.spent_in_hooks_ns += in_hooks_ns
        if self.is_waived:
            self.waived_ns += spent_ns
            return
        self.spent_ns += spent_ns
        if is_sample:
            self._for_sample_ns -= spent_ns
        else:
            self._for_passes_ns -= spent_ns

    def _refill(self) -> None:
        serving_ns = self._serving_ns()
        earned_ns, self._credited_ns = (serving_ns - self._credited_ns) * self._share, serving_ns
        for_passes_ns = min(earned_ns, ALLOWANCE_NS - self._for_passes_ns)
        self._for_passes_ns += for_passes_ns
        self._for_sample_ns = min(self._for_sample_ns + earned_ns - for_passes_ns, SAMPLE_ALLOWANCE_NS)


def watching_ns(elapsed_ns: int, in_launches_ns: int, thread_ns: int) -> int:
    """The engine's own Python between launches cannot be told from ours, so this is an upper bound.

    The thread's time leaves out the minutes for which the engine may wait on nvcc.
    """
    return max(min(elapsed_ns - in_launches_ns, thread_ns), 0)
