"""Adds up the probe's own time, and holds it to a share of the engine's."""

from math import inf
from time import perf_counter_ns

from ledgerprobe.ledger.overhead import Overhead

OBSERVING_SHARE = 0.002
ALLOWANCE_NS = 10 * 10**9  # for a new engine, all of whose paths are new
_KEPT_FOR_FORWARDS = 0.3  # of the allowance; nearly all bytes are there, and samplers have many more paths
_TIMED_PART = 0.8  # of the probe's cost; it cannot time the calls of its own wrappers
_MOST_DEBT_NS = 250_000_000  # so that a workload that cannot be afforded is soon forgotten
_LONGEST_FLUSH_NS = 2 * 10**9


class ObservationLimit:
    """Observing has a credit of its own. All of the probe has another, where the adapter can glance at steps."""

    def __init__(self, runs_ahead: bool = False) -> None:
        self.limit: float | None = None  # for all of the probe, as a share
        self._runs_ahead = runs_ahead
        self._settled = (perf_counter_ns(), 0, 0)  # when, and by then the steps' time and the probe's
        self.restart()

    def restart(self) -> None:
        self.hooks_ns = 0  # ours, with the observing and timing that was done inside hooks
        self.most_hooks_ns = inf  # until the next flush
        self.observing_ns = self.kernel_timing_ns = self.skipped = self._counted_twice_ns = 0
        self._observing_credit_ns = self.credit_ns = float(ALLOWANCE_NS)
        self._engine_ns = self._credited_ns = 0

    def allows(self, is_forward: bool) -> bool:
        """Whether a pass may be observed."""
        earned, self._credited_ns = (self._engine_ns - self._credited_ns) * OBSERVING_SHARE, self._engine_ns
        self._observing_credit_ns = min(self._observing_credit_ns + earned, ALLOWANCE_NS)
        kept_ns = 0 if is_forward else _KEPT_FOR_FORWARDS * ALLOWANCE_NS
        return self._observing_credit_ns > kept_ns and self.credit_ns > 0

    def charge_observing(self, in_hooks_ns: int, between_ns: int = 0) -> None:
        self.observing_ns += in_hooks_ns + between_ns
        self._counted_twice_ns += in_hooks_ns
        self._observing_credit_ns -= in_hooks_ns + between_ns

    def charge_kernel_timing(self, in_hooks_ns: int) -> None:
        self.kernel_timing_ns += in_hooks_ns
        self._counted_twice_ns += in_hooks_ns

    def settle(self, steps_ns: int, overhead: Overhead) -> None:
        """On the writer's thread, with the sums so far."""
        own_ns = overhead.counting_ns + overhead.observing_ns + overhead.writing_ns
        then_ns, steps_then_ns, own_then_ns = self._settled
        self._settled = (now_ns := perf_counter_ns(), steps_ns, own_ns)
        if not (worked_ns := steps_ns - steps_then_ns):
            return
        if self._runs_ahead:  # the host leaves a step long before the device does
            worked_ns = max(worked_ns, min(now_ns - then_ns, _LONGEST_FLUSH_NS))
        self._engine_ns += worked_ns
        if self.limit is not None:
            credit_ns = self.credit_ns + _TIMED_PART * self.limit * worked_ns - max(own_ns - own_then_ns, 0)
            self.credit_ns = min(max(credit_ns, -_MOST_DEBT_NS), ALLOWANCE_NS)
            self.most_hooks_ns = self.hooks_ns + self.credit_ns

    def was_settled_lately(self, now_ns: int) -> bool:
        return now_ns - self._settled[0] < _LONGEST_FLUSH_NS

    def overhead(self, repeats_ns: int, writing_ns: int, dropped_steps: int, estimated_steps: int) -> Overhead:
        counting_ns = max(self.hooks_ns - self._counted_twice_ns, 0) + repeats_ns
        times = (counting_ns, self.observing_ns, writing_ns, self.kernel_timing_ns)
        return Overhead(*times, self.skipped, dropped_steps, estimated_steps)
