"""Adds up the probe's own time, and holds observing to a share of the engine's."""

from ledgerprobe.ledger.overhead import Overhead

OBSERVING_SHARE = 0.002
ALLOWANCE_NS = 10 * 10**9  # for a new engine, all of whose paths are new
_KEPT_FOR_FORWARDS = 0.3  # of the allowance; nearly all bytes are there, and samplers have many more paths


class Budget:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.hooks_ns = 0  # ours, with the observing and timing that was done inside hooks
        self.observing_ns = self.kernel_timing_ns = self.skipped = 0
        self._counted_twice_ns = self._settled_step_ns = 0
        self._credit_ns = float(ALLOWANCE_NS)

    def allows(self, is_forward: bool, engine_ns: int) -> bool:
        earned = (engine_ns - self._settled_step_ns) * OBSERVING_SHARE
        self._credit_ns, self._settled_step_ns = min(self._credit_ns + earned, ALLOWANCE_NS), engine_ns
        return self._credit_ns > (0 if is_forward else _KEPT_FOR_FORWARDS * ALLOWANCE_NS)

    def charge_observing(self, in_hooks_ns: int, between_ns: int = 0) -> None:
        self.observing_ns += in_hooks_ns + between_ns
        self._counted_twice_ns += in_hooks_ns
        self._credit_ns -= in_hooks_ns + between_ns

    def charge_kernel_timing(self, in_hooks_ns: int) -> None:
        self.kernel_timing_ns += in_hooks_ns
        self._counted_twice_ns += in_hooks_ns

    def overhead(self, repeats_ns: int, writing_ns: int, dropped_steps: int) -> Overhead:
        counting_ns = max(self.hooks_ns - self._counted_twice_ns, 0) + repeats_ns
        return Overhead(counting_ns, self.observing_ns, writing_ns, self.kernel_timing_ns, self.skipped, dropped_steps)
