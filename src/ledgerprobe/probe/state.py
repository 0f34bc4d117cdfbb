"""What all of the probe's calls share, and what happens when one of them fails."""

from collections.abc import Callable
from typing import Any

from ledgerprobe.probe import arguments
from ledgerprobe.probe.cuda.step_timer import StepTimer
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.messages import cause_of, leave_cause, say
from ledgerprobe.probe.steps.instruments import Instruments
from ledgerprobe.probe.steps.observation_limit import ObservationLimit
from ledgerprobe.probe.steps.segment_runs import SegmentRuns
from ledgerprobe.store.writer import StreamWriter


class ProbeState:
    """`Probe.__init__` sets these."""

    active: bool
    hooks: Hooks
    _origin_ns: int  # Stored times count from here.
    _writer: StreamWriter
    _runs: SegmentRuns
    _limit: ObservationLimit
    _instruments: Instruments
    _timer: StepTimer | None
    _has_served: bool
    _refused: set[str]  # the names of the bad arguments that have been warned of

    def warn(self, message: str) -> None:
        say(message)
        self.record("warning", str(message))

    def turn_off(self, error: Exception) -> None:
        """An open observation stays until the engine's next call to us: a mode is left on its own thread."""
        if self.active:
            self.active = False
            cause = cause_of(error)
            self.warn(f"the probe turned itself off, so later steps are missing; the engine is unaffected ({cause})")
            if not self._has_served and self._writer.path.exists():
                leave_cause(self._writer.path.parent, f"the probe turned itself off ({cause})")

    def record(self, kind: str, record: object) -> None:
        """For the probe's own parts."""
        self._writer.add(kind, record)

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """A bad argument costs only the call that it was given to."""
        if not isinstance(error, arguments.BadArgument):
            self.turn_off(error)
        elif error.name not in self._refused:
            self._refused.add(error.name)
            self.warn(arguments.refusal(error))
